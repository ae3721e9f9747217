//! The controller of `EthernetConfig`: a card's rings, channels, features and wake-on-LAN.

mod ethtool;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use corten_config::{EthernetSettings, LinkMatch};
use serde::Serialize;

use super::{Host, LinkStatus, link_name};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Definition, Pass, Resource, Wiring};
use crate::state_file;
use ethtool::{Ethtool, Group};

/// By the link's name, for each link with an `EthernetConfig`: every setting that its driver has.
#[derive(PartialEq, Serialize)]
pub struct EthernetStatus {
    pub settings: EthernetSettings,
}

impl Resource for EthernetStatus {
    const DEFINITION: Definition =
        Definition::new("network", "EthernetStatuses.net.talos.dev", "EthernetStatus").aliases(&["ethtool"]);
}

pub struct Ethernet {
    ethtool: Option<Ethtool>,
    file: PathBuf,
    /// By link index, what each setting was before we changed it, so that removing a key undoes it.
    former: BTreeMap<u32, EthernetSettings>,
}

impl Controller for Ethernet {
    const NAME: &'static str = "ethernet";
    const IS_GATEKEEPER: bool = true;

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineConfig>().input::<LinkStatus>().output::<EthernetStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (name, settings) in MachineConfig::active(pass).iter().flat_map(|active| &active.config.network.ethernet) {
            match link_name(pass, &LinkMatch::Name(name.clone())) {
                Some(link) => _ = wanted.insert(link, settings.clone()),
                None => pass.waiting(format!("a link named {name}")),
            }
        }
        let mut statuses = Vec::new();
        for (name, link) in pass.list::<LinkStatus>() {
            let own = wanted.remove(&name);
            if own.is_some() || self.former.contains_key(&link.index) {
                match self.configure(&name, link.index, &own.clone().unwrap_or_default(), pass).await {
                    Ok(settings) => statuses.extend(own.map(|_| (name, EthernetStatus { settings }))),
                    Err(error) => pass.failed(name, error),
                }
            }
        }
        pass.replace_all(statuses);
        Ok(())
    }
}

impl Ethernet {
    pub fn new(host: &Host) -> Self {
        let file = host.run.join("ethernet.json");
        Self { ethtool: None, former: state_file::read_or_default(&file), file }
    }

    async fn configure(
        &mut self,
        name: &str,
        link: u32,
        wanted: &EthernetSettings,
        pass: &mut Pass,
    ) -> Result<EthernetSettings> {
        let ethtool = match &mut self.ethtool {
            Some(ethtool) => ethtool,
            empty => empty.insert(Ethtool::connect()?),
        };
        let mut seen = ethtool.read(link).await?;
        let former = self.former.entry(link).or_default();
        let mut changes = former.clone();
        changes.extend(wanted.clone());
        changes.retain(|key, value| match seen.get(key) {
            Some(now) => now != value,
            None => {
                pass.failed(
                    format!("{name}: {key}"),
                    anyhow!("the driver has no such setting; see `osctl get ethtool {name} -o yaml`"),
                );
                false
            }
        });
        if !changes.is_empty() {
            for (key, value) in seen.iter().filter(|(key, _)| changes.contains_key(*key)) {
                former.entry(key.clone()).or_insert(*value);
            }
            // Saved before the card changes, so that a crash in between forgets nothing.
            state_file::write_nested(&self.file, &self.former)?;
            for group in Group::ALL {
                if let Err(error) = ethtool.write(link, group, &changes).await {
                    pass.failed(format!("{name}: setting {}", group.key()), error);
                    changes.retain(|key, _| !key.starts_with(group.key()));
                }
            }
            seen = ethtool.read(link).await?;
            for (key, value) in changes {
                match seen.get(&key).filter(|now| **now != value) {
                    Some(now) => pass.failed(format!("{name}: {key}"), anyhow!("the driver keeps it at {now}")),
                    None => tracing::info!("{name}: set {key} to {value}"),
                }
            }
        }
        self.former
            .entry(link)
            .or_default()
            .retain(|key, value| wanted.contains_key(key) || seen.get(key) != Some(value));
        self.former.retain(|_, settings| !settings.is_empty());
        state_file::write_nested(&self.file, &self.former).map(|()| seen)
    }
}

//! Tells whoever looks at the machine's screen or serial port how to reach it and how it is.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use nix::libc::{O_NOCTTY, O_NONBLOCK};

use super::api_identity::ApiCertificate;
use super::{ApiTrust, MachineStatus, Stage};
use crate::network::{HostnameStatus, NodeAddress};
use crate::runtime::{Condition, ConditionState, Controller, Pass, Store, Wiring};

fn state(status: &MachineStatus) -> String {
    match (status.stage, status.status.unmet_conditions.first()) {
        (Stage::Maintenance, _) => "maintenance mode, waiting for a config".to_owned(),
        (Stage::Running | Stage::Booting, Some(unmet)) => format!("not ready, waiting for {}", unmet.name),
        (Stage::Running, None) => "running and ready".to_owned(),
        (stage, _) => stage.to_string(),
    }
}

fn lines(store: &Store) -> Vec<String> {
    let mut lines = Vec::new();
    let addresses =
        store.get::<NodeAddress>(NodeAddress::ID).map(|addresses| addresses.all.clone()).unwrap_or_default();
    let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
    lines.extend(store.get::<HostnameStatus>(HostnameStatus::ID).map(|name| format!("hostname: {}", name.hostname)));
    lines.push(format!("address: {}", if addresses.is_empty() { "none yet".to_owned() } else { addresses.join(", ") }));
    let certificate = store.get::<ApiCertificate>(ApiTrust::ID).filter(|certificate| certificate.maintenance);
    if let Some(certificate) = certificate {
        lines.push(format!("certificate fingerprint: {}", certificate.fingerprint));
        lines.extend(addresses.first().map(|address| {
            let pin = &certificate.fingerprint;
            format!(
                "to set it up: osctl apply-config --insecure -n {address} --cert-fingerprint {pin} -f controlplane.yaml"
            )
        }));
    }
    let unjoined = store.get::<ApiCertificate>(ApiTrust::ID).filter(|it| it.self_signed && !it.maintenance);
    lines.extend(unjoined.zip(addresses.first()).map(|(certificate, address)| {
        format!("until it has joined: osctl get conditions -n {address} --unverified={}", certificate.fingerprint)
    }));
    lines.extend(store.get::<MachineStatus>(MachineStatus::ID).map(|status| format!("state: {}", state(&status))));
    for (name, condition) in store.list::<Condition>() {
        if condition.state == ConditionState::Failing {
            lines.push(format!("problem: {name}: {}", condition.reason));
        }
    }
    lines
}

/// `/dev/console` is only the last of the kernel's consoles.
fn consoles() -> Vec<String> {
    match std::fs::read_to_string("/sys/class/tty/console/active") {
        Ok(names) if !corten_node::in_sandbox() => {
            names.split_whitespace().map(|name| format!("/dev/{name}")).collect()
        }
        _ => vec!["/dev/console".to_owned()],
    }
}

#[derive(Default)]
pub struct Console {
    shown: Vec<String>,
}

impl Controller for Console {
    const NAME: &'static str = "console";

    fn wire(wiring: &Wiring) {
        wiring.input::<MachineStatus>().input::<NodeAddress>().input::<HostnameStatus>().input::<ApiCertificate>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let lines = lines(pass);
        let printable = |line: &String| line.replace(char::is_control, " ");
        let new = lines.iter().filter(|line| !self.shown.contains(line));
        let text: String =
            new.map(|line| format!("[corten {}] {}\n", crate::facts::version(), printable(line))).collect();
        self.shown = lines;
        if text.is_empty() {
            return Ok(());
        }
        // Closing a serial port waits until its output is sent. A console that is not there is no fault.
        let print = move || {
            for path in consoles() {
                let console = OpenOptions::new().append(true).custom_flags(O_NOCTTY | O_NONBLOCK).open(path);
                let _ = console.and_then(|mut console| console.write_all(text.as_bytes()));
            }
        };
        Ok(tokio::task::spawn_blocking(print).await?)
    }
}

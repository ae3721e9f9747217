//! Taking a config. Whatever is refused leaves the node as it was.

use std::sync::Arc;
use std::time::Duration;

use corten_config::{Config, ImageRef, Split, StockImage};
use corten_node::init_request::PowerAction;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::api_identity::ApiCertificate;
use super::stored::{StoredConfig, staged_documents};
use super::{ApiTrust, Power, PowerOperation, change, status::Installation};
use crate::containers::{Component, ComponentBinary, DefaultVersions, pull_warnings};
use crate::etcd::Membership;
use crate::facts::ephemeral_is_ready;
use crate::machine_config::MachineConfig;
use crate::network::HostnameStatus;
use crate::runtime::Store;
use crate::services::is_ready;
use crate::storage;
use crate::upgrade::Activity;

/// For the reply to leave before the address that it leaves from does.
const REPLY_HEAD_START: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApplyMode {
    /// Reboots only to finish an install.
    Auto,
    NoReboot,
    Reboot,
    Staged,
}

pub struct ApplyRequest {
    pub text: Vec<u8>,
    pub mode: ApplyMode,
    pub dry_run: bool,
    pub is_anonymous: bool,
    /// A Talos client cannot send our own documents, so their absence says nothing.
    pub keep_corten_documents: bool,
}

pub struct Applied {
    /// Never `Auto`.
    pub mode: ApplyMode,
    pub details: String,
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error("{0}")]
    Invalid(String),
    #[error("this node has been given a config; use its osconfig in place of --insecure")]
    Owned,
    #[error("{0}")]
    Refused(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

impl From<corten_config::Errors> for ApplyError {
    fn from(errors: corten_config::Errors) -> Self {
        Self::Invalid(format!("the config is not valid:\n{errors}"))
    }
}

/// Holds a config against the one that the node has, and returns the warnings.
fn check_change(store: &Store, new: &Config, new_trust: &ApiTrust) -> Result<Vec<String>, String> {
    let Some(trust) = store.get::<ApiTrust>(ApiTrust::ID) else { return Ok(Vec::new()) };
    change::check_trust(&trust, new_trust)?;
    // An EPHEMERAL that cannot be read may still hold a cluster.
    let has_no_cluster = ephemeral_is_ready(store) && matches!(Membership::load(), Ok(None));
    let Some(old) = MachineConfig::active(store).filter(|_| !has_no_cluster) else { return Ok(Vec::new()) };
    change::check_cluster(&old.config, new)?;
    let api_server = Component::ApiServer.name();
    // An image that could not be pulled has never run, and may be taken back.
    if store.get::<ComponentBinary>(api_server).is_some_and(|binary| binary.path.is_some())
        && is_ready(store, api_server)
    {
        change::check_api_server(&old.config, new, &DefaultVersions::load().map_err(|error| format!("{error:#}"))?)?;
    }
    let hostname = store.get::<HostnameStatus>(HostnameStatus::ID);
    Ok(change::warnings(&old.config, new, hostname.as_ref().map(|name| name.hostname.as_str())))
}

#[derive(Clone)]
pub struct Applier {
    store: Store,
    power: Power,
    one_at_a_time: Arc<Mutex<()>>,
}

impl Applier {
    pub fn new(store: Store, power: Power) -> Self {
        Self { store, power, one_at_a_time: Arc::default() }
    }

    /// It runs in a task of its own, so that a caller who hangs up cannot stop it halfway.
    pub async fn apply(&self, request: ApplyRequest) -> Result<Applied, ApplyError> {
        let (applier, turn) = (self.clone(), self.one_at_a_time.clone().lock_owned().await);
        let (reply, replied) = tokio::sync::oneshot::channel();
        tokio::spawn(async move {
            let mut postponed = None;
            let _ = reply.send(applier.run(request, &mut postponed).await);
            if let Some(config) = postponed {
                tokio::time::sleep(REPLY_HEAD_START).await;
                if let Err(error) = config.publish(&applier.store) {
                    tracing::error!("activating the config: {error:#}");
                }
            }
            drop(turn);
        });
        replied.await.map_err(|_| anyhow::anyhow!("applying the config crashed; see `osctl logs machined`"))?
    }

    /// Changes one image in the config that the node runs with, with no other apply in between.
    pub async fn set_image(&self, which: StockImage, image: ImageRef) -> Result<(), ApplyError> {
        let (applier, turn) = (self.clone(), self.one_at_a_time.clone().lock_owned().await);
        let change = async move {
            let _turn = turn;
            let active = MachineConfig::active(&applier.store).ok_or(anyhow::anyhow!("the node has no config"))?;
            let text = corten_config::set_image(&active.documents.join(), which, &image)?.into_bytes();
            let mode = ApplyMode::NoReboot;
            let request =
                ApplyRequest { text, mode, dry_run: false, is_anonymous: false, keep_corten_documents: false };
            applier.run(request, &mut None).await.map(drop)
        };
        tokio::spawn(change).await.map_err(anyhow::Error::from)?
    }

    async fn run(
        &self,
        request: ApplyRequest,
        postponed: &mut Option<Arc<StoredConfig>>,
    ) -> Result<Applied, ApplyError> {
        let is_first = self.store.get::<ApiTrust>(ApiTrust::ID).is_none();
        if request.is_anonymous && !is_first {
            return Err(ApplyError::Owned);
        }
        if PowerOperation::current(&self.store).is_some() {
            return Err(ApplyError::Refused("the node is going down; apply the config when it is back".to_owned()));
        }
        // A fallback keeps the config, so the release must be the only thing that changes.
        if !request.dry_run && Activity::current(&self.store).is_some_and(|activity| activity.under_way) {
            let advice = "an upgrade is under way; wait for its end, or end its trial with `osctl rollback`";
            return Err(ApplyError::Refused(advice.to_owned()));
        }
        if is_first && request.mode == ApplyMode::Staged {
            return Err(ApplyError::Invalid("a first config cannot be staged; leave out --mode".to_owned()));
        }

        let active = MachineConfig::active(&self.store);
        let kept =
            active.as_ref().filter(|_| request.keep_corten_documents).map(|active| active.documents.corten.clone());
        let (text, parsed) = spawn_blocking(move || {
            // First as it was sent, so that each position is one in the caller's file.
            let mut parsed = corten_config::parse(&request.text)?;
            let sent = corten_config::split(&request.text)?;
            let Some(corten) = kept.filter(|kept| !kept.is_empty() && sent.corten.is_empty()) else {
                return Ok((sent.join(), parsed));
            };
            let text = Split { corten, ..sent }.join();
            parsed.config = corten_config::parse(text.as_bytes())?.config;
            Ok::<_, ApplyError>((text, parsed))
        })
        .await
        .map_err(anyhow::Error::from)??;

        let config = parsed.config;
        let trust = ApiTrust::of(&config)?;
        let mut warnings: Vec<_> = parsed.warnings.iter().map(ToString::to_string).collect();
        warnings.extend(check_change(&self.store, &config, &trust).map_err(ApplyError::Refused)?);
        warnings.extend(pull_warnings(&config).await?);
        if !is_first && staged_documents().is_ok_and(|staged| staged.is_some_and(|staged| staged != text)) {
            warnings.push("this config replaces one that was staged for the next boot".to_owned());
        }
        let changes_links = config.network.interfaces
            != active.map(|active| active.config.network.interfaces.clone()).unwrap_or_default();
        let stored = Arc::new(StoredConfig::new(text, &trust));

        let mut mode = if request.mode == ApplyMode::Auto { ApplyMode::NoReboot } else { request.mode };
        let mut details = String::new();
        if is_first {
            let plan = spawn_blocking(move || storage::plan(&config)).await.map_err(anyhow::Error::from)?;
            let plan = plan.map_err(|error| ApplyError::Refused(format!("{error:#}")))?;
            details = format!("{plan}\n");
            if !request.dry_run && self.provision(plan, stored.clone()).await? {
                mode = ApplyMode::Reboot;
            }
        } else if !request.dry_run {
            let stored = stored.clone();
            spawn_blocking(move || stored.save()).await.map_err(anyhow::Error::from)??;
        }

        details += match mode {
            _ if request.dry_run => "The config is valid. This was a dry run: nothing has changed.",
            ApplyMode::Staged => "The config is saved, and takes effect at the next boot.",
            ApplyMode::Reboot => {
                self.power.begin(PowerAction::Reboot, false);
                "The config is saved, and the node is rebooting into it."
            }
            ApplyMode::Auto | ApplyMode::NoReboot => {
                stored.record_as_active();
                match changes_links {
                    true => *postponed = Some(stored),
                    false => self.publish(&stored).await?,
                }
                "The config is applied, without a reboot."
            }
        };
        Ok(Applied { mode, details, warnings })
    }

    /// Tells whether the node must reboot to go on.
    async fn provision(&self, plan: storage::Plan, stored: Arc<StoredConfig>) -> anyhow::Result<bool> {
        self.store.put(Installation::ID, Installation { plan: plan.to_string() });
        let provisioned = spawn_blocking(move || storage::provision(plan, || stored.save())).await;
        self.store.remove::<Installation>(Installation::ID);
        Ok(provisioned??.needs_reboot)
    }

    /// Returns once apid can see the change, so that the caller's next call may use its certificate.
    async fn publish(&self, stored: &StoredConfig) -> anyhow::Result<()> {
        stored.publish(&self.store)?;
        let owned = |store: &Store| store.get::<ApiCertificate>(ApiTrust::ID).filter(|served| !served.maintenance);
        let _ = tokio::time::timeout(Duration::from_secs(10), self.store.wait_for::<ApiCertificate, _>(owned)).await;
        Ok(())
    }
}

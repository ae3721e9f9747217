//! Taking a config. Whatever is refused leaves the node as it was.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use corten_config::{Config, ImageRef, Parsed, Review, Split, StockImage};
use corten_node::init_request::PowerAction;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::api_identity::ApiCertificate;
use super::commit::Commit;
use super::history::{History, Outcome, Revision};
use super::stored::{self, StoredConfig, staged_documents};
use super::trial::{self, ConfigTrial, Judge, Record};
use super::{ApiTrust, Power, PowerOperation, change, status::Installation};
use crate::containers::{Component, ComponentBinary, DefaultVersions, pull_warnings};
use crate::etcd::Membership;
use crate::facts::ephemeral_is_ready;
use crate::machine_config::{MachineConfig, digest};
use crate::network::HostnameStatus;
use crate::runtime::{Gatekeepers, Store};
use crate::services::{ServiceStatus, is_ready};
use crate::storage;
use crate::upgrade::Activity;

/// For the reply to leave before the address that it leaves from does.
const REPLY_HEAD_START: Duration = Duration::from_millis(500);
pub const DEFAULT_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApplyMode {
    /// Reboots only to finish an install, or for a key that needs it.
    Auto,
    NoReboot,
    Reboot,
    Staged,
    Try,
}

/// What undoes a change that cuts off the API.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    Evidence,
    Confirmation,
    None,
}

pub struct ApplyRequest {
    pub text: Vec<u8>,
    pub mode: ApplyMode,
    pub dry_run: bool,
    pub is_anonymous: bool,
    /// A Talos client cannot send our own documents, so their absence says nothing.
    pub keep_corten_documents: bool,
    pub safeguard: Safeguard,
    /// How long a trial lasts.
    pub timeout: Duration,
    /// The [`CurrentConfig::digest`] that `text` was made from.
    pub replaces: Option<String>,
    /// For the history.
    pub by: String,
    pub from: Option<IpAddr>,
}

pub struct Applied {
    /// Never `Auto`.
    pub mode: ApplyMode,
    pub details: String,
    pub warnings: Vec<String>,
    /// The trial that the client has to confirm.
    pub trial: Option<String>,
    pub new_addresses: Vec<IpAddr>,
}

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error("{0}")]
    Invalid(String),
    #[error("this node has been given a config; use its osconfig in place of --insecure")]
    Owned,
    #[error("the node's config has changed since it was fetched")]
    Outdated,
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
    if crate::etcd::has_peers(store).unwrap_or(true) {
        change::check_shared_keys(&old.config, new)?;
    }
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

/// A revert passes no checks, so a change that may be reverted must be one that can be.
fn check_way_back(store: &Store, new: &Config, good: &StoredConfig) -> Result<(), ApplyError> {
    if ephemeral_is_ready(store) && matches!(Membership::load(), Ok(None)) {
        return Ok(());
    }
    let good = corten_config::parse_stored(good.documents().as_bytes())?.config;
    let defaults = DefaultVersions::load()?;
    change::check_cluster(new, &good).and(change::check_api_server(new, &good, &defaults)).map_err(|why| {
        let key = why.split(':').next().unwrap_or_default();
        ApplyError::Refused(format!(
            "{key}: a change to it cannot be reverted, and this config may have to be; apply that change by itself"
        ))
    })
}

/// What a client needs to make a change of its own.
pub struct CurrentConfig {
    pub text: String,
    pub staged: Option<String>,
    pub digest: String,
}

impl CurrentConfig {
    pub fn read(store: &Store) -> anyhow::Result<Option<Self>> {
        let Some(text) = MachineConfig::active(store).map(|active| active.documents.join()) else { return Ok(None) };
        let staged = staged_documents()?.filter(|_| ConfigTrial::current(store).is_none());
        Ok(Some(Self { digest: digest(&format!("{text}\0{}", staged.as_deref().unwrap_or_default())), text, staged }))
    }
}

/// A config that is valid, beside those that the node has.
struct Candidate {
    text: String,
    parsed: Parsed,
    /// Against the config that the node runs with.
    review: Review,
    good: Option<Arc<StoredConfig>>,
    /// Against the good one, which is another during a trial.
    can_cut_off_api: bool,
}

impl Candidate {
    /// It blocks.
    fn read(store: &Store, sent: &[u8], keep_corten_documents: bool) -> Result<Self, ApplyError> {
        let active = MachineConfig::active(store);
        let old = active.as_ref().map(|active| active.documents.join());
        // First as it was sent, so that each position is one in the caller's file.
        let mut parsed = corten_config::parse(sent)?;
        let mut review = Review::new(old.as_deref(), &String::from_utf8_lossy(sent))?;
        review.check_refused_keys()?;
        let mut documents = corten_config::split(sent)?;
        let kept = active.as_ref().map(|active| &active.documents.corten);
        if let Some(kept) = kept.filter(|kept| keep_corten_documents && !kept.is_empty() && documents.corten.is_empty())
        {
            documents = Split { corten: kept.clone(), ..documents };
            parsed.config = corten_config::parse(documents.join().as_bytes())?.config;
            review = Review::new(old.as_deref(), &documents.join())?;
        }
        let (text, is_on_trial) = (documents.join(), ConfigTrial::current(store).is_some());
        let good = if is_on_trial { stored::good()? } else { stored::active()?.filter(|_| active.is_some()) };
        let against_good = is_on_trial.then(|| Review::new(good.as_ref().map(StoredConfig::documents), &text));
        let against_good = against_good.transpose()?;
        let against_good = against_good.as_ref().unwrap_or(&review);
        // Every first config brings a CA.
        let can_cut_off_api =
            if good.is_some() { against_good.can_cut_off_api() } else { against_good.changes_network() };
        Ok(Self { text, parsed, review, good: good.map(Arc::new), can_cut_off_api })
    }
}

/// The config to publish once the reply has left.
type Postponed = Option<Arc<StoredConfig>>;

#[derive(Clone)]
pub struct Applier {
    pub(super) store: Store,
    pub(super) power: Power,
    pub(super) gatekeepers: Gatekeepers,
    pub(super) one_at_a_time: Arc<Mutex<()>>,
}

impl Applier {
    /// Takes up what a boot or an earlier machined left.
    pub fn start(store: Store, power: Power, gatekeepers: Gatekeepers) -> Self {
        store.register::<Revision>();
        let applier = Self { store: store.clone(), power, gatekeepers, one_at_a_time: Arc::default() };
        let turn = applier.one_at_a_time.clone().try_lock_owned();
        spawn_blocking(move || {
            let is_settled = ConfigTrial::current(&store).is_none() && PowerOperation::current(&store).is_none();
            History::update(&store, |history| {
                stored::publish_next_boot(&store)?;
                let good = stored::active()?.filter(|_| is_settled && matches!(staged_documents(), Ok(None)));
                good.map_or(Ok(()), |good| history.note_good(good.documents()))
            });
            drop(turn);
        });
        applier.watch_trial();
        applier
    }

    /// It runs in a task of its own, so that a caller who hangs up cannot stop it halfway.
    pub async fn apply(&self, request: ApplyRequest) -> Result<Applied, ApplyError> {
        self.in_turn(|_| Ok(request)).await
    }

    /// Edits the whole text of the config that the node runs with, with no other apply in between. The result passes
    /// the usual checks and is not put on trial. `by` names the cause in the history.
    pub async fn change(
        &self,
        by: &str,
        edit: impl FnOnce(&str) -> anyhow::Result<String> + Send + 'static,
    ) -> Result<(), ApplyError> {
        let by = by.to_owned();
        let request = move |store: &Store| {
            if staged_documents()?.is_some() {
                let advice = "another config is staged or on trial; try again when the node has settled on it";
                return Err(ApplyError::Refused(advice.to_owned()));
            }
            let active = MachineConfig::active(store).ok_or(anyhow::anyhow!("the node has no config"))?;
            Ok(ApplyRequest {
                text: edit(&active.documents.join())?.into_bytes(),
                mode: ApplyMode::NoReboot,
                dry_run: false,
                is_anonymous: false,
                keep_corten_documents: false,
                safeguard: Safeguard::None,
                timeout: DEFAULT_TIMEOUT,
                replaces: None,
                by,
                from: None,
            })
        };
        self.in_turn(request).await.map(drop)
    }

    pub async fn set_image(&self, which: StockImage, image: ImageRef) -> Result<(), ApplyError> {
        self.change("upgrade-k8s", move |text| Ok(corten_config::set_image(text, which, &image)?)).await
    }

    async fn in_turn(
        &self,
        request: impl FnOnce(&Store) -> Result<ApplyRequest, ApplyError> + Send + 'static,
    ) -> Result<Applied, ApplyError> {
        let (applier, turn) = (self.clone(), self.one_at_a_time.clone().lock_owned().await);
        let (reply, replied) = tokio::sync::oneshot::channel();
        tokio::spawn(async move {
            let (store, mut postponed) = (&applier.store, None);
            let run = async {
                applier.keep_if_confirmed().await?;
                applier.run(request(store)?, &mut postponed).await
            };
            let _ = reply.send(run.await);
            if let Some(config) = postponed {
                let acknowledged = |store: &Store| ConfigTrial::current(store).filter(|trial| trial.is_acknowledged);
                let _ = timeout(REPLY_HEAD_START, store.wait_for::<ConfigTrial, _>(acknowledged)).await;
                if let Err(error) = config.publish(store) {
                    tracing::error!("activating the config: {error:#}");
                }
                applier.watch_trial();
            }
            drop(turn);
        });
        replied.await.map_err(|_| anyhow::anyhow!("applying the config crashed; see `osctl logs machined`"))?
    }

    fn check_occasion(&self, request: &ApplyRequest, is_first: bool) -> Result<(), ApplyError> {
        let refuse = |advice: &str| Err(ApplyError::Refused(advice.to_owned()));
        if request.is_anonymous && !is_first {
            return Err(ApplyError::Owned);
        }
        if PowerOperation::current(&self.store).is_some() {
            return refuse("the node is going down; apply the config when it is back");
        }
        // A fallback keeps the config, so the release must be the only thing that changes.
        if !request.dry_run && Activity::current(&self.store).is_some_and(|activity| activity.under_way) {
            return refuse("an upgrade is under way; wait for its end, or end its trial with `osctl rollback`");
        }
        if is_first && request.mode == ApplyMode::Staged {
            return Err(ApplyError::Invalid("a first config cannot be staged; leave out --mode".to_owned()));
        }
        if request.mode == ApplyMode::Staged && ConfigTrial::current(&self.store).is_some() {
            return refuse("a config is on trial; wait for its end, or keep it with `osctl config-history confirm`");
        }
        if request.replaces.is_some() && request.replaces != CurrentConfig::read(&self.store)?.map(|it| it.digest) {
            return Err(ApplyError::Outdated);
        }
        Ok(())
    }

    async fn run(&self, mut request: ApplyRequest, postponed: &mut Postponed) -> Result<Applied, ApplyError> {
        let is_first = self.store.get::<ApiTrust>(ApiTrust::ID).is_none();
        self.check_occasion(&request, is_first)?;
        let (store, sent) = (self.store.clone(), std::mem::take(&mut request.text));
        let candidate = spawn_blocking(move || Candidate::read(&store, &sent, request.keep_corten_documents));
        let Candidate { text, parsed, review, good, can_cut_off_api } =
            candidate.await.map_err(anyhow::Error::from)??;

        let config = parsed.config;
        let trust = ApiTrust::of(&config)?;
        let mut warnings: Vec<_> = parsed.warnings.iter().map(ToString::to_string).collect();
        warnings.extend(check_change(&self.store, &config, &trust).map_err(ApplyError::Refused)?);
        warnings.extend(pull_warnings(&config).await?);
        let pending = staged_documents().ok().flatten();
        warnings.extend(self.warn_of_others(pending.as_ref().is_some_and(|pending| *pending != text)));
        if let Some(from) = request.from.filter(|from| config.firewall.drops_tcp(*from, corten_api::PORT)) {
            warnings.push(format!("the firewall drops port 50000 from {from}, where this call came from"));
        }
        let mode = choose_mode(request.mode, &review, is_first)?;
        // A node whose stored config is unreadable has nothing to go back to, and must not become anyone's.
        let can_revert = good.is_some() || is_first || ConfigTrial::current(&self.store).is_some();
        let is_tried =
            can_revert && (mode == ApplyMode::Try || (can_cut_off_api && request.safeguard != Safeguard::None));
        if let Some(good) = good.as_ref().filter(|_| is_tried) {
            check_way_back(&self.store, &config, good)?;
        }

        let mut applied = Applied { mode, details: String::new(), warnings, trial: None, new_addresses: Vec::new() };
        let mut plan = None;
        if is_first {
            let planned = spawn_blocking(move || storage::plan(&config)).await.map_err(anyhow::Error::from)?;
            let planned = planned.map_err(|error| ApplyError::Refused(format!("{error:#}")))?;
            applied.details = format!("{planned}\n");
            plan = Some(planned);
        }
        if request.dry_run {
            applied.details += &self.preview(&review, mode, is_first, is_tried);
            return Ok(applied);
        }
        let is_running = good.as_ref().is_some_and(|good| good.documents() == text && !good.is_kept());
        if is_running && pending.is_none() && mode != ApplyMode::Reboot {
            applied.details += "The node already has this config. Nothing has changed.";
            return Ok(applied);
        }

        let judge = match (mode, request.safeguard) {
            _ if !is_tried => None,
            (ApplyMode::Try, _) => Some(Judge::Timer),
            // Nobody waits for a staged config, and a first one comes from a client without a certificate.
            (ApplyMode::NoReboot | ApplyMode::Reboot, Safeguard::Confirmation) if !is_first => Some(Judge::Client),
            _ => Some(Judge::Evidence(trial::baseline(&self.store, request.from, mode != ApplyMode::Staged).await?)),
        };
        let stored = Arc::new(StoredConfig::new(text, &trust));
        if plan.as_ref().is_some_and(storage::Plan::needs_reboot) {
            applied.mode = ApplyMode::Reboot;
        }
        let begins_now = matches!(applied.mode, ApplyMode::NoReboot | ApplyMode::Try);
        let trial = judge.clone().map(|judge| (judge, request.timeout));
        let commit = Commit { config: stored.clone(), good, trial, begins_now, by: request.by };
        let record = self.commit(commit, plan).await?;
        let status = record.as_ref().and_then(Record::status);
        self.store.replace_all(status.map(|status| (ConfigTrial::ID.to_owned(), status)));
        applied.trial = record.map(|record| record.id).filter(|_| judge == Some(Judge::Client));
        applied.new_addresses = review.new_addresses();
        applied.details += &account(applied.mode, judge.as_ref(), request.timeout);

        if applied.mode == ApplyMode::Reboot {
            self.power.begin(PowerAction::Reboot, false);
        } else if begins_now && review.changes_network() {
            *postponed = Some(stored);
        } else if begins_now {
            let published = self.publish(&stored).await;
            self.watch_trial();
            published?;
        }
        Ok(applied)
    }

    fn warn_of_others(&self, replaces_pending: bool) -> Option<String> {
        if replaces_pending {
            let state =
                if ConfigTrial::current(&self.store).is_some() { "on trial" } else { "staged for the next boot" };
            return Some(format!("this config replaces one that was {state}"));
        }
        let last = Revision::all(&self.store).pop().filter(|last| last.outcome == Outcome::Reverted)?;
        Some(format!("the config of {} was reverted: {}", last.time, last.reason))
    }

    fn preview(&self, review: &Review, mode: ApplyMode, is_first: bool, is_tried: bool) -> String {
        let mut text = "The config is valid. This was a dry run: nothing has changed.\n".to_owned();
        if is_first {
            return text;
        }
        let restarts = review.restarts().into_iter().filter(|service| {
            review.changes_kubernetes_switch()
                || self.store.get::<ServiceStatus>(service).is_some_and(|status| status.running)
        });
        text += &match (mode, Vec::from_iter(restarts).join(", ")) {
            (ApplyMode::Reboot, _) => "The node would reboot.\n".to_owned(),
            (ApplyMode::Staged, _) => "It would take effect at the next boot.\n".to_owned(),
            (_, none) if none.is_empty() => "No service would restart.\n".to_owned(),
            (_, services) => format!("These services would restart, start or stop: {services}.\n"),
        };
        if is_tried && mode != ApplyMode::Try {
            text += "The change can cut off the API, so it would be on trial.\n";
        }
        let diff = review.diff();
        text + if diff.is_empty() { "No setting differs." } else { &diff }
    }

    /// `plan` is for a first config.
    async fn commit(&self, commit: Commit, plan: Option<storage::Plan>) -> anyhow::Result<Option<Record>> {
        let store = self.store.clone();
        let Some(plan) = plan else { return spawn_blocking(move || commit.write(&store)).await? };
        self.store.put(Installation::ID, Installation { plan: plan.to_string() });
        let provisioned = spawn_blocking(move || storage::provision(plan).and_then(|()| commit.write(&store))).await;
        self.store.remove::<Installation>(Installation::ID);
        provisioned?
    }

    /// Returns once apid can see the change, so that the caller's next call may use its certificate.
    async fn publish(&self, stored: &StoredConfig) -> anyhow::Result<()> {
        stored.publish(&self.store)?;
        let owned = |store: &Store| store.get::<ApiCertificate>(ApiTrust::ID).filter(|served| !served.maintenance);
        let _ = tokio::time::timeout(Duration::from_secs(10), self.store.wait_for::<ApiCertificate, _>(owned)).await;
        Ok(())
    }
}

/// Never `Auto`.
fn choose_mode(asked: ApplyMode, review: &Review, is_first: bool) -> Result<ApplyMode, ApplyError> {
    let keys = if is_first { String::new() } else { review.keys_needing_reboot().join(", ") };
    match asked {
        ApplyMode::Auto if keys.is_empty() => Ok(ApplyMode::NoReboot),
        ApplyMode::Auto => Ok(ApplyMode::Reboot),
        ApplyMode::NoReboot | ApplyMode::Try if !keys.is_empty() => {
            Err(ApplyError::Invalid(format!("{keys}: a change needs a reboot; use --mode reboot or --mode staged")))
        }
        mode => Ok(mode),
    }
}

fn account(mode: ApplyMode, judge: Option<&Judge>, timeout: Duration) -> String {
    let done = match mode {
        ApplyMode::Staged => "The config is saved, and takes effect at the next boot.",
        ApplyMode::Reboot => "The config is saved, and the node is rebooting into it.",
        _ => "The config is applied, without a reboot.",
    };
    let seconds = timeout.as_secs();
    match judge {
        None | Some(Judge::Client) => done.to_owned(),
        Some(Judge::Timer) => {
            format!("{done} It is reverted in {seconds} s, unless it is applied again in another mode.")
        }
        Some(Judge::Evidence(_)) => {
            format!("{done} It is reverted if it cuts the node off and no client calls within {seconds} s.")
        }
    }
}

//! Makes the node match its config.
//!
//! One thread runs every controller and the gRPC server. Blocking work goes to tokio's pool, and each
//! log source has a thread. init starts machined again whenever it ends, and nothing else notices.

mod backup;
mod certificates;
mod cluster;
mod containers;
mod dns;
mod encryption;
mod etcd;
mod facts;
mod firewall;
mod host;
mod http;
mod kubernetes;
mod lifecycle;
mod logs;
mod machine_config;
mod network;
mod policy;
mod rpc;
mod rtnetlink_session;
mod runtime;
mod seal;
mod services;
mod state_file;
mod storage;
mod task;
mod time;
mod tool;
mod traffic;
mod udp;
mod upgrade;
mod yaml;

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, bail};
use corten_node::init_request::PowerAction;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;

use crate::logs::Logs;
use crate::runtime::Runtime;

fn main() -> anyhow::Result<()> {
    match std::env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [command, service] if command == services::LAUNCH_COMMAND => match services::launch(service)? {},
        [command, port, settings] if command == traffic::PROXY_COMMAND => traffic::run_proxy(port, settings),
        [command, settings, addresses @ ..] if command == dns::COMMAND => dns::run(settings, addresses),
        // Anywhere else it would take over the machine's network and disks.
        [] if std::os::unix::process::parent_id() == 1 => {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run())
        }
        _ => bail!("machined is started by the init of a Corten node; use osctl to talk to it"),
    }
}

fn start_logging() -> anyhow::Result<Logs> {
    let journal = UnixDatagram::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    journal.local_addr().context("standard input is not the journal socket")?;
    let logs = Logs::start(journal)?;
    let wanted = Targets::new().with_default(LevelFilter::ERROR).with_target("machined", LevelFilter::INFO);
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(tracing_journald::layer()?).with(wanted),
    )?;
    Ok(logs)
}

async fn run() -> anyhow::Result<()> {
    // Not SIGTERM: a plain `kill` of machined must not power the machine off.
    let mut power_button = signal(SignalKind::from_raw(nix::libc::SIGPWR))?;
    let logs = start_logging().context("starting the log store")?;
    tracing::info!("machined {} is starting", facts::version());

    let runtime = Runtime::default();
    let store = runtime.store();
    upgrade::load(store);
    lifecycle::load(store);
    cluster::load(store);
    time::spawn(&runtime);
    firewall::spawn(&runtime).await;
    let supervisor = services::Supervisor::spawn(&runtime, logs.clone());
    let power = lifecycle::Power::resume(store.clone(), supervisor.clone(), logs.clone());
    lifecycle::spawn(&runtime);
    upgrade::spawn(&runtime, power.clone());
    if !corten_node::in_sandbox() {
        services::system::spawn_udevd(&runtime);
    }
    network::spawn(&runtime)?;
    dns::spawn(&runtime);
    storage::spawn(&runtime);
    runtime.spawn(logs.clone());
    runtime.spawn(logs::Shipping::new(logs.clone()));
    host::spawn(&runtime);
    containers::spawn(&runtime);
    cluster::spawn(&runtime);
    etcd::spawn(&runtime);
    encryption::spawn(&runtime, supervisor.clone());
    runtime.spawn(policy::PolicyFollower::default());
    backup::spawn(&runtime);
    traffic::spawn(&runtime);
    certificates::spawn(&runtime);
    kubernetes::spawn(&runtime, supervisor.clone());

    let on_button = power.clone();
    tokio::spawn(async move {
        while power_button.recv().await.is_some() {
            on_button.begin(PowerAction::PowerOff, false);
        }
    });
    let applier = lifecycle::Applier::start(store.clone(), power.clone(), runtime.gatekeepers.clone());
    rpc::serve(store.clone(), logs, supervisor, power, applier).await
}

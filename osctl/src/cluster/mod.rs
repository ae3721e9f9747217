//! `osctl cluster`: local clusters. `corten_provision` runs the machines, and this configures them.

mod configs;
mod create;
mod show;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use corten_provision::{Cluster, Name};

use crate::commands::parse_duration;
use crate::output::FormatOption;
use crate::progress::{self, Progress};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a cluster, and wait until it is healthy
    #[command(after_help = "Examples:\n  osctl cluster create --name demo\n  \
        sudo osctl cluster create --name demo --provisioner sandbox --isolated")]
    Create(create::Args),
    /// List a cluster's nodes
    #[command(after_help = "Example:\n  osctl cluster show --name demo -o json")]
    Show {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        format: FormatOption,
    },
    /// Remove a cluster, with all its data
    #[command(after_help = "Example:\n  osctl cluster destroy --name demo")]
    Destroy(Place),
    /// Power a node on and off, or cut it off from the others
    #[command(subcommand)]
    Node(NodeCommand),
    /// The long-lived processes of a cluster
    #[command(hide = true)]
    Keep { role: String, folder: PathBuf },
    /// One connection of a virtual machine to a --host-port
    #[command(hide = true)]
    Relay { port: u16 },
}

#[derive(clap::Subcommand)]
pub enum NodeCommand {
    /// Power a node on. `osctl health` waits until it is ready
    #[command(after_help = "Example:\n  osctl cluster node start demo-controlplane-1 --name demo")]
    Start(Target),
    /// Press a node's power button, and wait until it is off
    #[command(after_help = "Example:\n  osctl cluster node stop demo-controlplane-1 --name demo")]
    Stop {
        #[command(flatten)]
        target: Target,
        /// How long to wait
        #[arg(long, default_value = "10m", value_parser = parse_duration, value_name = "DURATION")]
        wait_timeout: Duration,
    },
    /// Cut a node's power, with no warning
    #[command(after_help = "Example:\n  osctl cluster node kill demo-controlplane-1 --name demo")]
    Kill(Target),
    /// Drop all traffic between a node and the other nodes. The host still reaches it
    #[command(after_help = "Example:\n  osctl cluster node isolate demo-controlplane-1 --name demo")]
    Isolate(Target),
    /// Undo `isolate`
    #[command(after_help = "Example:\n  osctl cluster node heal demo-controlplane-1 --name demo")]
    Heal(Target),
}

#[derive(clap::Args)]
pub struct Place {
    /// The cluster's name
    #[arg(long, default_value = "local")]
    name: Name,
    /// The folder that holds a folder for each cluster [default: ~/.local/state/corten]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
}

impl Place {
    fn state(&self) -> Result<PathBuf> {
        let default = || Some(std::env::home_dir()?.join(".local/state/corten"));
        self.state.clone().or_else(default).context("there is no home folder: give --state")
    }

    fn open(&self) -> Result<Cluster> {
        Cluster::open(&self.state()?, &self.name)
    }
}

#[derive(clap::Args)]
pub struct Target {
    /// The node's name or address
    node: String,
    #[command(flatten)]
    place: Place,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Create(args) => create::run(&args),
        Command::Show { place, format } => show::run(&place.open()?, format.output),
        Command::Destroy(place) => destroy(&place),
        Command::Node(command) => run_on_node(&command),
        Command::Keep { role, folder } => corten_provision::keep(&role, &folder),
        Command::Relay { port } => {
            corten_provision::relay(port);
            Ok(())
        }
    }
}

fn destroy(place: &Place) -> Result<()> {
    let (state, name) = (place.state()?, &place.name);
    if Cluster::destroy(&state, name)? {
        progress::note(&format!("{name}: destroyed"));
    } else {
        progress::note(&format!("there is no cluster {name} in {}", state.display()));
    }
    Ok(())
}

fn run_on_node(command: &NodeCommand) -> Result<()> {
    use NodeCommand::{Heal, Isolate, Kill, Start, Stop};
    let (Start(target) | Stop { target, .. } | Kill(target) | Isolate(target) | Heal(target)) = command;
    let cluster = target.place.open()?;
    let node = cluster.node(&target.node)?;
    let progress = Progress::new(&node.name);
    let outcome = match command {
        Start(_) => cluster.start(node).map(|()| "powered on"),
        Stop { wait_timeout, .. } => {
            progress.waiting("waiting for the node to shut down");
            cluster.stop(node, *wait_timeout).map(|()| "powered off")
        }
        Kill(_) => cluster.kill(node).map(|()| "powered off"),
        Isolate(_) => cluster.set_cut_off(node, true).map(|()| "cut off from the other nodes"),
        Heal(_) => cluster.set_cut_off(node, false).map(|()| "connected to the other nodes"),
    };
    outcome.map(|state| progress.note(state))
}

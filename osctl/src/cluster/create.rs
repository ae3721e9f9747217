//! `osctl cluster create`

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use corten_provision::{Cluster, Hardware, ProvisionerKind, Request, Role};
use futures_util::future::try_join_all;
use tonic::Code;

use super::{Place, configs};
use crate::commands::{apply_config, bootstrap, health, kubeconfig, parse_duration};
use crate::connection::{Connection, Credentials, DialError, Endpoint, Node};
use crate::progress::{self, Progress};
use crate::{error, files, offline, output};

/// How often a wait makes sure that the nodes are still on.
const POWER_CHECK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: Place,
    /// What a node is
    #[arg(long, value_enum, default_value_t)]
    provisioner: Provisioner,
    /// The number of control planes
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..), value_name = "COUNT")]
    controlplanes: u8,
    /// The number of workers
    #[arg(long, default_value_t = 0, value_name = "COUNT")]
    workers: u8,
    /// A patch for every node's config, or @FILE. Repeat it to apply several in order
    #[arg(long, value_name = "PATCH", allow_hyphen_values = true)]
    config_patch: Vec<String>,
    /// Make the cluster's endpoint a virtual IP that the control planes share
    #[arg(long)]
    vip: bool,
    /// Give the cluster no route out
    #[arg(long)]
    isolated: bool,
    /// Let virtual machines reach this port of the host's loopback, at 10.0.2.100. May be repeated
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..), value_name = "PORT")]
    host_port: Vec<u16>,
    /// One more argument for each node's QEMU, where {node} is the node's number, from 1. May be repeated
    #[arg(long, allow_hyphen_values = true, value_name = "ARGUMENT")]
    qemu_arg: Vec<String>,
    /// Boot the ISO, and install to a blank disk
    #[arg(long)]
    iso: bool,
    /// The folder with corten-vm.raw and corten-vm.iso [default: the one that holds osctl]
    #[arg(long, value_name = "DIR")]
    images: Option<PathBuf>,
    /// Leave the nodes in maintenance mode
    #[arg(long)]
    skip_config: bool,
    /// If the cluster exists, power it on and wait for it, with the image and the settings that it has
    #[arg(long)]
    reuse: bool,
    /// The CPUs of each virtual machine [default: 2 with KVM, else 1]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=255), value_name = "COUNT")]
    cpus: Option<u16>,
    /// The memory of each virtual machine
    #[arg(long, default_value_t = 3072, value_parser = clap::value_parser!(u32).range(512..), value_name = "MIB")]
    memory: u32,
    /// The size of each disk. A disk takes only the space that is written to
    #[arg(long, default_value_t = 32, value_name = "GIB")]
    disk: u16,
    /// More blank disks for each virtual machine
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=16), value_name = "COUNT")]
    extra_disks: u8,
    /// How long to wait
    #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "DURATION")]
    wait_timeout: Duration,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Provisioner {
    /// A virtual machine that boots the real image
    #[default]
    Qemu,
    /// The same root and init in namespaces of this kernel. Needs root
    Sandbox,
}

pub fn run(args: &Args) -> Result<()> {
    let (state, name) = (args.place.state()?, &args.place.name);
    let cluster = if args.reuse && state.join(name.as_str()).exists() {
        progress::note(&format!("{name}: exists already, and keeps its image and settings"));
        args.place.open()?
    } else {
        create(args, &state)?
    };
    let place = format!("--name {name}{}", args.place.state.as_deref().map(state_flag).unwrap_or_default());
    let destroy = format!("{} cluster destroy {place}", program("osctl"));
    if let Err(failure) = bring_up(&cluster, args) {
        let nodes = &cluster.record.nodes;
        let suspect = nodes.iter().find(|node| cluster.pid(node).is_none()).or(nodes.first());
        let last_words = suspect.map(|node| cluster.last_words(node)).unwrap_or_default();
        bail!(
            "{}\n\n{last_words}\n\nThe cluster is left as it is. To remove it:\n  {destroy}",
            error::describe(&failure)
        );
    }
    output::print(&format!("{}\nTo remove it, with its data:\n  {destroy}\n", instructions(&cluster, args)))
}

/// Makes the machines and their configs. A request that is refused leaves nothing behind.
fn create(args: &Args, state: &Path) -> Result<Cluster> {
    let patches = offline::load_patches(&args.config_patch)?;
    let images = args.images.clone().or_else(own_folder).context("osctl has no folder: give --images")?;
    let request = Request {
        name: args.place.name.clone(),
        provisioner: match args.provisioner {
            Provisioner::Qemu => ProvisionerKind::Qemu,
            Provisioner::Sandbox => ProvisionerKind::Sandbox,
        },
        control_planes: args.controlplanes,
        workers: args.workers,
        isolated: args.isolated,
        iso: args.iso,
        qemu_arguments: args.qemu_arg.clone(),
        host_ports: args.host_port.clone(),
        hardware: Hardware {
            cpus: args.cpus.unwrap_or_else(corten_provision::default_cpus),
            memory_mib: args.memory,
            disk_gib: args.disk,
            extra_disks: args.extra_disks,
        },
        images,
    };
    let cluster = Cluster::create(state, &request)?;
    match configs::generate(&cluster, &request.images, &patches, args.vip) {
        Ok(()) => Ok(cluster),
        Err(failure) => Cluster::destroy(state, &request.name).and(Err(failure)),
    }
}

/// Each step passes over what is done already, so this also finishes an interrupted `create`.
fn bring_up(cluster: &Cluster, args: &Args) -> Result<()> {
    let machines = &cluster.record.nodes;
    machines.iter().try_for_each(|machine| cluster.start(machine))?;
    let all_ready = try_join_all(machines.iter().map(async |machine| {
        let progress = Progress::new(&machine.name);
        let ready = progress.within(args.wait_timeout, bring_up_node(cluster, machine, args, &progress)).await;
        ready.with_context(|| machine.name.clone())
    }));
    let power_failure = async {
        loop {
            match machines.iter().find(|machine| cluster.pid(machine).is_none()) {
                Some(machine) => return anyhow!("{} has powered off", machine.name),
                None => tokio::time::sleep(POWER_CHECK_INTERVAL).await,
            }
        }
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            ready = all_ready => ready.map(drop),
            failure = power_failure => Err(failure),
        }
    })
}

async fn bring_up_node(
    cluster: &Cluster,
    machine: &corten_provision::Node,
    args: &Args,
    progress: &Progress,
) -> Result<()> {
    let endpoint: Endpoint = machine.address.to_string().parse()?;
    let answers = async |connection: Connection| anyhow::Ok(connection.machine().version(()).await.map(drop)?);
    let unconfigured = Node::at(endpoint.clone(), Credentials::insecure(Vec::new()));
    progress.waiting("booting");
    if args.skip_config {
        return unconfigured.retry(progress, answers).await;
    }

    let config = files::read_text(&configs::machine_config_path(cluster, machine.role))?;
    let applied = unconfigured.retry(progress, async |connection| {
        progress.waiting(if cluster.record.iso { "installing to disk" } else { "applying the config" });
        apply_config::apply(&connection, apply_config::request(&config), progress).await
    });
    match applied.await {
        Err(failure) if !matches!(failure.downcast_ref(), Some(DialError::Configured)) => return Err(failure),
        _ => {}
    }
    let node = Node::at(endpoint, configs::credentials(cluster)?);
    if !configs::runs_kubernetes(cluster)? {
        return node.retry(progress, answers).await;
    }

    if cluster.record.nodes.first().is_some_and(|first| first.name == machine.name) {
        found(cluster, machine, &node, progress).await?;
    }
    health::wait_until_healthy(&node, args.wait_timeout, progress).await
}

/// Bootstraps the first node. The others join it by themselves.
async fn found(cluster: &Cluster, machine: &corten_provision::Node, node: &Node, progress: &Progress) -> Result<()> {
    let bootstrapped = node.retry(progress, async |connection| {
        progress.waiting("bootstrapping etcd");
        bootstrap::bootstrap(&connection).await
    });
    match bootstrapped.await {
        Err(failure) if error::code(&failure) != Some(Code::AlreadyExists) => return Err(failure),
        _ => {}
    }
    // Before the wait, so that kubectl can tell why a cluster does not become healthy.
    let fetched = node.retry(progress, async |connection| kubeconfig::fetch(&connection).await).await?;
    configs::save_kubeconfig(cluster, &fetched, machine.address)
}

fn instructions(cluster: &Cluster, args: &Args) -> String {
    let (name, osctl) = (&cluster.record.name, program("osctl"));
    let osconfig = format!("  export OSCONFIG={}\n", quote(&configs::osconfig_path(cluster)));
    let kubeconfig = configs::kubeconfig_path(cluster);
    match cluster.record.nodes.first() {
        Some(first) if args.skip_config => {
            let config = quote(&configs::machine_config_path(cluster, Role::ControlPlane));
            let apply = format!("{osctl} apply-config --insecure -n {} -f {config}", first.address);
            format!("Cluster {name} is in maintenance mode. To go on:\n{osconfig}  {apply}\n")
        }
        _ if kubeconfig.exists() => format!(
            "Cluster {name} is ready. To use it:\n{osconfig}  export KUBECONFIG={}\n  {} get nodes\n  {osctl} service\n",
            quote(&kubeconfig),
            program("kubectl")
        ),
        _ => format!("Cluster {name} is ready, without Kubernetes. To use it:\n{osconfig}  {osctl} service\n"),
    }
}

fn own_folder() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.parent()?.to_owned())
}

/// How to run a program in a shell: by its path if it is beside osctl, which may not be on `PATH`.
fn program(name: &str) -> String {
    let beside = own_folder().map(|folder| folder.join(name)).filter(|path| path.is_file());
    beside.map_or(name.to_owned(), |path| quote(&path))
}

fn state_flag(state: &Path) -> String {
    format!(" --state {}", quote(&std::path::absolute(state).unwrap_or(state.into())))
}

/// A path as one word for a shell.
fn quote(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|character| character.is_ascii_alphanumeric() || "/._-".contains(character)) {
        return text.into_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn a_shell_reads_a_quoted_path_back() {
        for path in ["/plain/a-1.yaml", "/my state/it's", "/$HOME/`id`;*\\"] {
            let script = format!("printf %s {}", super::quote(path.as_ref()));
            assert_eq!(Command::new("sh").args(["-c", &script]).output().unwrap().stdout, path.as_bytes());
        }
    }
}

//! The commands that call nodes, and those that edit the osconfig.

pub mod apply_config;
mod backup;
pub mod bootstrap;
pub mod certs;
pub mod config;
mod config_history;
mod edit_config;
mod etcd;
mod etcd_members;
mod get;
pub mod health;
mod image;
mod join;
pub mod kubeconfig;
mod logs;
mod members;
mod policy;
mod power;
mod reset;
mod rotate_ca;
mod rotate_encryption_key;
mod service;
mod snapshot_file;
mod time;
mod token;
mod trust;
mod upgrade;
mod upgrade_k8s;
mod version;

use std::time::Duration;

use anyhow::Result;

use crate::connection::Options;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give nodes a machine config
    #[command(after_help = "Example:\n  osctl apply-config --insecure -n 10.0.0.2 -f controlplane.yaml")]
    ApplyConfig(apply_config::Args),
    /// Patch the configs of running nodes
    #[command(after_help = "Example:\n  osctl patch mc -n 10.0.0.2,10.0.0.3 -p @labels.yaml --dry-run")]
    Patch(edit_config::PatchArgs),
    /// Edit the configs of running nodes in $EDITOR
    #[command(after_help = "Example:\n  osctl edit mc -n 10.0.0.2")]
    Edit(edit_config::Target),
    /// List, show and restore the configs that a node has had
    #[command(after_help = "Examples:\n  osctl config-history\n  osctl config-history restore 6 -n 10.0.0.2")]
    ConfigHistory(config_history::Args),
    /// Start a new cluster on one control plane. Run it once for each cluster
    #[command(
        after_help = "Examples:\n  osctl bootstrap -n 10.0.0.2\n  osctl bootstrap -n 10.0.0.2 --recover-from etcd.db"
    )]
    Bootstrap(bootstrap::Args),
    /// Manage the tokens with which nodes join
    #[command(subcommand, after_help = "Example:\n  osctl token create --role worker")]
    Token(token::Command),
    /// Have nodes in maintenance mode fetch their config with a token
    #[command(after_help = "Example:\n  osctl join \"$(osctl token create)\" --insecure -n 10.0.0.5")]
    Join(join::Args),
    /// Manage the names that nodes hold. `osctl get members` lists them
    #[command(subcommand, after_help = "Example:\n  osctl member remove worker-1")]
    Member(join::MemberCommand),
    /// Wait until the cluster is healthy
    #[command(after_help = "Example:\n  osctl health -n 10.0.0.2 --wait-timeout 5m")]
    Health(health::Args),
    /// Fetch an admin's kubeconfig from a control plane
    #[command(after_help = "Examples:\n  osctl kubeconfig -n 10.0.0.2\n  osctl kubeconfig -n 10.0.0.2 ./kubeconfig")]
    Kubeconfig(kubeconfig::Args),
    /// Look after the members of etcd, and back it up
    #[command(subcommand, after_help = "Example:\n  osctl etcd snapshot -n 10.0.0.2 etcd.db")]
    Etcd(etcd::Command),
    /// Set what the cluster does by itself: its backups
    #[command(subcommand, after_help = policy::EXAMPLE)]
    Policy(policy::Command),
    /// Encrypt every Secret with a new key, and retire the old one
    #[command(after_help = "Example:\n  osctl rotate-encryption-key -n 10.0.0.2")]
    RotateEncryptionKey(rotate_encryption_key::Args),
    /// Show the versions of osctl and of nodes
    #[command(after_help = "Example:\n  osctl version -n 10.0.0.2")]
    Version(version::Args),
    /// Show resources. `osctl get rd` lists their types
    #[command(after_help = "Examples:\n  osctl get conditions --watch\n  osctl get disks --insecure -n 10.0.0.2")]
    Get(get::Args),
    /// List, inspect, start and stop services
    #[command(alias = "services", after_help = "Examples:\n  osctl service\n  osctl service kubelet restart")]
    Service(service::Args),
    /// Show a service's log
    #[command(after_help = "Example:\n  osctl logs etcd --tail 20 -f")]
    Logs(logs::LogsArgs),
    /// Show the kernel's log
    #[command(after_help = "Example:\n  osctl dmesg -f")]
    Dmesg(logs::DmesgArgs),
    /// Compare the clocks of nodes with their time server
    #[command(after_help = "Examples:\n  osctl time\n  osctl time --check ntp.example.com")]
    Time(time::Args),
    /// Manage the container images on nodes
    #[command(subcommand, alias = "images", after_help = "Example:\n  osctl image list")]
    Image(image::Command),
    /// Upgrade Kubernetes. Run it again to finish an interrupted upgrade
    #[command(after_help = "Example:\n  osctl upgrade-k8s -n 10.0.0.2 --to 1.34.3")]
    UpgradeK8s(upgrade_k8s::Args),
    /// Reboot nodes, all at once
    #[command(after_help = "Example:\n  osctl reboot -n 10.0.0.2")]
    Reboot(power::RebootArgs),
    /// Reboot nodes into the release that they ran before
    #[command(after_help = "Example:\n  osctl get bootslots -n 10.0.0.2\n  osctl rollback -n 10.0.0.2")]
    Rollback(power::RollbackArgs),
    /// Install another release of Corten and reboot into it. A node that it breaks goes back by itself
    #[command(after_help = "Example:\n  osctl upgrade -n 10.0.0.2 --file corten-vm.upgrade")]
    Upgrade(upgrade::Args),
    /// List certificates and when they expire, or revoke a client's
    #[command(after_help = "Examples:\n  osctl certs -n 10.0.0.2\n  osctl certs revoke ./leaked-osconfig")]
    Certs(certs::Args),
    /// Replace the CAs of the node API and of Kubernetes on every node, and renew this osconfig
    #[command(after_help = "Example:\n  osctl rotate-ca -n 10.0.0.2 --dry-run=false")]
    RotateCa(rotate_ca::Args),
    /// Manage the keys whose upgrades nodes accept
    #[command(subcommand, after_help = "Example:\n  osctl trust list")]
    Trust(trust::Command),
    /// Erase the config and data of nodes, which return to maintenance mode
    #[command(after_help = "Examples:\n  osctl reset -n 10.0.0.2\n  osctl reset -n 10.0.0.2 --wipe-mode system-disk")]
    Reset(reset::Args),
    /// Power nodes off
    #[command(after_help = "Example:\n  osctl shutdown -n 10.0.0.2 --wait=false")]
    Shutdown(power::ShutdownArgs),
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    match command {
        Command::ApplyConfig(args) => apply_config::run(options, args).await,
        Command::Patch(args) => edit_config::patch(options, args).await,
        Command::Edit(args) => edit_config::edit(options, args).await,
        Command::ConfigHistory(args) => config_history::run(options, args).await,
        Command::Bootstrap(args) => bootstrap::run(options, args).await,
        Command::Policy(command) => policy::run(options, command).await,
        Command::RotateEncryptionKey(args) => rotate_encryption_key::run(options, args).await,
        Command::Token(command) => token::run(options, command).await,
        Command::Join(args) => join::run(options, args).await,
        Command::Member(command) => join::member(options, command).await,
        Command::Health(args) => health::run(options, args).await,
        Command::Kubeconfig(args) => kubeconfig::run(options, args).await,
        Command::Etcd(command) => etcd::run(options, command).await,
        Command::Version(args) => version::run(options, args).await,
        Command::Get(args) => get::run(options, args).await,
        Command::Service(args) => service::run(options, args).await,
        Command::Logs(args) => logs::logs(options, args).await,
        Command::Dmesg(args) => logs::dmesg(options, args).await,
        Command::Time(args) => time::run(options, args).await,
        Command::Image(command) => image::run(options, command).await,
        Command::UpgradeK8s(args) => upgrade_k8s::run(options, args).await,
        Command::Reboot(args) => power::reboot(options, args).await,
        Command::Rollback(args) => power::rollback(options, args).await,
        Command::Upgrade(args) => upgrade::run(options, args).await,
        Command::Certs(args) => certs::run(options, args).await,
        Command::RotateCa(args) => rotate_ca::run(options, args).await,
        Command::Trust(command) => trust::run(options, command).await,
        Command::Reset(args) => reset::run(options, args).await,
        Command::Shutdown(args) => power::shutdown(options, args).await,
    }
}

/// For flags such as `--timeout 1m30s`.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse::<jiff::SignedDuration>().ok().and_then(|duration| Duration::try_from(duration).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a duration above zero, such as 90s, 10m or 1h30m")
}

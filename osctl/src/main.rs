//! The Corten client.

mod cluster;
mod commands;
mod connection;
mod error;
mod files;
mod offline;
mod output;
mod progress;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Manages Corten nodes and local clusters
#[derive(Parser)]
#[command(name = "osctl", version = corten_node::VERSION, after_help = "Example:\n  osctl -n 10.0.0.2 health")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: connection::Options,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Node(commands::Command),
    /// Edit the osconfig, which holds the addresses and credentials of clusters
    #[command(subcommand, after_help = "Example:\n  osctl config merge ./osconfig")]
    Config(commands::config::Command),
    #[command(flatten)]
    Offline(offline::Command),
    /// Run a cluster on this machine
    #[command(subcommand, after_help = "Example:\n  osctl cluster create --name demo")]
    Cluster(cluster::Command),
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            progress::note(&format!("error: {}", error::describe(&failure)));
            ExitCode::FAILURE
        }
    }
}

fn call_nodes(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup that lost the race must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn run(Cli { command, options }: Cli) -> Result<()> {
    match command {
        Command::Node(command) => call_nodes(commands::run(&options, command)),
        Command::Config(command) => commands::config::run(&options, command),
        Command::Offline(command) => offline::run(command),
        // It enters namespaces, which a process can do only while it has one thread.
        Command::Cluster(command) => cluster::run(command),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_flags_clash_and_every_command_shows_an_example() {
        fn check(command: &clap::Command) {
            let help = command.clone().render_long_help().to_string();
            assert!(command.has_subcommands() || help.contains("Example"), "{} has no example", command.get_name());
            command.get_subcommands().filter(|sub| !sub.is_hide_set() && sub.get_name() != "help").for_each(check);
            let shorts: Vec<_> = command.get_arguments().filter_map(clap::Arg::get_short).collect();
            assert!(shorts.iter().all(|short| shorts.iter().filter(|other| *other == short).count() == 1), "{help}");
        }
        let mut cli = super::Cli::command();
        cli.build();
        check(&cli);
    }
}

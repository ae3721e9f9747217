//! `osctl config`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use corten_config::osconfig::OsConfig;
use serde_json::json;

use crate::connection::{Endpoint, Options, find_context, parse_osconfig};
use crate::output::{FormatOption, Listing};
use crate::{files, progress};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set the addresses that the context connects to
    #[command(alias = "endpoints", after_help = "Example:\n  osctl config endpoint 10.0.0.2 10.0.0.3")]
    Endpoint {
        #[arg(required = true, value_delimiter = ',')]
        addresses: Vec<Endpoint>,
    },
    /// Set the nodes that the context acts on
    #[command(alias = "nodes", after_help = "Example:\n  osctl config node 10.0.0.2")]
    Node {
        #[arg(required = true, value_delimiter = ',')]
        addresses: Vec<Endpoint>,
    },
    /// Add the contexts of another osconfig or talosconfig, and switch to its current one
    #[command(after_help = "Example:\n  osctl config merge ./osconfig")]
    Merge { file: PathBuf },
    /// Switch to another context
    #[command(after_help = "Example:\n  osctl config context demo")]
    Context { name: String },
    /// Have a control plane issue another osconfig
    #[command(after_help = "Example:\n  osctl config new reader.osconfig --roles os:reader --crt-ttl 720h")]
    New(super::certs::NewArgs),
    /// List the contexts
    #[command(after_help = "Example:\n  osctl config contexts")]
    Contexts(FormatOption),
}

pub fn run(options: &Options, command: Command) -> Result<()> {
    let texts = |addresses: Vec<Endpoint>| addresses.iter().map(Endpoint::to_string).collect();
    match command {
        Command::Endpoint { addresses } => {
            edit(options, |config| options.context(config).map(|context| context.endpoints = texts(addresses)))
        }
        Command::Node { addresses } => {
            edit(options, |config| options.context(config).map(|context| context.nodes = texts(addresses)))
        }
        Command::Context { name } => edit(options, |config| {
            find_context(config, &name)?;
            config.context = name;
            Ok(())
        }),
        Command::Merge { file } => {
            let other = parse_osconfig(&file, &files::read_text(&file)?)?;
            ensure!(!other.contexts.is_empty(), "{} has no contexts", file.display());
            let current = edit(options, |config| {
                merge(config, other);
                Ok(config.context.clone())
            })?;
            progress::note(&format!(
                "merged into {}; the current context is now {current}",
                options.osconfig_path()?.display()
            ));
            Ok(())
        }
        Command::New(args) => crate::call_nodes(super::certs::new_config(options, args)),
        Command::Contexts(format) => {
            let config = options.load_osconfig()?;
            let mut listing = Listing::new(format.output, ["CURRENT", "NAME", "ENDPOINTS", "NODES"]);
            for (name, context) in &config.contexts {
                let (current, endpoints, nodes) = (*name == config.context, &context.endpoints, &context.nodes);
                let item = json!({ "name": name, "current": current, "endpoints": endpoints, "nodes": nodes });
                listing.push([if current { "*" } else { "" }, name, &endpoints.join(","), &nodes.join(",")], &item)?;
            }
            listing.print()
        }
    }
}

pub fn edit<T: Default>(options: &Options, change: impl FnOnce(&mut OsConfig) -> Result<T>) -> Result<T> {
    let path = options.osconfig_path()?;
    let mut value = T::default();
    files::edit_private(&path, |text| {
        let text = text.filter(|text| !text.trim().is_empty());
        let mut config = text.map(|text| parse_osconfig(&path, &text)).transpose()?.unwrap_or_default();
        value = change(&mut config)?;
        Ok(config.to_yaml())
    })?;
    Ok(value)
}

/// A context whose name is taken gets a numbered one, unless the credentials are the same too: no key is ever lost.
fn merge(config: &mut OsConfig, other: OsConfig) {
    for (name, new) in other.contexts {
        let is_free = |name: &str| {
            config
                .contexts
                .get(name)
                .is_none_or(|old| (&old.cas, &old.identity, &old.other) == (&new.cas, &new.identity, &new.other))
        };
        let stored = files::free_name(&name, is_free);
        if name == other.context || config.context.is_empty() {
            config.context.clone_from(&stored);
        }
        let context = config.contexts.entry(stored).or_insert_with(|| new.clone());
        for (old, new) in [(&mut context.endpoints, new.endpoints), (&mut context.nodes, new.nodes)] {
            if !new.is_empty() {
                *old = new;
            }
        }
    }
}

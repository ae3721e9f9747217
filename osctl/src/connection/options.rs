//! From flags and the osconfig to the nodes that a command acts on.

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use anyhow::{Context as _, Result, bail, ensure};
use corten_config::osconfig::{Context, OsConfig};
use corten_pki::parse_fingerprint;

use super::{Credentials, Endpoint, Node};
use crate::commands::certs::expiry_warning;
use crate::{files, progress};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Connection")]
#[group(skip)]
pub struct Options {
    /// The nodes to act on [default: those of the context]
    #[arg(short, long, global = true, value_delimiter = ',')]
    nodes: Vec<String>,
    /// The addresses to connect to, each with an optional port [default: those of the context]
    #[arg(short, long, global = true, value_delimiter = ',')]
    endpoints: Vec<String>,
    /// The file with addresses and credentials [default: ~/.config/corten/osconfig]
    #[arg(long, global = true, env = "OSCONFIG", alias = "talosconfig", value_name = "FILE")]
    osconfig: Option<std::ffi::OsString>,
    /// The context to use, in place of the osconfig's current one
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// Dial each node itself and do not check its certificate, or only its fingerprint: for a worker that has not joined
    #[arg(long, global = true, require_equals = true, value_parser = parse_fingerprint, value_name = "FINGERPRINT")]
    unverified: Option<Option<String>>,
}

#[derive(clap::Args)]
pub struct InsecureOptions {
    /// Call nodes in maintenance mode, which have no config and need no osconfig
    #[arg(short, long)]
    insecure: bool,
    /// Believe only a node with this fingerprint, which its console shows
    #[arg(long, requires = "insecure", value_delimiter = ',', value_parser = parse_fingerprint, value_name = "FINGERPRINT")]
    cert_fingerprint: Vec<String>,
}

impl InsecureOptions {
    pub fn is_set(&self) -> bool {
        self.insecure
    }
}

impl Options {
    pub fn osconfig_path(&self) -> Result<PathBuf> {
        let given = self.osconfig.as_ref().filter(|path| !path.is_empty()).map(PathBuf::from);
        let default = || Some(std::env::home_dir()?.join(".config/corten/osconfig"));
        given.or_else(default).context("there is no home folder: give --osconfig")
    }

    pub fn load_osconfig(&self) -> Result<OsConfig> {
        let path = self.osconfig_path()?;
        ensure!(
            path == *"-" || !matches!(path.try_exists(), Ok(false)),
            "there is no osconfig at {}: name one with --osconfig, add one with `osctl config merge FILE`, \
             or use --insecure for a node that has no config yet",
            path.display()
        );
        parse_osconfig(&path, &files::read_text(&path)?)
    }

    /// The context that `--context` names, or else the current one.
    pub fn context<'c>(&self, config: &'c mut OsConfig) -> Result<&'c mut Context> {
        let name = self.context.clone().unwrap_or_else(|| config.context.clone());
        find_context(config, &name)
    }

    /// The endpoints and the nodes, from the flags or else from the context.
    pub fn addresses(&self, context: &Context) -> (Vec<String>, Vec<String>) {
        let choose = |flag: &Vec<String>, stored: &Vec<String>| if flag.is_empty() { stored } else { flag }.clone();
        (choose(&self.endpoints, &context.endpoints), choose(&self.nodes, &context.nodes))
    }

    pub fn nodes(&self) -> Result<Vec<Node>> {
        self.reach(None)
    }

    /// These nodes, in place of the chosen ones.
    pub fn nodes_at(&self, addresses: &[String]) -> Result<Vec<Node>> {
        self.reach(Some(addresses))
    }

    fn reach(&self, addresses: Option<&[String]>) -> Result<Vec<Node>> {
        static WARNED: Once = Once::new();
        let mut config = self.load_osconfig()?;
        let context = self.context(&mut config)?;
        let (Some(identity), false) = (&context.identity, context.cas.is_empty()) else {
            bail!("the osconfig's context needs all of `ca`, `crt` and `key`");
        };
        if let Some(warning) = expiry_warning(&identity.certificate, SystemTime::now()) {
            WARNED.call_once(|| progress::note(&warning));
        }
        let (endpoints, chosen) = self.addresses(context);
        let nodes = addresses.unwrap_or(&chosen);
        let credentials = Credentials::mutual(&context.cas, identity)?;
        let Some(fingerprint) = &self.unverified else { return plan(nodes, &endpoints, &credentials) };
        ensure!(!self.nodes.is_empty(), "--unverified needs the node's address: give it with -n");
        plan(nodes, &[], &credentials.pinned(Vec::from_iter(fingerprint.clone())))
    }

    /// For what any control plane can answer: the one node given with -n, or else whichever endpoint answers.
    pub fn any_control_plane(&self, command: &str) -> Result<Node> {
        let mut config = self.load_osconfig()?;
        let endpoints = if self.endpoints.is_empty() { &self.context(&mut config)?.endpoints } else { &self.endpoints };
        if !self.nodes.is_empty() || endpoints.is_empty() {
            return self.one_node(command);
        }
        let first = Self { nodes: endpoints[..1].to_vec(), ..self.clone() }.one_node(command)?;
        Ok(Node { endpoints: parse_distinct(endpoints)?, ..first })
    }

    pub fn one_node(&self, command: &str) -> Result<Node> {
        let [node] = <[Node; 1]>::try_from(self.nodes()?)
            .ok()
            .with_context(|| format!("{command} takes one node: choose it with -n"))?;
        Ok(node)
    }

    /// A node in maintenance mode forwards nothing, so each is dialled itself.
    pub fn nodes_or_insecure(&self, options: &InsecureOptions) -> Result<Vec<Node>> {
        if !options.insecure {
            return self.nodes();
        }
        let addresses = if self.nodes.is_empty() { &self.endpoints } else { &self.nodes };
        ensure!(!addresses.is_empty(), "--insecure needs the node's address: give it with -n");
        plan(addresses, &[], &Credentials::insecure(options.cert_fingerprint.clone()))
    }
}

pub fn parse_osconfig(path: &Path, text: &str) -> Result<OsConfig> {
    OsConfig::parse(text.as_bytes()).with_context(|| format!("{} is not a valid osconfig", path.display()))
}

pub fn find_context<'c>(config: &'c mut OsConfig, name: &str) -> Result<&'c mut Context> {
    let known: Vec<_> = config.contexts.keys().cloned().collect();
    config.contexts.get_mut(name).with_context(|| format!("the osconfig has no context {name:?}; it has {known:?}"))
}

/// A node that is an endpoint, or has none, is dialled itself. Any other is called through the endpoints.
fn plan(nodes: &[String], endpoints: &[String], credentials: &Credentials) -> Result<Vec<Node>> {
    let (mut nodes, endpoints) = (parse_distinct(nodes)?, parse_distinct(endpoints)?);
    if nodes.is_empty() {
        // With several endpoints, a reboot would hit whichever answered first.
        ensure!(endpoints.len() == 1, "no node is chosen: give -n, or set one with `osctl config node`");
        nodes.clone_from(&endpoints);
    }
    let reach = |node: Endpoint| {
        if endpoints.is_empty() || endpoints.contains(&node) {
            return Ok(Node::at(node, credentials.clone()));
        }
        ensure!(node.port == corten_api::PORT, "only an endpoint can have a port: give {node} with -e");
        let name = node.to_string();
        Ok(Node { target: Some(name.parse()?), name, endpoints: endpoints.clone(), credentials: credentials.clone() })
    };
    nodes.into_iter().map(reach).collect()
}

fn parse_distinct(texts: &[String]) -> Result<Vec<Endpoint>> {
    let mut distinct = Vec::new();
    for text in texts {
        let endpoint = text.parse()?;
        if !distinct.contains(&endpoint) {
            distinct.push(endpoint);
        }
    }
    Ok(distinct)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(nodes: &str, endpoints: &str) -> Option<String> {
        let list = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
        let describe = |node: &Node| {
            let endpoints: Vec<_> = node.endpoints.iter().map(Endpoint::to_string).collect();
            format!("{} {} {}", node.name, if node.target.is_some() { "through" } else { "at" }, endpoints.join("|"))
        };
        let nodes = plan(&list(nodes), &list(endpoints), &Credentials::insecure(vec![])).ok()?;
        Some(nodes.iter().map(describe).collect::<Vec<_>>().join(", "))
    }

    #[test]
    fn a_node_is_dialled_itself_where_it_can_be() {
        assert_eq!(planned("a A b:7", "").unwrap(), "a at a, b:7 at b:7");
        assert_eq!(planned("b c", "a b").unwrap(), "b at b, c through a|b");
        assert_eq!(planned("", "a:7").unwrap(), "a:7 at a:7");
    }

    #[test]
    fn an_unclear_target_is_refused() {
        assert_eq!([planned("", ""), planned("", "a b"), planned("b:7", "a")], [None, None, None]);
    }
}

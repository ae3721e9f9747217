//! Runs the [proxy](super::proxy), and tells it where the API servers are.

use corten_config::Config;
use corten_node::{accounts, paths};
use corten_pki::San;
use serde::Serialize;

use super::proxy::{self, Settings, Source, Upstream};
use crate::cluster::Member;
use crate::facts::{NoFacts, NodeFacts};
use crate::kubernetes::{Server, readiness_files};
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::{Privileges, Probe, Program, Service, ServiceFolder, ServiceSpec};

const SERVICE: &str = "kube-prism";

/// The name of the service, for those that need it.
pub fn prism_if_on(config: &Config) -> Option<&'static str> {
    config.traffic.kube_prism_port.map(|_| SERVICE)
}

/// The id is its URL.
#[derive(PartialEq, Serialize)]
struct KubePrismUpstream(Upstream);

impl Resource for KubePrismUpstream {
    const DEFINITION: Definition = Definition::new("k8s", "KubePrismUpstreams.k8s.corten.dev", "KubePrismUpstream")
        .columns(&[("Source", "{.source}")]);
}

fn upstreams<'a>(
    config: &Config,
    name: &str,
    own_names: &[San],
    members: impl Iterator<Item = &'a Member>,
) -> Vec<Upstream> {
    let local = config.control_plane.as_ref().map(|_| Server::on_loopback(config.cluster.local_api_server_port));
    let others = members.filter(|member| member.hostname != name).flat_map(Server::of_member);
    let mut all: Vec<_> = local.into_iter().map(|server| Upstream { server, source: Source::Local }).collect();
    all.extend(others.map(|server| Upstream { server, source: Source::Member }));
    let endpoint = Server::at_endpoint(&config.cluster);
    // The endpoint can be this node's own API server, or even the proxy itself.
    let own_ports =
        [config.traffic.kube_prism_port, all.first().filter(|it| it.source == Source::Local).map(|it| it.server.port)];
    let is_own =
        own_ports.contains(&Some(endpoint.port)) && endpoint.host.parse().is_ok_and(|host| own_names.contains(&host));
    if !is_own && all.iter().all(|it| it.server != endpoint) {
        all.push(Upstream { server: endpoint, source: Source::Endpoint });
    }
    all
}

fn service(store: &Store, node: &NodeFacts, port: u16) -> anyhow::Result<Service> {
    let members = store.list::<Member>();
    let upstreams = upstreams(node.config(), &node.name, &node.own_names, members.iter().map(|(_, member)| &**member));
    store.replace_all(upstreams.iter().map(|it| (it.server.url(), KubePrismUpstream(it.clone()))));
    let mut folder = ServiceFolder::open(SERVICE, accounts::KUBE_PRISM)?;
    let settings = Settings { upstreams, files: readiness_files(&mut folder, node)? };
    // The proxy follows its files, so they have no digest that would restart it.
    let mut program = Program::new(paths::MACHINED, Privileges::of(accounts::KUBE_PRISM, &[]), 8);
    let settings = folder.file("settings.json", serde_json::to_vec(&settings)?)?;
    program.args = vec![proxy::COMMAND.to_owned(), port.to_string(), settings];
    Ok(Service::new(program, Probe::Tcp(port)))
}

pub struct KubePrism;

impl Controller for KubePrism {
    const NAME: &'static str = SERVICE;

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<Member>().output::<KubePrismUpstream>().output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let port = crate::facts::kubernetes_config(pass).and_then(|active| active.config.traffic.kube_prism_port);
        let spec = match (port, NodeFacts::gather(pass)) {
            (Some(port), Ok(node)) => service(pass, &node, port)?.into(),
            (Some(_), Err(NoFacts::Waiting(reason))) => ServiceSpec::waiting(reason),
            _ => {
                pass.replace_all::<KubePrismUpstream>([]);
                ServiceSpec::Off
            }
        };
        pass.put(SERVICE, spec);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine_config::tests::new_config;

    #[test]
    fn the_proxy_is_never_its_own_upstream() {
        let mut config = new_config();
        let own = ["localhost".parse().unwrap()];
        let urls =
            |config: &Config| Vec::from_iter(upstreams(config, "a", &own, [].iter()).iter().map(|it| it.server.url()));
        assert_eq!(urls(&config), ["https://127.0.0.1:6443", "https://192.0.2.1:6443"]);
        config.cluster.endpoint = "https://localhost:7445".parse().unwrap();
        assert_eq!(urls(&config), ["https://127.0.0.1:6443"]);
    }
}

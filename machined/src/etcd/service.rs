use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use corten_config::Etcd;
use corten_node::accounts;
use corten_pki::{LeafRequest, Usage};

use super::binary::EtcdBinary;
use super::data::{Interruption, has_departed};
use super::membership::Membership;
use super::quorum::may_run;
use super::{DATA, SERVICE, version};
use crate::facts::{ControlPlaneFacts, NoFacts};
use crate::http::{ClientFiles, Endpoint};
use crate::runtime::{Controller, Pass, Wiring};
use crate::services::{Flags, LEAF_LIFETIME, Privileges, Probe, Program, Service, ServiceFolder, ServiceSpec};

pub const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;
const TURN_RETRY: Duration = Duration::from_secs(1);

fn url(address: IpAddr, port: u16) -> String {
    format!("https://{}", SocketAddr::new(address, port))
}

pub(super) fn peer_url(address: IpAddr) -> String {
    url(address, PEER_PORT)
}

/// The addresses at which the other members may call this node, best first.
pub(super) fn advertisable(node: &ControlPlaneFacts) -> Vec<IpAddr> {
    let etcd = &node.control_plane.etcd;
    node.addresses_in(&etcd.advertised_subnets).filter(|address| etcd.listen_subnets.allows(*address)).collect()
}

fn listening(node: &ControlPlaneFacts) -> std::collections::BTreeSet<IpAddr> {
    let filter = &node.control_plane.etcd.listen_subnets;
    if filter.include.is_empty() && filter.exclude.is_empty() {
        // To Go this address means both families.
        return [Ipv4Addr::UNSPECIFIED.into()].into();
    }
    node.addresses_in(filter).chain([Ipv4Addr::LOCALHOST.into()]).collect()
}

/// Gives the folder's service an identity of its own at etcd.
pub fn client_files(folder: &mut ServiceFolder, etcd: &Etcd, name: &str) -> anyhow::Result<ClientFiles> {
    Ok(ClientFiles {
        trusted: folder.trusted("etcd-ca.crt", [etcd.ca.certificate()])?,
        identity: folder.identity(
            "etcd-client.pem",
            &etcd.ca,
            &LeafRequest::new(name, Usage::Client, LEAF_LIFETIME),
        )?,
    })
}

pub(super) fn own_files(etcd: &Etcd) -> anyhow::Result<ClientFiles> {
    client_files(&mut ServiceFolder::open("machined", accounts::ROOT)?, etcd, "machined")
}

fn service(node: &ControlPlaneFacts, membership: &Membership, binary: &EtcdBinary) -> anyhow::Result<Service> {
    let etcd = &node.control_plane.etcd;
    let mut folder = ServiceFolder::open(SERVICE, accounts::ETCD)?;
    let trusted = folder.trusted("ca.crt", [etcd.ca.certificate()])?;
    let names = node.own_names.iter().cloned().chain([membership.peer_address.into()]);
    let request = LeafRequest::new(&membership.name, Usage::ServerAndClient, LEAF_LIFETIME).sans(names);
    let (address, listening) = (membership.peer_address, listening(node));

    let mut flags = Flags::default();
    for (prefix, file) in [("", "server.pem"), ("peer-", "peer.pem")] {
        let identity = folder.identity(file, &etcd.ca, &request)?;
        flags.set(&format!("{prefix}cert-file"), &identity).set(&format!("{prefix}key-file"), &identity);
        flags.set(&format!("{prefix}trusted-ca-file"), &trusted).set(&format!("{prefix}client-cert-auth"), true);
    }
    flags
        .set("name", &membership.name)
        .set("data-dir", DATA)
        .set_list("listen-client-urls", listening.iter().map(|address| url(*address, CLIENT_PORT)))
        .set_list("listen-peer-urls", listening.iter().copied().map(peer_url))
        .set("advertise-client-urls", url(address, CLIENT_PORT))
        .set("initial-advertise-peer-urls", peer_url(address))
        .set("enable-grpc-gateway", false);
    match &membership.initial_cluster {
        Some(members) => flags.set("initial-cluster", members).set("initial-cluster-state", "existing"),
        None => flags.set("initial-cluster", format!("{}={}", membership.name, peer_url(address))),
    };
    if let Some(token) = &membership.token {
        flags.set("initial-cluster-token", token);
    }
    for (name, value) in version::flags(binary.version.parse()?) {
        flags.set(name, value);
    }

    let mut program = Program::new(&binary.path, Privileges::of(accounts::ETCD, &[]), 192);
    let mut extra_args = etcd.extra_args.clone();
    if membership.initial_cluster.is_some() {
        // Values that suit the first node would have this one found a second cluster.
        extra_args.retain(|name, _| !matches!(name.as_str(), "initial-cluster" | "initial-cluster-state"));
    }
    if membership.token.is_some() {
        // With a fixed one, a cluster founded here anew would have the old one's id, and the old members would take
        // themselves for removed and delete their data.
        extra_args.remove("initial-cluster-token");
    }
    program.args = flags.with_extra(&extra_args);
    program.files_digest = folder.digest();
    // A full database still serves reads and deletions, and the API server is how one makes room.
    let (endpoint, path) = (Endpoint { port: CLIENT_PORT, tls: Some(own_files(etcd)?) }, "/health?exclude=NOSPACE");
    Ok(Service::new(program, Probe::Http { endpoint, path }))
}

async fn spec(pass: &mut Pass, node: &ControlPlaneFacts) -> anyhow::Result<ServiceSpec> {
    if has_departed() {
        return Ok(ServiceSpec::waiting("`osctl etcd join`: this node has left the cluster, or was removed"));
    }
    let Some(membership) = Membership::load()? else {
        return Ok(ServiceSpec::waiting(
            "the cluster to be bootstrapped (`osctl bootstrap`) or joined (`osctl get conditions etcd-membership`)",
        ));
    };
    pass.put(Membership::ID, membership.clone());
    let Some(binary) = pass.get::<EtcdBinary>(EtcdBinary::ID) else {
        return Ok(ServiceSpec::waiting("a binary that can open the data (`osctl get conditions etcd-version`)"));
    };
    let service = service(node, &membership, &binary)?;
    if may_run(pass, node, &service.program).await? {
        return Ok(service.into());
    }
    let reason = "a moment when the other members can spare this one, to restart it with new settings";
    pass.waiting(reason);
    pass.recheck_in(TURN_RETRY);
    Ok(ServiceSpec::waiting(reason))
}

pub struct EtcdService;

impl Controller for EtcdService {
    const NAME: &'static str = "etcd";

    fn wire(wiring: &Wiring) {
        ControlPlaneFacts::wire(wiring)
            .input::<Membership>()
            .input::<EtcdBinary>()
            .input::<Interruption>()
            .output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let spec = match ControlPlaneFacts::gather(pass) {
            _ if Interruption::stops(pass, SERVICE) => ServiceSpec::Off,
            Err(NoFacts::Off) => ServiceSpec::Off,
            Err(NoFacts::Waiting(reason)) => ServiceSpec::waiting(reason),
            Ok(node) => spec(pass, &node).await?,
        };
        pass.put(SERVICE, spec);
        Ok(())
    }
}

use std::net::SocketAddr;

use corten_config::Etcd;
use corten_node::accounts;
use corten_pki::{LeafRequest, Usage};

use super::binary::EtcdBinary;
use super::membership::Membership;
use super::{DATA, SERVICE, version};
use crate::facts::{ControlPlaneFacts, NoFacts};
use crate::http::{ClientFiles, Endpoint};
use crate::runtime::{Controller, Pass, Wiring};
use crate::services::{Flags, LEAF_LIFETIME, Privileges, Probe, Program, Service, ServiceFolder, ServiceSpec};

pub const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;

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
    let url = |port| format!("https://{}", SocketAddr::new(membership.peer_address, port));

    let mut flags = Flags::default();
    for (prefix, file) in [("", "server.pem"), ("peer-", "peer.pem")] {
        let identity = folder.identity(file, &etcd.ca, &request)?;
        flags.set(&format!("{prefix}cert-file"), &identity).set(&format!("{prefix}key-file"), &identity);
        flags.set(&format!("{prefix}trusted-ca-file"), &trusted).set(&format!("{prefix}client-cert-auth"), true);
    }
    flags
        .set("name", &membership.name)
        .set("data-dir", DATA)
        // To Go this address means both families.
        .set("listen-client-urls", format!("https://0.0.0.0:{CLIENT_PORT}"))
        .set("listen-peer-urls", format!("https://0.0.0.0:{PEER_PORT}"))
        .set("advertise-client-urls", url(CLIENT_PORT))
        .set("initial-advertise-peer-urls", url(PEER_PORT))
        .set("initial-cluster", format!("{}={}", membership.name, url(PEER_PORT)))
        .set("enable-grpc-gateway", false);
    for (name, value) in version::flags(binary.version.parse()?) {
        flags.set(name, value);
    }

    let mut program = Program::new(&binary.path, Privileges::of(accounts::ETCD, &[]), 192);
    program.args = flags.with_extra(&etcd.extra_args);
    program.files_digest = folder.digest();
    Ok(Service::new(
        program,
        Probe::Http { endpoint: Endpoint { port: CLIENT_PORT, tls: Some(own_files(etcd)?) }, path: "/health" },
    ))
}

pub struct EtcdService;

impl Controller for EtcdService {
    const NAME: &'static str = "etcd";

    fn wire(wiring: &Wiring) {
        ControlPlaneFacts::wire(wiring).input::<Membership>().input::<EtcdBinary>().output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let spec = match ControlPlaneFacts::gather(pass) {
            Err(NoFacts::Off) => ServiceSpec::Off,
            Err(NoFacts::Waiting(reason)) => ServiceSpec::waiting(reason),
            Ok(node) => match Membership::load()? {
                None => ServiceSpec::waiting("the cluster to be bootstrapped (`osctl bootstrap`)"),
                Some(membership) => {
                    pass.put(Membership::ID, membership.clone());
                    match pass.get::<EtcdBinary>(EtcdBinary::ID) {
                        Some(binary) => service(&node, &membership, &binary)?.into(),
                        None => ServiceSpec::waiting(
                            "a binary that can open the data (`osctl get conditions etcd-version`)",
                        ),
                    }
                }
            },
        };
        pass.put(SERVICE, spec);
        Ok(())
    }
}

//! A control plane's apid in front of other nodes, and on the port for joining.

// clippy exempts test functions, but not their helpers.
#![allow(clippy::unwrap_used)]

pub mod support;

use std::net::SocketAddr;
use std::time::SystemTime;

use corten_api::corten::image_service_client::ImageServiceClient;
use corten_api::corten::join_service_client::JoinServiceClient;
use corten_api::corten::{ImportRequest, SyncRequest};
use corten_api::machine::machine_service_client::MachineServiceClient;
use corten_api::machine::{BootstrapRequest, LogsRequest};
use corten_api::{Access, Caller, FORWARDER_ROLE, Role, UNKNOWN_CERTIFICATE};
use corten_node::api_identity::{ApiIdentity, Forwarding, Joining, KnownNode};
use corten_pki::{Identity, LeafRequest, Usage};
use futures_util::{StreamExt, TryStreamExt};
use support::{DAY, TestNode, connect, connect_to, with_headers};
use tonic::Code;
use tonic::transport::Channel;

fn edit(node: &TestNode, change: impl FnOnce(&mut ApiIdentity)) {
    let path = node.path("identity.json");
    let mut identity = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    change(&mut identity);
    corten_node::fs::replace(&path, &serde_json::to_vec(&identity).unwrap(), 0o600, None).unwrap();
}

/// `node-a`, which knows `node-2` to `node-9` at the loopback addresses that end so.
fn control_plane() -> TestNode {
    let node = TestNode::configured();
    let Identity { certificate, key } = node.client(FORWARDER_ROLE);
    let known = |n| KnownNode { name: format!("node-{n}"), aliases: vec![], addresses: vec![[127, 0, 0, n].into()] };
    let forwarding = Forwarding { certificate: certificate.pem(), key: key.pem(), nodes: (2..10).map(known).collect() };
    edit(&node, |identity| identity.forwarding = Some(forwarding));
    node
}

fn beside(first: &TestNode, number: u8) -> SocketAddr {
    ([127, 0, 0, number], first.address.port()).into()
}

fn worker(first: &TestNode, number: u8, name: &str) -> TestNode {
    let node = TestNode::at(beside(first, number));
    let request = LeafRequest::new("apid", Usage::Server, DAY).sans([name.parse().unwrap(), node.address.ip().into()]);
    let Identity { certificate, key } = first.authority.issue(&request, SystemTime::now()).unwrap();
    edit(&node, |identity| {
        (identity.certificate, identity.key) = (certificate.pem(), key.pem());
        identity.client_cas = Some(vec![first.authority.certificate().pem()]);
    });
    node
}

async fn machine(node: &TestNode, role: &str) -> MachineServiceClient<Channel> {
    MachineServiceClient::new(connect(node, Some(&node.client(role))).await.unwrap())
}

#[tokio::test]
async fn a_forwarded_call_has_its_callers_roles_and_only_a_control_plane_is_believed() {
    let first = control_plane();
    let second = worker(&first, 2, "node-2");
    let claims =
        [("corten-caller-access", "os:admin"), ("corten-caller-name-bin", "eA"), ("corten-caller-peer", "[::1]:1")];
    let [through, direct] = [("node", "NODE-2"), ("proxyfrom", "x")].map(|route| [&claims[..], &[route]].concat());

    let mut reader = machine(&first, "os:reader").await;
    reader.version(with_headers((), &through)).await.unwrap();
    let caller = Caller::from_metadata(&second.mock.record().headers).unwrap();
    assert_eq!((caller.access, caller.name.as_str()), (Access::Roles(vec![Role::Reader]), "tester"));
    let refusal = reader.bootstrap(with_headers(BootstrapRequest::default(), &through)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::PermissionDenied);

    let channel = connect_to(second.address, &first, Some(&first.client("os:reader"))).await.unwrap();
    let mut reader = MachineServiceClient::new(channel);
    let refusal = reader.bootstrap(with_headers(BootstrapRequest::default(), &direct)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::PermissionDenied);
    assert!(!second.mock.record().bootstrapped);

    let mut admin = machine(&first, "os:admin").await;
    admin.bootstrap(with_headers(BootstrapRequest::default(), &[("node", "node-2")])).await.unwrap();
    assert!(second.mock.record().bootstrapped && !first.mock.record().bootstrapped);
}

#[tokio::test]
async fn each_node_answers_or_fails_by_itself() {
    let first = control_plane();
    let _nodes = [worker(&first, 2, "node-2"), worker(&first, 3, "impostor"), TestNode::at(beside(&first, 4))];
    let targets = ["node-a", "node-2", "node-3", "node-4", "node-5", "node-2:50000"].map(|name| ("nodes", name));
    let replies = machine(&first, "os:reader").await.version(with_headers((), &targets)).await.unwrap().into_inner();
    let causes = ["", "", "not valid for name", UNKNOWN_CERTIFICATE, "refused", "no member's name"];
    assert_eq!(replies.messages.len(), causes.len());
    for ((reply, (_, name)), cause) in replies.messages.into_iter().zip(targets).zip(causes) {
        let label = reply.metadata.unwrap();
        assert_eq!((label.hostname.as_str(), reply.version.is_some()), (name, cause.is_empty()), "{}", label.error);
        assert!(label.error.contains(cause), "{name}: {}", label.error);
    }
}

#[tokio::test]
async fn a_silent_node_holds_up_no_stream() {
    let first = control_plane();
    let (_second, _silent) = (worker(&first, 2, "node-2"), std::net::TcpListener::bind(beside(&first, 3)).unwrap());
    let request = with_headers(
        LogsRequest { id: "etcd".into(), ..Default::default() },
        &[("nodes", "node-3"), ("nodes", "node-2")],
    );
    let items = machine(&first, "os:reader").await.logs(request).await.unwrap().into_inner();
    let items: Vec<_> = items.take(2).try_collect().await.unwrap();
    assert!(items.iter().all(|item| !item.bytes.is_empty() && item.metadata.as_ref().unwrap().hostname == "node-2"));
}

#[tokio::test]
async fn more_streams_than_a_connection_holds_and_a_restart_cost_no_call() {
    let first = control_plane();
    let second = worker(&first, 2, "node-2");
    let mut follows = Vec::new();
    for _ in 0..3 {
        let mut reader = machine(&first, "os:reader").await;
        for _ in 0..50 {
            let request = LogsRequest { id: "etcd".into(), follow: true, ..Default::default() };
            follows.push(reader.logs(with_headers(request, &[("node", "node-2")])).await.unwrap().into_inner());
        }
    }
    drop(second);
    let _again = worker(&first, 2, "node-2");
    machine(&first, "os:reader").await.version(with_headers((), &[("node", "node-2")])).await.unwrap();
    assert_eq!(follows.remove(0).try_collect::<Vec<_>>().await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn an_upload_streams_to_one_node_and_only_a_small_one_is_copied_to_several() {
    let first = control_plane();
    let second = worker(&first, 2, "node-2");
    let mut images = ImageServiceClient::new(connect(&first, Some(&first.client("os:admin"))).await.unwrap());
    let upload = |mebibytes| futures_util::stream::repeat(ImportRequest { chunk: vec![7; 1 << 20] }).take(mebibytes);
    let imported = || [&first, &second].map(|node| std::mem::take(&mut node.mock.record().imported).len() >> 20);
    let both = [("nodes", "node-a"), ("nodes", "node-2")];
    images.import(with_headers(upload(6), &both[1..])).await.unwrap();
    assert_eq!(imported(), [0, 6]);
    images.import(with_headers(upload(2), &both)).await.unwrap();
    assert_eq!(imported(), [2, 2]);
    assert_eq!(images.import(with_headers(upload(6), &both)).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(imported(), [0, 0]);
}

#[tokio::test]
async fn the_port_for_joining_is_a_control_planes_and_takes_only_small_calls_of_its_own() {
    let (node, stranger) = (TestNode::configured(), Identity::self_signed(&[]).unwrap());
    assert!(connect_to(node.join_address, &node, Some(&stranger)).await.is_err());
    edit(&node, |it| it.joining = Some(Joining { certificate: it.certificate.clone(), key: it.key.clone() }));

    for identity in [&stranger, &node.client("os:admin")] {
        let channel = connect_to(node.join_address, &node, Some(identity)).await.unwrap();
        assert_eq!(MachineServiceClient::new(channel).version(()).await.unwrap_err().code(), Code::PermissionDenied);
    }
    let mut join = JoinServiceClient::new(connect_to(node.join_address, &node, Some(&stranger)).await.unwrap());
    let large = SyncRequest { token: "x".repeat(40 << 10), ..Default::default() };
    assert!(join.sync(large).await.unwrap_err().message().contains("at most 32 KiB"));
    // The mock has no such service, so this is machined's answer.
    assert_eq!(join.sync(SyncRequest::default()).await.unwrap_err().code(), Code::Unimplemented);
}

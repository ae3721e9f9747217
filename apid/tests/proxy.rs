//! apid as a client sees it, over TLS on loopback.

// clippy exempts test functions, but not their helpers.
#![allow(clippy::unwrap_used)]

pub mod support;

use std::time::SystemTime;

use corten_api::corten::ImportRequest;
use corten_api::corten::image_service_client::ImageServiceClient;
use corten_api::cosi::WatchRequest;
use corten_api::cosi::state_client::StateClient;
use corten_api::machine::machine_service_client::MachineServiceClient;
use corten_api::machine::{ApplyConfigurationRequest, BootstrapRequest, LogsRequest};
use corten_api::{Access, Caller, Role};
use corten_pki::{Identity, Usage};
use futures_util::{StreamExt, TryStreamExt};
use support::machined::FLOOD_CHUNK_BYTES;
use support::{DAY, TestNode, authority, client, connect, with_headers};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tonic::Code;
use tonic::transport::Channel;

async fn machine(node: &TestNode, role: &str) -> MachineServiceClient<Channel> {
    MachineServiceClient::new(connect(node, Some(&node.client(role))).await.unwrap())
}

async fn is_served(node: &TestNode, identity: Option<&Identity>) -> bool {
    let Ok(channel) = connect(node, identity).await else { return false };
    MachineServiceClient::new(channel).version(()).await.is_ok()
}

fn log(id: &str, follow: bool) -> LogsRequest {
    LogsRequest { id: id.into(), follow, ..Default::default() }
}

#[tokio::test]
async fn only_a_current_client_certificate_from_the_nodes_ca_is_served() {
    let (node, now) = (TestNode::configured(), SystemTime::now());
    assert!(is_served(&node, Some(&node.client("os:reader"))).await);
    assert!(!is_served(&node, None).await);
    assert!(!is_served(&node, Some(&node.client("admin"))).await);
    assert!(!is_served(&node, Some(&client(&authority(now), "os:admin", Usage::Client, now))).await);
    for usage in [Usage::Server, Usage::ServerAndClient] {
        assert!(!is_served(&node, Some(&client(&node.authority, "os:admin", usage, now))).await);
    }
    let old = authority(now - 9 * DAY);
    node.trust(&old);
    assert!(is_served(&node, Some(&client(&old, "os:admin", Usage::Client, now))).await);
    assert!(!is_served(&node, Some(&client(&old, "os:admin", Usage::Client, now - 2 * DAY))).await);
}

#[tokio::test]
async fn a_node_whose_clock_is_behind_serves_its_owner_and_nobody_else() {
    let (node, future) = (TestNode::configured(), SystemTime::now() + 900 * DAY);
    let owners = authority(future);
    node.trust(&owners);
    assert!(is_served(&node, Some(&client(&owners, "os:admin", Usage::Client, future))).await);
    assert!(!is_served(&node, Some(&client(&authority(future), "os:admin", Usage::Client, future))).await);
}

#[tokio::test]
async fn roles_come_from_the_certificate_and_never_from_headers() {
    let node = TestNode::configured();
    let mut reader = machine(&node, "os:reader").await;
    let claims = [("corten-caller-access", "os:admin"), ("talos-role", "os:admin"), ("runtime", "Corten")];
    let refusal = reader.bootstrap(with_headers(BootstrapRequest::default(), &claims)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::PermissionDenied);
    reader.version(with_headers((), &claims)).await.unwrap();
    let record = node.mock.record();
    let caller = Caller::from_metadata(&record.headers).unwrap();
    assert_eq!((caller.access, caller.name.as_str()), (Access::Roles(vec![Role::Reader]), "tester"));
    assert!(!record.bootstrapped && !record.headers.contains_key("talos-role"));
    assert!(corten_api::is_corten_client(&record.headers));
}

#[tokio::test]
async fn the_first_config_gets_its_reply_and_ends_all_anonymous_access() {
    let node = TestNode::in_maintenance();
    let channel = connect(&node, None).await.unwrap();
    let mut anonymous = MachineServiceClient::new(channel.clone());
    assert_eq!(anonymous.kubeconfig(()).await.unwrap_err().code(), Code::PermissionDenied);
    let watch = StateClient::new(channel).watch(WatchRequest::default()).await.unwrap().into_inner();

    anonymous.apply_configuration(ApplyConfigurationRequest::default()).await.unwrap();
    assert!(anonymous.apply_configuration(ApplyConfigurationRequest::default()).await.is_err());
    assert_eq!(watch.try_collect::<Vec<_>>().await.unwrap_err().code(), Code::Unauthenticated);
    assert!(!is_served(&node, None).await);
    assert!(is_served(&node, Some(&node.client("os:admin"))).await);
    assert!(matches!(&node.mock.record().applied[..], [(caller, _)] if caller.is_anonymous()));
}

#[tokio::test]
async fn a_connection_under_a_dropped_ca_sends_and_gets_nothing_more() {
    let node = TestNode::configured();
    let channel = connect(&node, Some(&node.client("os:admin"))).await.unwrap();
    let mut admin = MachineServiceClient::new(channel.clone());
    let follow = admin.logs(log("etcd", true)).await.unwrap().into_inner();
    let (chunks, requests) = tokio::sync::mpsc::unbounded_channel();
    let requests = tokio_stream::wrappers::UnboundedReceiverStream::new(requests);
    let import = tokio::spawn(async { ImageServiceClient::new(channel).import(requests).await });
    chunks.send(ImportRequest { chunk: b"early".into() }).unwrap();
    while node.mock.record().imported.is_empty() {
        tokio::task::yield_now().await;
    }

    node.trust(&authority(SystemTime::now()));
    chunks.send(ImportRequest { chunk: b"late".into() }).unwrap();
    assert!(admin.version(()).await.is_err());
    assert!(import.await.unwrap().is_err());
    assert_eq!(follow.try_collect::<Vec<_>>().await.unwrap_err().code(), Code::Unauthenticated);
    assert_eq!(node.mock.record().imported, b"early");
}

#[tokio::test]
async fn a_broken_identity_file_changes_nothing() {
    let node = TestNode::configured();
    let mut admin = machine(&node, "os:admin").await;
    std::fs::write(node.path("identity.json"), "{").unwrap();
    admin.version(()).await.unwrap();
    assert!(!is_served(&node, None).await);
}

#[tokio::test]
async fn replies_name_their_node_only_when_nodes_is_given() {
    let node = TestNode::configured();
    let mut admin = machine(&node, "os:admin").await;
    let plain = admin.hostname(with_headers((), &[("node", "node-a")])).await.unwrap().into_inner();
    assert_eq!(plain.messages[0].metadata, None);
    let refusal = admin.hostname(with_headers((), &[("node", "node-b")])).await.unwrap_err();
    assert!(refusal.message().contains("only a control plane forwards calls"));

    let both = [("nodes", "NODE-A"), ("nodes", "node-b")];
    let [here, there] = &admin.hostname(with_headers((), &both)).await.unwrap().into_inner().messages[..] else {
        panic!()
    };
    assert_eq!((here.metadata.clone().unwrap().hostname.as_str(), here.hostname.as_str()), ("NODE-A", "node-a"));
    assert_eq!(there.metadata.clone().unwrap().error, refusal.message());

    for (id, expected) in [
        ("etcd", &[("NODE-A", None), ("NODE-A", None), ("node-b", Some(Code::PermissionDenied))][..]),
        ("none", &[("NODE-A", Some(Code::NotFound)), ("node-b", Some(Code::PermissionDenied))]),
    ] {
        let items = admin.logs(with_headers(log(id, false), &both)).await.unwrap().into_inner();
        let mut labels: Vec<_> = items.map(|item| item.unwrap().metadata.unwrap()).collect().await;
        labels.sort_by_key(|label| label.hostname.clone());
        let labels =
            labels.iter().map(|label| (&*label.hostname, label.status.as_ref().map(|status| status.code.into())));
        assert_eq!(Vec::from_iter(labels), expected);
    }
}

#[tokio::test]
async fn a_connection_outlives_machined() {
    let mut node = TestNode::configured();
    let mut admin = machine(&node, "os:admin").await;
    let follow = admin.logs(log("etcd", true)).await.unwrap().into_inner();
    node.machined = None;
    assert_eq!(follow.try_collect::<Vec<_>>().await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(admin.version(()).await.unwrap_err().code(), Code::Unavailable);
    let (reply, ()) = tokio::join!(admin.version(()), async { node.start_machined() });
    reply.unwrap();
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_back_machined_and_no_other_call() {
    let node = TestNode::configured();
    let mut admin = machine(&node, "os:admin").await;
    let mut flood = admin.logs(log("flood", true)).await.unwrap().into_inner();
    for _ in 0..1000 {
        admin.version(()).await.unwrap();
    }
    // The client's own window is 2 MiB.
    assert!(node.mock.record().flood_chunks * FLOOD_CHUNK_BYTES < 4 << 20);
    for _ in 0..500 {
        assert_eq!(flood.message().await.unwrap().unwrap().bytes.len(), FLOOD_CHUNK_BYTES);
    }
}

#[tokio::test]
async fn silent_strangers_lose_their_seats_and_the_owner_does_not() {
    let node = TestNode::configured();
    let mut admin = machine(&node, "os:admin").await;
    admin.version(()).await.unwrap();
    let mut strangers = Vec::new();
    for _ in 0..200 {
        strangers.push(TcpStream::connect(node.address).await.unwrap());
    }
    assert!(is_served(&node, Some(&node.client("os:admin"))).await);
    admin.version(()).await.unwrap();
    assert_eq!(strangers[0].read(&mut [0]).await.unwrap(), 0);
}

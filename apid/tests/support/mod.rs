//! A node for tests, on loopback: the real apid in front of a mock machined. osctl's tests use it too.

mod client;
pub mod machined;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use corten_node::api_identity::ApiIdentity;
use corten_pki::{CertificateAuthority, Identity, KeyAlgorithm, LeafRequest, San, Usage};
use tokio::sync::oneshot;

pub use client::{connect, connect_to, with_headers};
use machined::Mock;

pub const DAY: Duration = Duration::from_secs(86400);

pub fn authority(now: SystemTime) -> CertificateAuthority {
    CertificateAuthority::generate(Some("talos"), KeyAlgorithm::Ed25519, now).unwrap()
}

pub fn client(authority: &CertificateAuthority, role: &str, usage: Usage, now: SystemTime) -> Identity {
    authority.issue(&LeafRequest::new("tester", usage, DAY).organization(role), now).unwrap()
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A runtime on its own thread. Dropping it ends every task at once, as killing a process would.
pub struct Process(Option<(oneshot::Sender<()>, std::thread::JoinHandle<()>)>);

impl Process {
    fn start(main: impl Future + Send + 'static) -> Process {
        let (kill, killed) = oneshot::channel();
        let thread = std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                tokio::select! {
                    _ = main => {}
                    _ = killed => {}
                }
            });
        });
        Process(Some((kill, thread)))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let (kill, thread) = self.0.take().unwrap();
        drop(kill);
        thread.join().unwrap();
    }
}

pub struct TestNode {
    pub address: SocketAddr,
    pub join_address: SocketAddr,
    /// The CA that the node trusts once it has a config.
    pub authority: CertificateAuthority,
    pub maintenance: Identity,
    pub mock: Mock,
    pub machined: Option<Process>,
    _apid: Process,
    pub folder: tempfile::TempDir,
}

impl TestNode {
    /// Applying any config takes it out of maintenance mode.
    pub fn in_maintenance() -> TestNode {
        TestNode::at(([127, 0, 0, 1], 0).into())
    }

    pub fn at(address: SocketAddr) -> TestNode {
        let folder = tempfile::tempdir().unwrap();
        let (identity_file, authority) = (folder.path().join("identity.json"), authority(SystemTime::now()));
        let maintenance = Identity::self_signed(&loopback()).unwrap();
        write_identity(&identity_file, &maintenance, None);
        let server = apid::Server::new(identity_file.clone(), folder.path().join("machined.sock")).unwrap();
        let (tell_addresses, addresses) = std::sync::mpsc::channel();
        let _apid = Process::start(async move {
            let [listener, joining] = [address, (address.ip(), 0).into()].map(|it| apid::listen(it).unwrap());
            tell_addresses.send([&listener, &joining].map(|it| it.local_addr().unwrap())).unwrap();
            tokio::spawn(server.clone().serve_joining(joining));
            server.serve(listener).await
        });
        let own = authority.clone();
        let mock = Mock::new(Arc::new(move || write_configured(&identity_file, &own, &own)));
        let [address, join_address] = addresses.recv().unwrap();
        let mut node = TestNode { address, join_address, authority, maintenance, mock, machined: None, _apid, folder };
        node.start_machined();
        node
    }

    pub fn configured() -> TestNode {
        let node = TestNode::in_maintenance();
        node.trust(&node.authority);
        node
    }

    /// Accepts the clients of this CA, and no others.
    pub fn trust(&self, clients: &CertificateAuthority) {
        write_configured(&self.path("identity.json"), &self.authority, clients);
    }

    pub fn client(&self, role: &str) -> Identity {
        // osctl warns of one that ends within a month.
        client(&self.authority, role, Usage::Client, SystemTime::now() + 90 * DAY)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn start_machined(&mut self) {
        let socket = self.path("machined.sock");
        let _ = std::fs::remove_file(&socket);
        self.machined = Some(Process::start(self.mock.clone().serve(socket)));
    }
}

fn loopback() -> [San; 1] {
    ["127.0.0.1".parse().unwrap()]
}

fn write_configured(path: &std::path::Path, own: &CertificateAuthority, clients: &CertificateAuthority) {
    let server = own.issue(&LeafRequest::new("node-a", Usage::Server, DAY).sans(loopback()), SystemTime::now());
    write_identity(path, &server.unwrap(), Some(vec![clients.certificate().pem()]));
}

fn write_identity(path: &std::path::Path, server: &Identity, client_cas: Option<Vec<String>>) {
    let (certificate, key) = (server.certificate.pem(), server.key.pem());
    let identity =
        ApiIdentity { certificate, key, client_cas, local_names: vec!["node-a".into()], ..Default::default() };
    corten_node::fs::replace(path, &serde_json::to_vec(&identity).unwrap(), 0o600, None).unwrap();
}

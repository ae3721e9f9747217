//! SeaweedFS as an S3 server with TLS and a key. It runs on the switch of an isolated sandbox cluster, which outlives
//! the nodes and has no route out.

use std::fs;
use std::process::{Child, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use corten_pki::{CertificateAuthority, KeyAlgorithm, LeafRequest, Usage};
use serde_json::{Value, json};

use super::{Cluster, Program};

pub struct S3Server {
    process: Child,
    address: String,
    ca: String,
}

/// The network namespace of the keeper that holds the cluster's bridge.
fn switch_of(cluster: &Cluster) -> Option<String> {
    let folder = cluster.env.state().join(cluster.name);
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let mut keepers = processes.filter(|process| {
        let has = |file, part: &str| fs::read_to_string(process.join(file)).is_ok_and(|text| text.contains(part));
        has("cmdline", &folder.to_string_lossy()) && has("net/dev", " nodes:")
    });
    keepers.next().map(|keeper| format!("--net={}/ns/net", keeper.display()))
}

impl S3Server {
    /// It tries the escaping of all that it passes through.
    pub const SECRET_KEY: &str = "hush+/=%&key";
    const ACCESS_KEY: &str = "hush-id";
    const BUCKET: &str = "backups";

    pub fn start(cluster: &Cluster) -> Result<Self> {
        let (env, now) = (cluster.env, SystemTime::now());
        let address = format!("{}.254", cluster.node().cluster_address.rsplit_once('.').context("no IPv4 address")?.0);
        let ca = CertificateAuthority::generate(Some("s3"), KeyAlgorithm::EcdsaP256, now)?;
        let request = LeafRequest::new("s3", Usage::Server, Duration::from_hours(24));
        let server = ca.issue(&request.sans(address.parse()), now)?;
        env.write("s3.pem", server.certificate.pem() + &server.key.pem())?;
        let credentials = json!([{ "accessKey": Self::ACCESS_KEY, "secretKey": Self::SECRET_KEY }]);
        let identity = json!({ "name": "cluster", "credentials": credentials, "actions": ["Read", "Write", "List"] });
        env.write("s3.json", json!({ "identities": [identity] }).to_string())?;
        fs::create_dir_all(env.home().join("s3"))?;

        let switch = switch_of(cluster).context("the cluster has no switch")?;
        let on_switch = || Program::new("nsenter").at_home(&env.home()).arg(&switch);
        on_switch().words("ip link set lo up").run()?;
        let weed = on_switch().arg(env.tools.join("weed")).words("-logtostderr server -dir=s3 -master.telemetry=false");
        let weed = weed.arg(format!("-ip={address}")).words("-master.volumeSizeLimitMB=1024 -volume.max=20");
        let weed =
            weed.words("-filer -s3 -s3.config=s3.json -s3.cert.file=s3.pem -s3.key.file=s3.pem -s3.port.iceberg=0");
        let weed = weed.words("-s3.localSocket=s3.sock -filer.localSocket=filer.sock");
        let server = Self { process: weed.spawn(Stdio::null())?, address, ca: ca.certificate().pem() };
        cluster.eventually(|| {
            std::net::TcpStream::connect((server.address.as_str(), 8333))?;
            server.put("notes.txt", "makes the bucket")
        })?;
        Ok(server)
    }

    /// `backup.s3` of a policy.
    pub fn settings(&self) -> Value {
        json!({
            "endpoint": format!("https://{}:8333", self.address),
            "bucket": Self::BUCKET,
            "prefix": "clusters/test",
            "ca": self.ca,
            "accessKeyId": Self::ACCESS_KEY,
            "secretAccessKey": Self::SECRET_KEY,
        })
    }

    /// At the server's own file API, which is another way to its objects than the node's.
    fn url(&self, key: &str) -> String {
        let key = key.strip_prefix(&format!("s3://{}/", Self::BUCKET)).unwrap_or(key);
        format!("http://{}:8888/buckets/{}/{key}", self.address, Self::BUCKET)
    }

    fn agent() -> ureq::Agent {
        ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(60))).build().into()
    }

    pub fn put(&self, key: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(Self::agent().put(self.url(key)).send(content.as_ref()).map(drop)?)
    }

    pub fn get(&self, key: &str) -> Result<Vec<u8>> {
        Ok(Self::agent().get(self.url(key)).call()?.into_body().into_with_config().read_to_vec()?)
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

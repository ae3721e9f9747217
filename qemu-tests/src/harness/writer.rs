//! A client that keeps writing ConfigMaps, to show what a fault costs.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;
use ureq::http::header::AUTHORIZATION;
use ureq::http::{HeaderValue, Request};
use ureq::middleware::MiddlewareNext;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};
use ureq::{Agent, SendBody};

use super::Cluster;

const PAUSE: Duration = Duration::from_millis(50);
/// A client that waits on a dead server would measure its own patience.
const CONNECT_WITHIN: Duration = Duration::from_millis(500);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
const CONFIG_MAPS: &str = "api/v1/namespaces/default/configmaps";

pub struct Report {
    pub acknowledged: usize,
    /// Between two acknowledgements.
    pub longest_gap: Duration,
}

struct Shared {
    agent: Mutex<Agent>,
    acknowledged: Mutex<Vec<(String, Instant)>>,
    last_error: Mutex<String>,
    stop: AtomicBool,
}

pub struct Writer<'a> {
    cluster: &'a Cluster<'a>,
    url: String,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// With the cluster's kubeconfig, or with its CA and a service account's token.
fn agent(cluster: &Cluster, token: Option<&str>) -> Result<Agent> {
    let field = |path: &str| {
        let template = format!("{{{{index {path} | base64decode}}}}");
        cluster.kubectl("config view --raw --minify -o go-template --template").arg(template).run()
    };
    let cas = field(r#".clusters 0 "cluster" "certificate-authority-data""#)?;
    let cas = ureq::tls::parse_pem(cas.as_bytes()).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let certificate = Certificate::from_pem(field(r#".users 0 "user" "client-certificate-data""#)?.as_bytes())?;
    let key = PrivateKey::from_pem(field(r#".users 0 "user" "client-key-data""#)?.as_bytes())?;
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&cas.collect::<Vec<_>>()))
        .client_cert(token.is_none().then(|| ClientCert::new_with_certs(&[certificate], key)))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = Agent::config_builder().proxy(None).tls_config(tls.build()).timeout_connect(Some(CONNECT_WITHIN));
    let bearer = token.map(|token| HeaderValue::try_from(format!("Bearer {token}"))).transpose()?;
    let authorize = move |mut request: Request<SendBody>, next: MiddlewareNext| {
        request.headers_mut().extend(bearer.clone().map(|bearer| (AUTHORIZATION, bearer)));
        next.handle(request)
    };
    Ok(config.middleware(authorize).timeout_global(Some(ANSWER_WITHIN)).build().into())
}

fn write_until_stopped(url: &str, shared: &Shared) {
    static WRITES: AtomicUsize = AtomicUsize::new(0);
    while !shared.stop.load(Ordering::Relaxed) {
        let (name, agent) =
            (format!("write-{}", WRITES.fetch_add(1, Ordering::Relaxed)), locked(&shared.agent).clone());
        let body = json!({ "metadata": { "name": name }, "data": { "name": name } }).to_string();
        // Reading the reply to its end keeps the connection.
        match agent.post(url).content_type("application/json").send(body).and_then(|it| it.into_body().read_to_vec()) {
            Ok(_) => locked(&shared.acknowledged).push((name, Instant::now())),
            Err(error) => *locked(&shared.last_error) = error.to_string(),
        }
        std::thread::sleep(PAUSE);
    }
}

impl<'a> Writer<'a> {
    /// Returns after the first acknowledged write to the API server at this address.
    pub fn start(cluster: &'a Cluster<'a>, address: &str) -> Result<Self> {
        Self::with_token(cluster, address, None)
    }

    /// Like a pod, which never reads its CA again.
    pub fn with_token(cluster: &'a Cluster<'a>, address: &str, token: Option<&str>) -> Result<Self> {
        let (acknowledged, last_error, stop) = Default::default();
        let shared = Arc::new(Shared { agent: Mutex::new(agent(cluster, token)?), acknowledged, last_error, stop });
        let url = format!("https://{address}:6443/{CONFIG_MAPS}");
        let (its_url, its_shared) = (url.clone(), shared.clone());
        let thread = Some(std::thread::spawn(move || write_until_stopped(&its_url, &its_shared)));
        let writer = Self { cluster, url, shared, thread };
        writer.wait_for_more().map(|()| writer)
    }

    /// Waits until a write that began after this call is acknowledged.
    pub fn wait_for_more(&self) -> Result<()> {
        let count = || locked(&self.shared.acknowledged).len();
        let wanted = count() + 2;
        self.cluster.eventually(|| {
            ensure!(count() >= wanted, "no write is acknowledged: {}", locked(&self.shared.last_error));
            Ok(())
        })
    }

    /// Fails unless writes go through, and every acknowledged one is there.
    pub fn finish(mut self) -> Result<Report> {
        self.wait_for_more()?;
        self.shared.stop.store(true, Ordering::Relaxed);
        self.thread.take().context("it has ended already")?.join().map_err(|_| anyhow!("the writer panicked"))?;
        let (agent, acknowledged) = (locked(&self.shared.agent).clone(), locked(&self.shared.acknowledged).clone());
        let list: serde_json::Value = self.cluster.eventually(|| {
            let reply = agent.get(&self.url).config().timeout_global(Some(Duration::from_secs(60))).build().call()?;
            Ok(serde_json::from_reader(std::io::BufReader::new(reply.into_body().into_reader()))?)
        })?;
        let items = list["items"].as_array().context("the list has no items")?;
        let present: BTreeSet<_> = items.iter().filter_map(|item| item["data"]["name"].as_str()).collect();
        let lost: Vec<_> =
            acknowledged.iter().map(|(name, _)| name).filter(|it| !present.contains(it.as_str())).collect();
        ensure!(lost.is_empty(), "{} acknowledged writes are lost: {lost:?}", lost.len());
        let longest_gap = acknowledged.windows(2).map(|pair| pair[1].1 - pair[0].1).max().unwrap_or_default();
        Ok(Report { acknowledged: acknowledged.len(), longest_gap })
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
    }
}

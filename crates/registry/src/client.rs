//! Requests to one repository at one endpoint.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use corten_config::{ImageRef, Registries, RegistryAuth, RegistryEndpoint, RegistryTls};
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderName, HeaderValue, Method, Response, StatusCode};
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, AsSendBody, Body, Proxy, ResponseExt};
use url::Url;

use crate::auth;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a registry may be silent, or take nothing.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// For manifests, tokens and errors.
const MAX_DOCUMENT_BYTES: u64 = 1 << 20;

pub struct Client {
    agent: Agent,
    /// Ends with the repository's name and a slash.
    repository: Url,
    /// For a mirror, the registry that it stands in for.
    mirrored: Option<String>,
    credentials: Option<RegistryAuth>,
    scope: String,
    authorization: Option<HeaderValue>,
}

impl Client {
    /// `actions` is what to ask a token service for, such as `pull`.
    pub fn new(registries: &Registries, endpoint: &RegistryEndpoint, image: &ImageRef, actions: &str) -> Result<Self> {
        let config = settings(registries, &endpoint.api, endpoint.tls.unwrap_or(&RegistryTls::default()))?;
        Ok(Self {
            agent: config.build().into(),
            repository: format!("{}{}/", endpoint.api, image.path()).parse()?,
            mirrored: endpoint.is_mirror.then(|| image.registry().to_owned()),
            credentials: endpoint.auth.cloned(),
            scope: format!("repository:{}:{actions}", image.path()),
            authorization: None,
        })
    }

    /// `path` is relative to the repository, or is a location that the registry gave.
    pub fn url(&self, path: &str) -> Result<Url> {
        let mut url = self.repository.join(path)?;
        if let Some(registry) = &self.mirrored {
            url.query_pairs_mut().append_pair("ns", registry);
        }
        Ok(url)
    }

    /// Gives any reply but a challenge, which it answers once. `body` is called for each try.
    pub fn send<B: AsSendBody>(
        &mut self,
        method: &Method,
        url: &Url,
        headers: &[(HeaderName, &str)],
        body: impl Fn() -> std::io::Result<B>,
    ) -> Result<Response<Body>> {
        // Credentials go to the endpoint alone, and ureq drops them when it follows a redirect.
        let is_own = |url: &Url| url.origin() == self.repository.origin();
        let attempt = |authorization: &Option<HeaderValue>| {
            let mut request = http::Request::builder().method(method).uri(url.as_str());
            request = headers.iter().fold(request, |request, (name, value)| request.header(name, *value));
            if let (Some(value), true) = (authorization, is_own(url)) {
                request = request.header(AUTHORIZATION, value);
            }
            anyhow::Ok(self.agent.run(request.body(body()?)?)?)
        };
        let reply = attempt(&self.authorization)?;
        if reply.status() != StatusCode::UNAUTHORIZED || !is_own(&reply.get_uri().to_string().parse()?) {
            return Ok(reply);
        }
        let challenge = reply.headers().get(WWW_AUTHENTICATE).context("the registry refuses, and names no way in")?;
        let login = auth::Login { credentials: self.credentials.as_ref(), scope: &self.scope, registry: url };
        self.authorization = Some(login.answer(&self.agent, challenge.to_str()?)?);
        attempt(&self.authorization)
    }
}

/// For calls to the host of `url`.
pub fn settings(registries: &Registries, url: &Url, own: &RegistryTls) -> Result<ConfigBuilder<AgentScope>> {
    let config = Agent::config_builder()
        .tls_config(tls(registries, own)?)
        .http_status_as_error(false)
        .user_agent("corten")
        .timeout_resolve(Some(CONNECT_TIMEOUT))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(Some(STALL_TIMEOUT))
        .timeout_per_write(Some(STALL_TIMEOUT));
    Ok(match registries.proxies.for_url(url) {
        Some(proxy) => config.proxy(Some(Proxy::new(proxy.expose()).context("reading the proxy in machine.env")?)),
        None => config,
    })
}

fn tls(registries: &Registries, own: &RegistryTls) -> Result<TlsConfig> {
    let system = rustls_native_certs::load_native_certs().certs;
    let added = registries.trusted_roots.iter().chain(&own.cas).map(|certificate| certificate.der());
    let roots = system.iter().map(AsRef::as_ref).chain(added).map(|der| Certificate::from_der(der).to_owned());
    let identity = own.client_identity.as_ref().map(|identity| {
        let chain = [Certificate::from_der(identity.certificate.der()).to_owned()];
        PrivateKey::from_pem(identity.key.pem().as_bytes()).map(|key| ClientCert::new_with_certs(&chain, key))
    });
    let config = TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
        .client_cert(identity.transpose()?)
        .disable_verification(own.insecure_skip_verify)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    Ok(config.build())
}

/// Turns a refusal into an error, with the registry's own words if it gave any.
pub fn success(reply: Response<Body>) -> Result<Response<Body>> {
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        bail!("{status}: check the credentials for this registry, and the repository's name");
    }
    let json: serde_json::Value = serde_json::from_slice(&read_document(reply).unwrap_or_default()).unwrap_or_default();
    match json["errors"][0]["message"].as_str() {
        Some(message) => bail!("{status}: {:.200}", message.escape_debug().to_string()),
        None => bail!("{status}"),
    }
}

pub fn read_document(reply: Response<Body>) -> Result<Vec<u8>> {
    Ok(reply.into_body().into_with_config().limit(MAX_DOCUMENT_BYTES).read_to_vec()?)
}

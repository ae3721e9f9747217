//! HTTP to the services of this node and of its cluster.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use corten_pki::{Certificate, Identity};
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{self, Channel};

use crate::services::read_identity;
use crate::task::OwnedTask;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Endpoint {
    pub port: u16,
    pub tls: Option<ClientFiles>,
}

/// Paths, which are read for each connection, so that a renewed certificate is used at once.
#[derive(Clone, Debug, PartialEq, Serialize, serde::Deserialize)]
pub struct ClientFiles {
    pub trusted: String,
    pub identity: String,
}

impl ClientFiles {
    /// `protocol` is what ALPN names.
    pub async fn connect(&self, address: SocketAddr, protocol: &[u8]) -> anyhow::Result<TlsStream<TcpStream>> {
        self.secure(dial(address).await?, &address.ip().to_string(), protocol).await
    }

    /// Expects `name` in the server's certificate.
    pub async fn secure(&self, stream: TcpStream, name: &str, protocol: &[u8]) -> anyhow::Result<TlsStream<TcpStream>> {
        let trusted = Certificate::all_from_pem(std::fs::read(&self.trusted)?)?;
        start_tls(stream, name.to_owned().try_into()?, protocol, &trusted, &read_identity(&self.identity)?).await
    }

    /// HTTP/1.1 to a name or an address.
    pub async fn connect_to_host(&self, host: &str, port: u16) -> anyhow::Result<Connection> {
        self.connect_expecting(host, port, host).await
    }

    /// The server's certificate must hold `name`.
    pub async fn connect_expecting(&self, host: &str, port: u16, name: &str) -> anyhow::Result<Connection> {
        Connection::over(self.secure(dial((host, port)).await?, name, b"http/1.1").await?).await
    }
}

pub async fn connect_tls(
    address: SocketAddr,
    protocol: &[u8],
    trusted: &[Certificate],
    identity: &Identity,
) -> anyhow::Result<TlsStream<TcpStream>> {
    start_tls(dial(address).await?, address.ip().into(), protocol, trusted, identity).await
}

pub async fn start_tls(
    stream: TcpStream,
    server: rustls::pki_types::ServerName<'static>,
    protocol: &[u8],
    trusted: &[Certificate],
    identity: &Identity,
) -> anyhow::Result<TlsStream<TcpStream>> {
    let mut roots = rustls::RootCertStore::empty();
    for certificate in trusted {
        roots.add(certificate.to_rustls())?;
    }
    let mut config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![identity.certificate.to_rustls()], identity.key.to_rustls())?;
    config.alpn_protocols = vec![protocol.to_vec()];
    Ok(TlsConnector::from(Arc::new(config)).connect(server, stream).await?)
}

/// For gRPC calls over this one connection.
pub async fn channel(endpoint: transport::Endpoint, stream: TlsStream<TcpStream>) -> anyhow::Result<Channel> {
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the connection ended")));
    Ok(endpoint.connect_with_connector(connector).await?)
}

pub async fn dial(address: impl tokio::net::ToSocketAddrs) -> anyhow::Result<TcpStream> {
    let stream = TcpStream::connect(address).await.context("connecting")?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

impl Endpoint {
    pub async fn connect(&self) -> anyhow::Result<Connection> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, self.port));
        match &self.tls {
            Some(files) => Connection::over(files.connect(address, b"http/1.1").await?).await,
            None => Connection::over(dial(address).await?).await,
        }
    }
}

pub struct Request {
    pub method: Method,
    pub path: String,
    /// With its media type.
    pub body: Option<(&'static str, Vec<u8>)>,
}

impl Request {
    pub fn get(path: impl Into<String>) -> Self {
        Self { method: Method::GET, path: path.into(), body: None }
    }
}

/// A reply that is not a success.
#[derive(Debug, thiserror::Error)]
#[error("{status}: {detail}")]
pub struct Refusal {
    pub status: StatusCode,
    detail: String,
}

impl Refusal {
    pub fn is(error: &anyhow::Error, status: StatusCode) -> bool {
        error.downcast_ref::<Self>().is_some_and(|refusal| refusal.status == status)
    }

    fn new(status: StatusCode, body: &[u8]) -> Self {
        let text = String::from_utf8_lossy(body);
        // Kubernetes lists every health check, and marks those that fail.
        let failing: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
        let json = serde_json::from_str::<serde_json::Value>(&text).unwrap_or_default();
        // A refused eviction names its budget only among the causes.
        let cause =
            json["details"]["causes"][0]["message"].as_str().filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
        let message = cause.or(json["message"].as_str()).map(str::to_owned);
        let detail =
            message.unwrap_or_else(|| if failing.is_empty() { text.trim().to_owned() } else { failing.join(", ") });
        Self { status, detail: detail.chars().take(300).collect() }
    }
}

pub struct Connection {
    sender: SendRequest<Full<Bytes>>,
    _driver: OwnedTask,
}

impl Connection {
    async fn over(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> anyhow::Result<Self> {
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        // Its errors reach the caller through the request in flight.
        Ok(Self { sender, _driver: OwnedTask::spawn(async move { drop(connection.await) }) })
    }

    /// The body of a successful reply, as it arrives.
    pub async fn stream(&mut self, request: Request) -> anyhow::Result<Incoming> {
        let mut builder = http::Request::builder().method(request.method).uri(request.path);
        builder = builder.header(header::HOST, "localhost").header(header::USER_AGENT, "corten");
        let mut content = Vec::new();
        if let Some((media_type, body)) = request.body {
            (builder, content) = (builder.header(header::CONTENT_TYPE, media_type), body);
        }
        self.sender.ready().await?;
        let (head, body) = self.sender.send_request(builder.body(content.into())?).await?.into_parts();
        if !head.status.is_success() {
            return Err(Refusal::new(head.status, &body.collect().await?.to_bytes()).into());
        }
        Ok(body)
    }

    pub async fn fetch(&mut self, request: Request) -> anyhow::Result<Bytes> {
        Ok(self.stream(request).await?.collect().await?.to_bytes())
    }
}

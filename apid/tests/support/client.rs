//! A gRPC client for a [`TestNode`].

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use corten_pki::Identity;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tonic::Request;
use tonic::transport::{Channel, Endpoint};

use super::TestNode;

pub async fn connect(node: &TestNode, identity: Option<&Identity>) -> io::Result<Channel> {
    connect_to(node.address, node, identity).await
}

/// One connection, never dialled again. It believes the certificates of `node`.
pub async fn connect_to(address: SocketAddr, node: &TestNode, identity: Option<&Identity>) -> io::Result<Channel> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates([
        node.authority.certificate().to_rustls(),
        node.maintenance.certificate.to_rustls(),
    ]);
    let builder = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = match identity {
        Some(id) => builder.with_client_auth_cert(vec![id.certificate.to_rustls()], id.key.to_rustls()).unwrap(),
        None => builder.with_no_client_auth(),
    };
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let handshake = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(address.ip().into(), socket);
    let mut stream = Some(TokioIo::new(handshake.await?));
    let connector = tower::service_fn(move |_| std::future::ready(stream.take().ok_or(io::Error::other("closed"))));
    Endpoint::from_static("http://node").connect_with_connector(connector).await.map_err(io::Error::other)
}

pub fn with_headers<T>(message: T, headers: &[(&'static str, &str)]) -> Request<T> {
    let mut map = tonic::codegen::http::HeaderMap::new();
    for (name, value) in headers {
        map.append(*name, value.parse().unwrap());
    }
    Request::from_parts(tonic::metadata::MetadataMap::from_headers(map), Default::default(), message)
}

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use apid::Server;
use corten_node::paths;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let journal = tracing_journald::layer().context("connecting to the journal")?;
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(LevelFilter::INFO).with(journal))?;

    let server = Server::new(paths::API_IDENTITY.into(), paths::MACHINED_SOCKET.into())?;
    let ipv4 = apid::listen((Ipv4Addr::UNSPECIFIED, corten_api::PORT).into()).context("listening on IPv4")?;
    // None of these may cost a node its only way in. The kernel argument ipv6.disable takes away two.
    let others = [
        SocketAddr::from((Ipv6Addr::UNSPECIFIED, corten_api::PORT)),
        (Ipv4Addr::UNSPECIFIED, corten_api::JOIN_PORT).into(),
        (Ipv6Addr::UNSPECIFIED, corten_api::JOIN_PORT).into(),
    ];
    for address in others {
        match apid::listen(address) {
            Ok(listener) if address.port() == corten_api::PORT => drop(tokio::spawn(server.clone().serve(listener))),
            Ok(listener) => drop(tokio::spawn(server.clone().serve_joining(listener))),
            Err(error) => tracing::warn!("not listening on {address}: {error}"),
        }
    }
    tracing::info!("listening on port {}", corten_api::PORT);
    match server.serve(ipv4).await {}
}

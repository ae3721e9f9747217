use std::net::{Ipv4Addr, Ipv6Addr};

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
    // The kernel argument ipv6.disable must not cost a node its only way in.
    match apid::listen((Ipv6Addr::UNSPECIFIED, corten_api::PORT).into()) {
        Ok(ipv6) => drop(tokio::spawn(server.clone().serve(ipv6))),
        Err(error) => tracing::warn!("not listening on IPv6: {error}"),
    }
    tracing::info!("listening on port {}", corten_api::PORT);
    match server.serve(ipv4).await {}
}

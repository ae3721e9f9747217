//! `osctl bootstrap`

use anyhow::Result;
use corten_api::machine::BootstrapRequest;

use crate::connection::{Connection, Options, on_each};
use crate::progress::Progress;

pub async fn run(options: &Options) -> Result<()> {
    // Two bootstrapped nodes would be two clusters.
    let nodes = [options.one_node("bootstrap")?];
    let outcome = on_each(&nodes, async |node| {
        let connection = node.connect().await?;
        let progress = Progress::new(&node.name);
        progress.waiting("starting a new etcd cluster");
        bootstrap(&connection).await?;
        progress.note("bootstrapped; `osctl health` waits until the cluster is ready");
        Ok(())
    });
    outcome.await.1
}

pub async fn bootstrap(connection: &Connection) -> Result<()> {
    connection.machine().bootstrap(BootstrapRequest::default()).await?;
    Ok(())
}

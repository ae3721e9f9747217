//! `osctl cluster show`

use anyhow::Result;
use corten_provision::{Cluster, Node};
use serde_json::{Value, json};

use crate::output::{self, Format, Listing, Table};

const COLUMNS: [(&str, &str); 5] = [
    ("NAME", "name"),
    ("ROLE", "role"),
    ("STATE", "state"),
    ("ADDRESS", "address"),
    ("CLUSTER ADDRESS", "clusterAddress"),
];

pub fn run(cluster: &Cluster, format: Format) -> Result<()> {
    let record = &cluster.record;
    let nodes: Vec<_> = record.nodes.iter().map(|node| describe(cluster, node)).collect();
    if format == Format::Table {
        let mut table = Table::new(COLUMNS.map(|(heading, _)| heading));
        for node in &nodes {
            table.push(COLUMNS.map(|(_, field)| node[field].as_str().unwrap_or_default()));
        }
        return output::print(&table.take());
    }
    let document = json!({
        "name": record.name,
        "id": record.tag(),
        "provisioner": record.provisioner,
        "isolated": record.isolated,
        "folder": cluster.folder.to_string_lossy(),
        "nodes": nodes,
    });
    let mut listing = Listing::new(format, [""; 0]);
    listing.push([""; 0], &document)?;
    listing.print()
}

fn describe(cluster: &Cluster, node: &Node) -> Value {
    let pid = cluster.pid(node);
    let state = match pid {
        None => "stopped",
        Some(_) if cluster.is_cut_off(node) => "isolated",
        Some(_) => "running",
    };
    json!({
        "name": node.name,
        "role": node.role,
        "address": node.address,
        "clusterAddress": node.cluster_address,
        "state": state,
        "pid": pid,
        "console": cluster.console(node).to_string_lossy(),
        "disks": cluster.disks(node).iter().map(|disk| disk.to_string_lossy()).collect::<Vec<_>>(),
    })
}

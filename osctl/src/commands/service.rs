//! `osctl service`

use anyhow::{Result, ensure};
use corten_api::machine::{ServiceInfo, ServiceRestartRequest, ServiceStartRequest, ServiceStopRequest};
use serde_json::{Value, json};

use crate::connection::{Node, Options, on_each, only};
use crate::output::{self, Format, FormatOption, Listing, Table};
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct Args {
    /// The service. Without one, all are listed
    id: Option<String>,
    #[arg(value_enum, default_value_t)]
    action: Action,
    #[command(flatten)]
    format: FormatOption,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Action {
    #[default]
    Status,
    Start,
    Stop,
    Restart,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = options.nodes()?;
    let Some(id) = &args.id else { return show(&nodes, None, args.format.output).await };
    if let Action::Status = args.action {
        return show(&nodes, Some(id), args.format.output).await;
    }
    let outcome = on_each(&nodes, async |node| {
        let mut machine = node.connect().await?.machine();
        let progress = Progress::new(&node.name);
        progress.waiting(&format!("waiting for {id}"));
        let id = id.clone();
        let reply = match args.action {
            Action::Start => only(machine.service_start(ServiceStartRequest { id }).await?.into_inner().messages)?.resp,
            Action::Stop => only(machine.service_stop(ServiceStopRequest { id }).await?.into_inner().messages)?.resp,
            _ => only(machine.service_restart(ServiceRestartRequest { id }).await?.into_inner().messages)?.resp,
        };
        progress.note(&reply);
        Ok(())
    });
    outcome.await.1
}

async fn show(nodes: &[Node], id: Option<&str>, format: Format) -> Result<()> {
    let (lists, outcome) = on_each(nodes, async |node| {
        let mut services =
            only(node.connect().await?.machine().service_list(()).await?.into_inner().messages)?.services;
        if let Some(id) = id {
            let known: Vec<_> = services.iter().map(|service| service.id.clone()).collect();
            services.retain(|service| service.id == id);
            ensure!(!services.is_empty(), "there is no service {id:?}; the node has {}", known.join(", "));
        }
        Ok(services.into_iter().map(|service| (&node.name, service)))
    })
    .await;
    let services = lists.into_iter().flatten();
    if id.is_some() && format == Format::Table {
        output::print(&services.map(|(node, service)| details(node, &service)).collect::<Vec<_>>().join("\n"))?;
        return outcome;
    }
    let mut listing = Listing::new(format, ["NODE", "SERVICE", "STATE", "HEALTH", "LAST CHANGE", "LAST EVENT"]);
    for (node, service) in services {
        let last = service.events.as_ref().and_then(|events| events.events.last()).cloned().unwrap_or_default();
        let cells = [node, &service.id, &service.state, health(&service), &output::age(last.ts), &last.msg];
        listing.push(cells, &document(node, &service))?;
    }
    listing.finish(outcome)
}

fn healthy(service: &ServiceInfo) -> Option<bool> {
    service.health.as_ref().filter(|health| !health.unknown).map(|health| health.healthy)
}

fn health(service: &ServiceInfo) -> &'static str {
    healthy(service).map_or("?", |healthy| if healthy { "OK" } else { "Fail" })
}

fn health_message(service: &ServiceInfo) -> &str {
    service.health.as_ref().map_or("", |health| &health.last_message)
}

fn details(node: &str, service: &ServiceInfo) -> String {
    let mut table = Table::new(["NODE", node]);
    table.push(["ID", &service.id]);
    table.push(["STATE", &service.state]);
    table.push(["HEALTH", &format!("{} {}", health(service), health_message(service))]);
    for (index, event) in service.events.iter().flat_map(|events| events.events.iter().rev()).enumerate() {
        let text = format!("[{}]: {} ({})", event.state, event.msg, output::age(event.ts));
        table.push([if index == 0 { "EVENTS" } else { "" }, &text]);
    }
    table.take()
}

fn document(node: &str, service: &ServiceInfo) -> Value {
    let events = service.events.iter().flat_map(|events| &events.events);
    let events =
        events.map(|event| json!({ "time": output::time(event.ts), "state": event.state, "message": event.msg }));
    json!({
        "node": node,
        "id": service.id,
        "state": service.state,
        "healthy": healthy(service),
        "healthMessage": health_message(service),
        "events": events.collect::<Vec<_>>(),
    })
}

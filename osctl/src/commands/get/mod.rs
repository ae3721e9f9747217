//! `osctl get`. The node describes its own types, so osctl knows none of them.

mod json_path;

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use corten_api::cosi::state_client::StateClient;
use corten_api::cosi::{
    EventType, GetRequest, ListRequest, Resource, ResourceDefinitionSpec as Definition, WatchOptions, WatchRequest,
};
use corten_api::{MAX_MESSAGE_BYTES, RESOURCE_DEFINITIONS};
use futures_util::TryStreamExt;
use prost::Message;
use serde_json::{Value, json};

use crate::connection::{InsecureOptions, Node, Options, Transport, on_each};
use crate::output::{self, FormatOption, Listing};
use crate::{error, progress};

#[derive(clap::Args)]
pub struct Args {
    /// The type's name or an alias
    #[arg(value_name = "TYPE")]
    kind: String,
    /// Show only this resource
    id: Option<String>,
    /// Keep printing changes
    #[arg(short, long)]
    watch: bool,
    /// Look here, not in the type's usual namespace
    #[arg(long)]
    namespace: Option<String>,
    #[command(flatten)]
    insecure: InsecureOptions,
    #[command(flatten)]
    format: FormatOption,
}

pub async fn run(options: &Options, args: Args) -> Result<()> {
    let nodes = options.nodes_or_insecure(&args.insecure)?;
    let printer = RefCell::new(Printer { args: &args, listing: None });
    let (lists, outcome) = on_each(&nodes, async |node| {
        let outcome = fetch(node, &args, &printer).await;
        // The other nodes may go on for ever, so the summary at the end is not enough.
        if let (Err(failure), true) = (&outcome, args.watch && nodes.len() > 1) {
            progress::note(&format!("{}: {}", node.name, error::describe(failure)));
        }
        Ok(outcome?.into_iter().map(move |resource| (node, resource)))
    })
    .await;
    let mut printer = printer.into_inner();
    for (node, resource) in lists.into_iter().flatten() {
        printer.push(node, None, resource)?;
    }
    match printer.listing {
        Some((listing, _)) => listing.finish(outcome),
        None => outcome,
    }
}

/// A watch prints as it goes, and returns only to fail.
async fn fetch(node: &Node, args: &Args, printer: &RefCell<Printer<'_>>) -> Result<Vec<Resource>> {
    let mut state = StateClient::new(node.connect().await?.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let definition = resolve(&mut state, &args.kind).await?;
    let namespace = args.namespace.as_ref().unwrap_or(&definition.default_namespace).clone();
    let r#type = definition.resource_type.clone();
    printer.borrow_mut().start(definition);
    if !args.watch {
        return match args.id.clone() {
            Some(id) => {
                Ok(Vec::from_iter(state.get(GetRequest { namespace, r#type, id }).await?.into_inner().resource))
            }
            None => list(&mut state, ListRequest { namespace, r#type }).await,
        };
    }
    // The first contents of a whole type print together, so that their columns line up.
    let mut holding = args.id.is_none();
    let options = Some(WatchOptions { bootstrap_contents: holding });
    let request = WatchRequest { namespace, r#type, id: args.id.clone(), options, api_version: 1 };
    let mut responses = state.watch(request).await?.into_inner();
    while let Some(response) = responses.message().await? {
        let mut printer = printer.borrow_mut();
        for event in response.event {
            match event.event_type() {
                EventType::Errored => bail!("{}", event.error()),
                EventType::Noop => continue,
                EventType::Bootstrapped => holding = false,
                change => printer.push(node, Some(change), event.resource.unwrap_or_default())?,
            }
            if let (Some((listing, _)), false) = (&mut printer.listing, holding) {
                listing.print()?;
            }
        }
    }
    bail!("the node ended the watch")
}

pub async fn list(state: &mut StateClient<Transport>, request: ListRequest) -> Result<Vec<Resource>> {
    let responses = state.list(request).await?.into_inner();
    Ok(responses.map_ok(|response| response.resource.unwrap_or_default()).try_collect().await?)
}

async fn resolve(state: &mut StateClient<Transport>, name: &str) -> Result<Definition> {
    let request = ListRequest { namespace: RESOURCE_DEFINITIONS.0.into(), r#type: RESOURCE_DEFINITIONS.1.into() };
    let decode = |resource: Resource| Definition::decode(&resource.spec.unwrap_or_default().proto_spec[..]);
    let definitions = list(state, request).await?.into_iter().map(decode).collect::<Result<Vec<_>, _>>();
    let definitions = definitions.context("reading the node's resource definitions")?;
    let is_named = |definition: &&Definition| {
        definition.all_aliases.iter().chain([&definition.resource_type]).any(|alias| alias.eq_ignore_ascii_case(name))
    };
    let matches: Vec<_> = definitions.iter().filter(is_named).collect();
    match matches.as_slice() {
        [definition] => Ok((*definition).clone()),
        [] => {
            let plurals = definitions.iter().filter_map(|definition| definition.resource_type.split('.').next());
            bail!(
                "there is no resource type {name:?}; the node has {}",
                Vec::from_iter(plurals).join(", ").to_lowercase()
            )
        }
        several => {
            let types: Vec<_> = several.iter().map(|definition| definition.resource_type.as_str()).collect();
            bail!("{name:?} could mean {}: give the full name", types.join(" or "))
        }
    }
}

struct Printer<'a> {
    args: &'a Args,
    /// The first node to answer decides the columns.
    listing: Option<(Listing, Definition)>,
}

impl Printer<'_> {
    fn start(&mut self, definition: Definition) {
        let fixed = ["NODE"].into_iter().chain(self.args.watch.then_some("EVENT")).chain(["ID", "VERSION"]);
        let columns = definition.print_columns.iter().map(|column| column.name.as_str());
        let listing = Listing::new(self.args.format.output, fixed.chain(columns).map(str::to_uppercase));
        self.listing.get_or_insert((listing, definition));
    }

    fn push(&mut self, node: &Node, change: Option<EventType>, resource: Resource) -> Result<()> {
        let Some((listing, definition)) = &mut self.listing else { return Ok(()) };
        let metadata = resource.metadata.unwrap_or_default();
        let spec = parse_spec(resource.spec.unwrap_or_default().yaml_spec);
        let change = change.map(|change| change.as_str_name().to_lowercase());

        let mut cells = vec![node.name.clone()];
        cells.extend(change.iter().chain([&metadata.id, &metadata.version]).cloned());
        cells.extend(definition.print_columns.iter().map(|column| json_path::cell(&spec, &column.json_path)));

        let mut item = json!({
            "node": node.name,
            "metadata": {
                "namespace": metadata.namespace,
                "type": metadata.r#type,
                "id": metadata.id,
                "version": metadata.version.parse::<u64>().ok(),
                "owner": metadata.owner,
                "phase": metadata.phase,
                "created": output::time(metadata.created),
                "updated": output::time(metadata.updated),
            },
            "spec": spec,
        });
        for (key, map) in [("labels", metadata.labels), ("annotations", metadata.annotations)] {
            if !map.is_empty() {
                item["metadata"][key] = json!(BTreeMap::from_iter(map));
            }
        }
        if let Some(change) = change {
            item["event"] = change.into();
        }
        listing.push(cells, &item)
    }
}

/// A spec of several documents, as a machine config can be, stays text.
fn parse_spec(yaml: String) -> Value {
    let options = serde_saphyr::options! { strict_booleans: true };
    serde_saphyr::from_str_with_options(&yaml, options).unwrap_or(Value::String(yaml))
}

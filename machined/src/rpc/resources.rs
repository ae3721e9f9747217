//! The one path by which every resource type is read and watched.

use corten_api::cosi::resource_definition_spec::{PrintColumn, Sensitivity};
use corten_api::cosi::state_server::State;
use corten_api::cosi::{self, EventType};
use corten_api::{Caller, RESOURCE_DEFINITIONS};
use futures_util::stream::{self, StreamExt};
use prost::Message;
use serde::Serialize;
use tonic::{Request, Response, Status};

use super::{Node, Replies, Reply, failed, timestamp};
use crate::machine_config::MachineConfig;
use crate::runtime::{Change, Definition, Entry, Resource, Store};

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct ResourceDefinition {
    r#type: &'static str,
    display_type: &'static str,
    default_namespace: &'static str,
    aliases: Vec<String>,
    all_aliases: Vec<String>,
    #[serde(skip)]
    definition: Definition,
}

impl Resource for ResourceDefinition {
    const DEFINITION: Definition =
        Definition::new(RESOURCE_DEFINITIONS.0, RESOURCE_DEFINITIONS.1, "ResourceDefinition")
            .aliases(&["rd", "rds"])
            .columns(&[("Aliases", "{.aliases[*]}")]);
}

impl ResourceDefinition {
    /// Clients resolve names themselves, so each spelling has to be listed.
    fn new(definition: Definition) -> Self {
        let short = definition.aliases.iter().map(ToString::to_string);
        let aliases: Vec<_> = [definition.singular.to_lowercase()].into_iter().chain(short).collect();
        let name = definition.type_name.to_lowercase();
        let plurals = name.match_indices('.').map(|(dot, _)| name[..dot].to_owned());
        Self {
            r#type: definition.type_name,
            display_type: definition.singular,
            default_namespace: definition.namespace,
            all_aliases: aliases.iter().cloned().chain(plurals).collect(),
            aliases,
            definition,
        }
    }

    fn to_wire(&self) -> cosi::ResourceDefinitionSpec {
        let column = |(name, path): &(&str, &str)| PrintColumn { name: name.to_string(), json_path: path.to_string() };
        let sensitivity = if self.definition.sensitive { Sensitivity::Sensitive } else { Sensitivity::NonSensitive };
        cosi::ResourceDefinitionSpec {
            resource_type: self.r#type.to_owned(),
            display_type: self.display_type.to_owned(),
            default_namespace: self.default_namespace.to_owned(),
            aliases: self.aliases.clone(),
            all_aliases: self.all_aliases.clone(),
            print_columns: self.definition.columns.iter().map(column).collect(),
            sensitivity: sensitivity.into(),
        }
    }
}

pub fn publish_definitions(store: &Store) {
    store.register::<ResourceDefinition>();
    for definition in store.definitions() {
        store.put(&definition.type_name.to_lowercase(), ResourceDefinition::new(definition));
    }
}

/// A resource without content, as for one that does not exist.
fn tombstone(definition: Definition, id: &str) -> cosi::Resource {
    let metadata = cosi::Metadata {
        namespace: definition.namespace.to_owned(),
        r#type: definition.type_name.to_owned(),
        id: id.to_owned(),
        version: "undefined".to_owned(),
        phase: "running".to_owned(),
        ..Default::default()
    };
    cosi::Resource { metadata: Some(metadata), spec: Some(cosi::Spec::default()) }
}

fn to_wire(definition: Definition, entry: &Entry) -> Result<cosi::Resource, Status> {
    let metadata = tombstone(definition, &entry.id).metadata.map(|metadata| cosi::Metadata {
        version: entry.version.to_string(),
        created: timestamp(entry.created),
        updated: timestamp(entry.updated),
        ..metadata
    });
    let spec = match entry.spec::<MachineConfig>() {
        // Clients take its text as it is, comments and further documents included.
        Some(config) => {
            let yaml_spec = config.documents.talos.clone();
            let proto_spec =
                cosi::MachineConfigSpec { yaml_marshalled: yaml_spec.clone().into_bytes() }.encode_to_vec();
            cosi::Spec { proto_spec, yaml_spec }
        }
        None => cosi::Spec {
            proto_spec: entry
                .spec::<ResourceDefinition>()
                .map(|it| it.to_wire().encode_to_vec())
                .or_else(|| entry.spec().map(|it| super::join::member_spec(&it).encode_to_vec()))
                .unwrap_or_default(),
            yaml_spec: crate::yaml::to_string(&entry.to_json().map_err(failed)?).map_err(failed)?,
        },
    };
    Ok(cosi::Resource { metadata, spec: Some(spec) })
}

fn event(kind: EventType, resource: cosi::Resource) -> cosi::WatchResponse {
    cosi::WatchResponse {
        event: vec![cosi::Event { resource: Some(resource), event_type: kind.into(), old: None, error: None }],
    }
}

impl Node {
    /// Talos clients put up with `PermissionDenied` for a type that a node lacks, and with nothing else.
    fn readable<T>(&self, request: &Request<T>, namespace: &str, type_name: &str) -> Result<Definition, Status> {
        super::kubernetes::deny_static_pod_types(type_name)?;
        let mut definitions = self.store.definitions().into_iter();
        let definition = definitions.find(|it| it.type_name == type_name && it.namespace == namespace);
        let definition = definition.ok_or_else(|| {
            Status::permission_denied(format!(
                "there are no {type_name:?} in the namespace {namespace:?}; see `osctl get rd`"
            ))
        })?;
        if definition.sensitive && !Caller::from_metadata(request.metadata())?.is_admin() {
            return Err(Status::permission_denied(format!(
                "{type_name} hold secrets; reading them takes the role os:admin"
            )));
        }
        Ok(definition)
    }
}

#[tonic::async_trait]
impl State for Node {
    async fn get(&self, request: Request<cosi::GetRequest>) -> Reply<cosi::GetResponse> {
        let asked = request.get_ref();
        let definition = self.readable(&request, &asked.namespace, &asked.r#type)?;
        let find = |id: &str| self.store.entries(definition).into_iter().find(|entry| entry.id == id);
        // With nothing staged, the next boot runs with the active config.
        let is_next_boot = definition == MachineConfig::DEFINITION && asked.id == MachineConfig::NEXT_BOOT;
        let active = || find(MachineConfig::ID).filter(|_| is_next_boot);
        let entry = find(&asked.id).or_else(|| {
            let mut entry = active()?;
            entry.id.clone_from(&asked.id);
            Some(entry)
        });
        let entry =
            entry.ok_or_else(|| Status::not_found(format!("there is no {} {:?}", definition.singular, asked.id)))?;
        Ok(Response::new(cosi::GetResponse { resource: Some(to_wire(definition, &entry)?) }))
    }

    type ListStream = Replies<cosi::ListResponse>;

    async fn list(&self, request: Request<cosi::ListRequest>) -> Reply<Self::ListStream> {
        let definition = self.readable(&request, &request.get_ref().namespace, &request.get_ref().r#type)?;
        let reply = move |entry| Ok(cosi::ListResponse { resource: Some(to_wire(definition, &entry)?) });
        Ok(Response::new(stream::iter(self.store.entries(definition)).map(reply).boxed()))
    }

    type WatchStream = Replies<cosi::WatchResponse>;

    async fn watch(&self, request: Request<cosi::WatchRequest>) -> Reply<Self::WatchStream> {
        let definition = self.readable(&request, &request.get_ref().namespace, &request.get_ref().r#type)?;
        let cosi::WatchRequest { id, options, .. } = request.into_inner();
        let (present, changes) = self.store.watch(definition);
        let tell = move |kind, entry: &Entry| Ok(event(kind, to_wire(definition, entry)?));

        // Clients throw the first message away.
        let mut opening = vec![Ok(cosi::WatchResponse::default())];
        if let Some(id) = &id {
            opening.push(match present.iter().find(|entry| entry.id == *id) {
                Some(entry) => tell(EventType::Created, entry),
                None => Ok(event(EventType::Destroyed, tombstone(definition, id))),
            });
        } else if options.is_some_and(|options| options.bootstrap_contents) {
            opening.extend(present.iter().map(|entry| tell(EventType::Created, entry)));
            opening.push(Ok(event(EventType::Bootstrapped, tombstone(definition, ""))));
        }

        let changes = stream::unfold(changes, async |mut changes| Some((changes.recv().await, changes)));
        let changes = changes.filter_map(move |change| {
            let (kind, entry) = match change {
                Ok(Change::Created(entry)) => (EventType::Created, entry),
                Ok(Change::Updated(entry)) => (EventType::Updated, entry),
                Ok(Change::Destroyed(entry)) => (EventType::Destroyed, entry),
                Err(_) => {
                    return std::future::ready(Some(Err(Status::data_loss("the watch fell behind; start it again"))));
                }
            };
            std::future::ready(id.as_ref().is_none_or(|id| *id == entry.id).then(|| tell(kind, &entry)))
        });
        Ok(Response::new(stream::iter(opening).chain(changes).boxed()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_answers_to_its_singular_its_aliases_and_each_prefix_of_its_name() {
        let expected =
            ["machineconfig", "mc", "mcs", "machineconfigs", "machineconfigs.config", "machineconfigs.config.talos"];
        assert_eq!(ResourceDefinition::new(MachineConfig::DEFINITION).all_aliases, expected);
    }
}

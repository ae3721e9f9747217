//! Packing events into `Any` under the type URLs that clients expect.

use prost::Message;
use prost_types::Any;

use crate::machine::{MachineStatusEvent, SequenceEvent, ServiceStateEvent, TaskEvent};

/// talosctl gives up its wait at any other prefix, even the usual `type.googleapis.com/`.
const TYPE_URL_PREFIX: &str = "talos/runtime/machine.";

/// What [`crate::machine::Event::data`] holds.
#[derive(Clone, Debug, PartialEq)]
pub enum EventPayload {
    Sequence(SequenceEvent),
    Task(TaskEvent),
    ServiceState(ServiceStateEvent),
    MachineStatus(MachineStatusEvent),
}

impl EventPayload {
    pub fn to_any(&self) -> Any {
        let (name, value) = match self {
            Self::Sequence(event) => ("SequenceEvent", event.encode_to_vec()),
            Self::Task(event) => ("TaskEvent", event.encode_to_vec()),
            Self::ServiceState(event) => ("ServiceStateEvent", event.encode_to_vec()),
            Self::MachineStatus(event) => ("MachineStatusEvent", event.encode_to_vec()),
        };
        Any { type_url: format!("{TYPE_URL_PREFIX}{name}"), value }
    }

    /// `None` for an event that this release cannot read.
    pub fn from_any(any: &Any) -> Option<Self> {
        let value = any.value.as_slice();
        match any.type_url.strip_prefix(TYPE_URL_PREFIX)? {
            "SequenceEvent" => Message::decode(value).map(Self::Sequence).ok(),
            "TaskEvent" => Message::decode(value).map(Self::Task).ok(),
            "ServiceStateEvent" => Message::decode(value).map(Self::ServiceState).ok(),
            "MachineStatusEvent" => Message::decode(value).map(Self::MachineStatus).ok(),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_payload_survives_packing() {
        let task = EventPayload::Task(TaskEvent { task: "stopAllServices".into(), action: 1 });
        assert_eq!(task.to_any().type_url, "talos/runtime/machine.TaskEvent");
        for payload in [
            task,
            EventPayload::Sequence(SequenceEvent { sequence: "reboot".into(), ..Default::default() }),
            EventPayload::ServiceState(ServiceStateEvent { service: "etcd".into(), ..Default::default() }),
            EventPayload::MachineStatus(MachineStatusEvent { stage: 4, status: None }),
        ] {
            assert_eq!(EventPayload::from_any(&payload.to_any()), Some(payload));
        }
    }
}

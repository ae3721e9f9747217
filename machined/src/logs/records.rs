//! Lines as collectors get them: JSON with the field names of Talos. No I/O.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::kernel::KernelRecord;

/// Reads the marks of klog, of containerd and of our own programs.
fn level(text: &str) -> &'static str {
    let mut words = text.split(' ');
    let (first, second) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let klog = first.split_at_checked(1).filter(|(_, date)| date.len() == 4 && date.parse::<u16>().is_ok());
    match klog.map_or(second, |(letter, _)| letter) {
        "E" | "F" | "ERROR" | "level=error" | "level=fatal" => "error",
        "W" | "WARN" | "level=warning" => "warn",
        "DEBUG" | "level=debug" => "debug",
        _ => "info",
    }
}

/// `stored` is a line of the store, with its stamp.
pub fn of_service(service: &str, stored: &str, tags: &BTreeMap<String, String>) -> Option<Value> {
    let (stamp, text) = stored.split_once(' ')?;
    let time = jiff::Timestamp::from_microsecond(stamp.parse().ok()?).ok()?;
    let mut record: Map<_, _> = serde_json::from_str(text).unwrap_or_default();
    let level = record.remove("level").filter(Value::is_string).unwrap_or_else(|| json!(level(text)));
    record.entry("msg").or_insert_with(|| json!(text));
    record.extend(tags.iter().map(|(name, value)| (name.clone(), json!(value))));
    let own = [("talos-service", json!(service)), ("talos-level", level), ("talos-time", json!(time))];
    record.extend(own.map(|(name, value)| (name.to_owned(), value)));
    Some(record.into())
}

pub fn of_kernel(record: &KernelRecord) -> Value {
    let level = match record.priority {
        "emerg" | "alert" | "crit" | "err" => "error",
        "warning" => "warn",
        "debug" => "debug",
        _ => "info",
    };
    json!({
        "msg": record.text,
        "facility": record.facility,
        "priority": record.priority,
        "seq": record.sequence,
        "clock": record.microseconds,
        "talos-level": level,
        "talos-time": record.time,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_line_gets_its_level_and_cannot_forge_its_origin() {
        let tags = [("site".to_owned(), "a".to_owned())].into();
        let record = |text: &str| of_service("etcd", &format!("1500000 {text}"), &tags).unwrap();
        assert_eq!(
            record(r#"{"level":"warn","msg":"slow","took":3,"talos-service":"apid"}"#),
            json!({ "msg": "slow", "took": 3, "site": "a", "talos-service": "etcd", "talos-level": "warn", "talos-time": "1970-01-01T00:00:01.5Z" })
        );
        for (text, level) in [
            ("E0104 x", "error"),
            ("time=\"x\" level=warning", "warn"),
            ("2027 WARN é", "warn"),
            ("é", "info"),
            ("", "info"),
        ] {
            assert_eq!((&record(text)["talos-level"], &record(text)["msg"]), (&json!(level), &json!(text)));
        }
    }
}

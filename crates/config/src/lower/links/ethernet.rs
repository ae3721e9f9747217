//! `EthernetConfig`.

use std::collections::BTreeMap;

use super::link_name;
use crate::cursor::Cursor;
use crate::lower::Documents;
use crate::yaml::Node;
use crate::{EthernetSettings, WAKE_ON_LAN};

/// By the link's name.
pub(in crate::lower) fn ethernet(documents: &Documents) -> BTreeMap<String, EthernetSettings> {
    let read = |document: &Cursor| Some((link_name(&document.get("name"))?, settings(document)));
    documents.of_kind("EthernetConfig").filter_map(|document| document.alone(read)).collect()
}

fn settings(document: &Cursor) -> EthernetSettings {
    let mut settings = EthernetSettings::new();
    for group in ["features", "rings", "channels"] {
        for (key, cursor) in document.get(group).entries() {
            if key.is_empty() || key.len() > 31 || !key.chars().all(|c| c.is_ascii_graphic()) {
                cursor.error("expected a name as `ethtool --show-features` prints it, such as rx-gro");
            }
            // The schema has checked which of the two it is.
            let number = |node: &Node| node.integer()?.try_into().ok();
            let value = cursor.node().and_then(|node| node.boolean().map(u32::from).or(number(node)));
            settings.extend(value.map(|value| (format!("{group}.{key}"), value)));
        }
    }
    let modes = document.get("wakeOnLan");
    let bit = |item: &Cursor| {
        let position = item.text().and_then(|text| WAKE_ON_LAN.iter().position(|mode| *mode == text));
        position.or_else(|| item.refuse(format_args!("expected one of: {}", WAKE_ON_LAN.join(", "))))
    };
    if modes.is_set() {
        settings.insert("wakeOnLan".to_owned(), modes.list(bit).iter().fold(0, |bits, bit| bits | 1 << bit));
    }
    settings
}

//! The values of storage, mesh and extension keys. No node acts on them yet, so they are only checked.

use std::collections::HashSet;
use std::net::SocketAddr;

use url::Url;

use super::Documents;
use super::install::bytes;
use super::values::{absolute_path, subnet_filter};
use crate::cursor::Cursor;

type Check = fn(&Cursor);

const DOCUMENTS: [(&str, Check); 8] = [
    ("VolumeConfig", system_volume),
    ("UserVolumeConfig", user_volume),
    ("RawVolumeConfig", partition),
    ("SwapVolumeConfig", partition),
    ("ExistingVolumeConfig", existing_volume),
    ("KubeSpanEndpointsConfig", announced_endpoints),
    ("SideroLinkConfig", siderolink),
    ("ExtensionServiceConfig", extension_service),
];

pub(super) fn check(machine: &Cursor, documents: &Documents) {
    let keys: [(&str, Check); 4] = [
        ("disks", disks),
        ("systemDiskEncryption.state", encryption),
        ("systemDiskEncryption.ephemeral", encryption),
        ("network.kubespan", kubespan),
    ];
    let run = |cursor: &Cursor, check: Check| {
        cursor.alone(|cursor| {
            check(cursor);
            Some(())
        })
    };
    for (key, check) in keys {
        run(&machine.get(key), check);
    }
    for (kind, check) in DOCUMENTS {
        for document in documents.of_kind(kind) {
            run(&document, check);
        }
    }
}

fn size(cursor: &Cursor) -> Option<u64> {
    cursor.parse_with(|text| bytes(text).ok_or("expected a size, such as 100GiB"))
}

fn disks(cursor: &Cursor) {
    for disk in cursor.items() {
        absolute_path(disk.get("device").required());
        let partitions = disk.get("partitions").items();
        for (index, partition) in partitions.iter().enumerate() {
            absolute_path(&partition.get("mountpoint"));
            if size(&partition.get("size")).unwrap_or(0) == 0 && index + 1 < partitions.len() {
                partition.get("size").error("only the last partition can take the rest of the disk");
            }
        }
    }
}

fn encryption(cursor: &Cursor) {
    if cursor.map().is_empty() {
        return;
    }
    let (keys, mut slots) = (cursor.get("keys").items(), HashSet::new());
    if keys.is_empty() {
        cursor.get("keys").error("expected at least one key");
    }
    for key in keys {
        if !slots.insert(key.get("slot").integer::<u8>(0..=31).unwrap_or(0)) {
            key.get("slot").error("another key has this slot");
        }
        match ["static", "nodeID", "kms", "tpm"].into_iter().filter(|kind| key.get(kind).is_set()).collect::<Vec<_>>()[..]
        {
            ["static"] => drop(key.get("static.passphrase").required()),
            ["kms"] => drop(key.get("kms.endpoint").required()),
            [_] => {}
            _ => key.error("expected exactly one of static, nodeID, kms and tpm"),
        }
    }
}

fn volume(document: &Cursor) {
    let (least, most) = (document.get("provisioning.minSize"), document.get("provisioning.maxSize"));
    let is_share = |text: &str| text.strip_suffix('%').and_then(|it| it.parse().ok()).is_some_and(|it: u8| it <= 100);
    let [from, to] = [&least, &most].map(|it| if it.text().is_some_and(is_share) { None } else { size(it) });
    if to.is_some_and(|to| to > 0) && from > to {
        least.error("it is above maxSize");
    }
    encryption(&document.get("encryption"));
}

fn system_volume(document: &Cursor) {
    let name = document.get("name");
    if name.text().is_some_and(|name| !["STATE", "EPHEMERAL", "IMAGECACHE"].contains(&name)) {
        name.error("expected STATE, EPHEMERAL or IMAGECACHE; other volumes take a UserVolumeConfig");
    }
    volume(document);
}

/// With its prefix it must fit a partition's label.
fn volume_name(document: &Cursor) {
    let is_name = |name: &str| name.len() <= 34 && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if !document.get("name").text().is_none_or(is_name) {
        document.get("name").error("expected up to 34 letters, digits and hyphens");
    }
}

fn partition(document: &Cursor) {
    volume_name(document);
    volume(document);
    document.get("provisioning.diskSelector.match").required();
    if !["minSize", "maxSize"].iter().any(|key| document.get("provisioning").get(key).is_set()) {
        document.get("provisioning").error("expected minSize or maxSize");
    }
}

fn user_volume(document: &Cursor) {
    match document.get("volumeType").text() {
        Some("directory") => {
            for key in ["provisioning", "filesystem", "encryption"].map(|key| document.get(key)) {
                if !key.map().is_empty() {
                    key.error("a volume of the type `directory` has none");
                }
            }
        }
        Some("disk") => drop(document.get("provisioning.diskSelector.match").required()),
        _ => return partition(document),
    }
    volume_name(document);
    volume(document);
}

fn existing_volume(document: &Cursor) {
    volume_name(document);
    document.get("discovery.volumeSelector.match").required();
}

fn kubespan(cursor: &Cursor) {
    cursor.get("mtu").nonzero::<u16>(1280..=65535);
    subnet_filter(&cursor.get("filters.endpoints").items());
    subnet_filter(&cursor.get("filters.excludeAdvertisedNetworks").items());
}

fn announced_endpoints(document: &Cursor) {
    let endpoint = |text: &str| text.parse::<SocketAddr>().map_err(|_| "expected ADDRESS:PORT");
    document.get("extraAnnouncedEndpoints").list(|item| item.parse_with(endpoint));
}

fn siderolink(document: &Cursor) {
    document.get("apiUrl").required().parse_with(|text| {
        let url = Url::parse(text).ok().filter(|url| ["https", "grpc"].contains(&url.scheme()));
        url.ok_or("expected an https or grpc URL")
    });
}

fn extension_service(document: &Cursor) {
    document.get("configFiles").list(|file| absolute_path(file.get("mountPath").required()));
    document
        .get("environment")
        .list(|item| item.parse_with(|text| text.split_once('=').map(drop).ok_or("expected NAME=VALUE")));
}

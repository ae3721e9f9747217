//! The config's changes to containerd's settings and to the OCI spec of containers.

use corten_config::Object;
use serde_json::{Value, json};

const CAPABILITIES: [&str; 14] = [
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_MKNOD",
    "CAP_NET_BIND_SERVICE",
    "CAP_NET_RAW",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_CHROOT",
];

/// Maps merge and lists grow, as in a config patch.
pub fn lay_over(base: &mut Value, change: &Value) {
    match (base, change) {
        (Value::Object(base), Value::Object(change)) => {
            for (key, value) in change {
                lay_over(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(change)) => {
            let added: Vec<_> = change.iter().filter(|item| !base.contains(item)).cloned().collect();
            base.extend(added);
        }
        (base, change) => base.clone_from(change),
    }
}

/// containerd takes a base spec in place of its own, so this starts from what it would give a pod's container.
pub fn base_spec(overrides: &Object) -> Value {
    let mount = |destination: &str, kind: &str, source: &str, options: &str| json!({ "destination": destination, "type": kind, "source": source, "options": options.split(',').collect::<Vec<_>>() });
    let namespaces = ["pid", "ipc", "uts", "mount", "network"].map(|kind| json!({ "type": kind }));
    let mut spec = json!({
        "ociVersion": "1.2.0",
        "root": { "path": "rootfs" },
        "process": {
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "capabilities": { "bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES },
        },
        "mounts": [
            mount("/proc", "proc", "proc", "nosuid,noexec,nodev"),
            mount("/dev", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
            mount("/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            mount("/dev/shm", "tmpfs", "shm", "nosuid,noexec,nodev,mode=1777,size=65536k"),
            mount("/dev/mqueue", "mqueue", "mqueue", "nosuid,noexec,nodev"),
            mount("/sys", "sysfs", "sysfs", "nosuid,noexec,nodev,ro"),
        ],
        // The kubelet names the masked and read-only paths of each container.
        "linux": { "namespaces": namespaces, "resources": { "devices": [{ "allow": false, "access": "rwm" }] } },
    });
    lay_over(&mut spec, &json!(overrides));
    spec
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_adds_to_maps_and_lists_and_replaces_the_rest() {
        let mut base = json!({ "a": { "list": [1, 2], "kept": 1, "replaced": 1 } });
        lay_over(&mut base, &json!({ "a": { "list": [2, 3], "replaced": "x" }, "b": [{}] }));
        assert_eq!(base, json!({ "a": { "list": [1, 2, 3], "kept": 1, "replaced": "x" }, "b": [{}] }));
    }
}

//! Mounts, resources and settings of the container runtime and the Kubernetes components.

use serde_json::json;

use super::args::MANAGED;
use super::files;
use super::install::bytes;
use super::values::{absolute_path, distinct, dns_name};
use crate::cursor::Cursor;
use crate::{Amounts, Mount, Object, Resources, Runtime};

/// A mount on one of these, or above it, would hide a service's own files.
const NEVER_HIDDEN: [&str; 3] = ["/proc", "/run/corten/services", "/usr/bin"];

pub(super) fn runtime(machine: &Cursor) -> Runtime {
    Runtime {
        containerd_parts: files::containerd_parts(&machine.get("files")),
        base_spec_overrides: settings(&machine.get("baseRuntimeSpecOverrides")),
        seccomp_profiles: machine.get("seccompProfiles").each_alone(seccomp_profile).into_iter().collect(),
        static_pods: machine.get("pods").each_alone(static_pod).into_iter().collect(),
    }
}

fn settings(cursor: &Cursor) -> Option<Object> {
    cursor.object().filter(|object| !object.is_empty())
}

fn file_name(cursor: &Cursor) -> Option<String> {
    cursor.required().parse_with(|name| {
        let is_plain =
            !name.starts_with('.') && name.len() <= 200 && !name.contains(|c: char| c == '/' || c.is_control());
        is_plain.then(|| name.to_owned()).ok_or("expected a file's name, without a slash")
    })
}

fn seccomp_profile(item: &Cursor) -> Option<(String, Object)> {
    file_name(&item.get("name")).zip(item.get("value").required().object())
}

fn static_pod(item: &Cursor) -> Option<(String, Object)> {
    let mut pod = item.object()?;
    for (key, expected) in [("apiVersion", "v1"), ("kind", "Pod")] {
        if *pod.entry(key).or_insert(json!(expected)) != expected {
            item.get(key).error(format_args!("expected {expected}"));
        }
    }
    item.get("spec.containers").required();
    let namespace = dns_name(&item.get("metadata.namespace")).unwrap_or_else(|| "default".to_owned());
    Some((format!("{namespace}_{}", dns_name(item.get("metadata.name").required())?), pod))
}

fn mount(source: &Cursor, target: &Cursor, read_only: bool, shared: bool) -> Option<Mount> {
    let (from, to) = (absolute_path(source.required()), absolute_path(target.required()));
    let mount = Mount { source: from?, target: to?, read_only, shared };
    let hides = NEVER_HIDDEN.iter().any(|own| std::path::Path::new(own).starts_with(&mount.target));
    if mount.target == "/" || (hides && mount.source != mount.target) {
        return target.refuse("it would hide the service's own files; choose a path further down");
    }
    Some(mount)
}

pub(super) fn extra_volumes(component: &Cursor) -> Vec<Mount> {
    let volume =
        |item: &Cursor| mount(&item.get("hostPath"), &item.get("mountPath"), item.get("readonly").is_true(), false);
    distinct(component.get("extraVolumes").each_alone(volume))
}

pub(super) fn extra_mounts(kubelet: &Cursor) -> Vec<Mount> {
    distinct(kubelet.get("extraMounts").each_alone(|item| {
        let options = item.get("options").list(Cursor::string);
        let has = |names: &[&str]| options.iter().any(|option| names.contains(&option.as_str()));
        if !has(&["bind", "rbind"]) && item.get("type").text().is_some_and(|kind| kind != "bind") {
            item.get("type").warn("has no effect: only bind mounts are made");
            return None;
        }
        mount(&item.get("source"), &item.get("destination"), has(&["ro", "rro"]), has(&["shared", "rshared"]))
    }))
}

pub(super) fn resources(component: &Cursor) -> Resources {
    let read = |cursor: &Cursor| {
        let (requests, limits) = (amounts(&cursor.get("requests")), amounts(&cursor.get("limits")));
        if limits.memory_bytes.is_some_and(|limit| limit < 16 << 20) {
            cursor.get("limits.memory").error("no component starts in so little; is the unit missing, as in 2Gi?");
        }
        for (key, request, limit) in
            [("cpu", requests.millicores, limits.millicores), ("memory", requests.memory_bytes, limits.memory_bytes)]
        {
            if limit.is_some() && request > limit {
                cursor.get("requests").get(key).error("it is above the limit");
            }
        }
        Some(Resources { requests, limits })
    };
    component.get("resources").alone(read).unwrap_or_default()
}

fn amounts(cursor: &Cursor) -> Amounts {
    for (_, value) in cursor.entries().filter(|(name, _)| !["cpu", "memory"].contains(name)) {
        value.warn("has no effect: only cpu and memory are set");
    }
    // Thousandths of a core are to cores what bytes are to kilobytes.
    let millicores = |text: &str| bytes(&text.strip_suffix('m').map_or(format!("{text}k"), str::to_owned));
    let memory = |text: &str| bytes(text).filter(|_| !text.ends_with('m'));
    Amounts {
        millicores: cursor.get("cpu").parse_with(|text| millicores(text).ok_or("expected cores, such as 2 or 500m")),
        memory_bytes: cursor.get("memory").parse_with(|text| memory(text).ok_or("expected a size, such as 512Mi")),
    }
    .without_zeros()
}

impl Amounts {
    /// To Kubernetes, 0 is the same as none.
    fn without_zeros(self) -> Self {
        let [millicores, memory_bytes] = [self.millicores, self.memory_bytes].map(|it| it.filter(|it| *it > 0));
        Self { millicores, memory_bytes }
    }
}

pub(super) fn credential_providers(cursor: &Cursor) -> Option<Object> {
    let config = settings(cursor)?;
    for provider in cursor.get("providers").required().items() {
        file_name(&provider.get("name"));
    }
    Some(config)
}

pub(super) fn scheduler_config(scheduler: &Cursor) -> Option<Object> {
    scheduler.get("config").alone(|cursor| {
        let config = settings(cursor)?;
        if cursor.get("clientConnection.kubeconfig").is_set() {
            cursor.get("clientConnection.kubeconfig").error(MANAGED);
        }
        if scheduler.get("extraArgs.config").is_set() {
            return cursor.refuse("extraArgs names another file of settings; keep one of the two");
        }
        Some(config)
    })
}

/// The nodes and the components need Node and RBAC, so those go first unless the list places them.
pub(super) fn authorizers(api_server: &Cursor) -> Vec<Object> {
    let read = |cursor: &Cursor| {
        let mut authorizers = Vec::<Object>::new();
        for item in cursor.items() {
            let name = dns_name(item.get("name").required());
            match item.get("type").required().text() {
                Some("Webhook") => drop(item.get("webhook").required()),
                Some(kind @ ("Node" | "RBAC" | "AlwaysAllow" | "AlwaysDeny")) => {
                    let expected = kind.to_lowercase();
                    if item.get("name").text() != Some(&expected) {
                        item.get("name").error(format_args!("the API server expects {expected}"));
                    }
                }
                None => {}
                Some(_) => item.get("type").error("expected one of: Node, RBAC, Webhook, AlwaysAllow, AlwaysDeny"),
            }
            authorizers.retain(|earlier| earlier.get("name").and_then(|name| name.as_str()) != name.as_deref());
            authorizers.extend(item.object());
        }
        if authorizers.is_empty() {
            return None;
        }
        if api_server.get("extraArgs").entries().any(|(flag, _)| flag.starts_with("authorization")) {
            return cursor.refuse("the API server takes no authorization flag beside it; remove those from extraArgs");
        }
        for kind in ["RBAC", "Node"] {
            if !authorizers.iter().any(|authorizer| authorizer.get("type").is_some_and(|given| given == kind)) {
                let fields = [("type", kind.to_owned()), ("name", kind.to_lowercase())];
                authorizers.insert(0, fields.into_iter().map(|(key, value)| (key.to_owned(), json!(value))).collect());
            }
        }
        Some(authorizers)
    };
    api_server.get("authorizationConfig").alone(read).unwrap_or_default()
}

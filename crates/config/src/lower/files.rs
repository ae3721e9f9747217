//! `machine.files`.

use std::collections::BTreeMap;
use std::path::Path;

use corten_pki::Secret;

use super::args::MANAGED;
use super::values::absolute_path;
use crate::cursor::Cursor;
use crate::{File, Object};

const CONTAINERD_PARTS: &str = "/etc/cri/conf.d";
const WRITABLE: [&str; 4] = ["/var", "/etc", "/opt", "/usr/libexec/kubernetes"];
/// Where Talos keeps the system's roots, and where we do.
const TALOS_ROOTS: &str = "/etc/ssl/certs/ca-certificates";
const ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

/// What the node's API or its data rest on, with the way out.
const RESERVED: [(&[&str], &str); 5] = [
    (&["/etc/hosts"], "use a StaticHostConfig"),
    (&["/etc/resolv.conf"], "use a ResolverConfig"),
    (&["/etc/udev"], "use machine.udev.rules"),
    (&["/etc/modprobe.d"], "use machine.kernel.modules, or machine.install.extraKernelArgs"),
    (
        &[
            "/etc/group",
            "/etc/hostname",
            "/etc/ld.so.cache",
            "/etc/ld.so.preload",
            "/etc/machine-id",
            "/etc/mke2fs.conf",
            "/etc/mtab",
            "/etc/nsswitch.conf",
            "/etc/os-release",
            "/etc/passwd",
            "/etc/protocols",
            "/etc/systemd",
            "/var/corten-owners.v1",
            "/var/lib/containerd",
            "/var/lib/corten",
            "/var/lib/etcd",
            "/var/log/corten",
            "/var/run",
        ],
        "choose another",
    ),
];

/// The folders that the node makes, where a file would be in its way.
const NEEDED_FOLDERS: [&str; 7] = [
    "/etc/cni/net.d",
    "/etc/kubernetes/manifests",
    "/opt/cni/bin",
    "/usr/libexec/kubernetes",
    "/var/lib/kubelet/pods",
    "/var/log/audit/kube",
    "/var/log/pods",
];

fn obstacle(path: &str) -> Option<String> {
    let path = Path::new(path);
    let overlaps = |own: &&str| path.starts_with(own) || Path::new(own).starts_with(path);
    if !WRITABLE.iter().any(|folder| path.starts_with(folder)) {
        return Some(format!("the root is read-only; choose a path in {}", WRITABLE.join(", ")));
    }
    if NEEDED_FOLDERS.iter().any(|folder| Path::new(folder).starts_with(path)) {
        return Some("the path is that of a folder".to_owned());
    }
    let (_, advice) = RESERVED.iter().find(|(paths, _)| paths.iter().any(overlaps))?;
    Some(format!("the node manages this path; {advice}"))
}

fn is_containerd_part(path: &str) -> bool {
    Path::new(path).parent() == Some(Path::new(CONTAINERD_PARTS)) && path.ends_with(".part")
}

fn file(item: &Cursor) -> Option<(String, File)> {
    let file = File {
        content: Secret::new(item.get("content").text().unwrap_or_default()),
        mode: item.get("permissions").nonzero(1..=0o7777),
        appends: item.get("op").required().text() == Some("append"),
    };
    let path = absolute_path(item.get("path").required())?;
    if let Some(obstacle) = obstacle(&path) {
        item.get("path").warn(format_args!("has no effect: {obstacle}"));
        return None;
    }
    if is_containerd_part(&path) {
        containerd_part(&item.get("content"))?;
    }
    Some((if path == TALOS_ROOTS { ROOTS.to_owned() } else { path }, file))
}

/// Items for one path add up, in their order.
pub(super) fn files(cursor: &Cursor) -> BTreeMap<String, File> {
    let mut files = BTreeMap::<_, File>::new();
    let mut items = cursor.each_alone(file);
    items.dedup();
    for (path, mut file) in items {
        if let Some(earlier) = files.get(&path).filter(|_| file.appends) {
            let (start, end) = (earlier.content.expose(), file.content.expose());
            let line_break = if start.is_empty() || start.ends_with('\n') { "" } else { "\n" };
            let content = Secret::new([start, line_break, end].concat());
            file = File { content, mode: file.mode.or(earlier.mode), appends: earlier.appends };
        }
        files.insert(path, file);
    }
    files
}

/// In the order of their names. [`files`] reports their faults.
pub(super) fn containerd_parts(cursor: &Cursor) -> Vec<Object> {
    let mut parts = cursor.each_alone(|item| {
        let path = absolute_path(&item.get("path")).filter(|path| is_containerd_part(path))?;
        Some((path, containerd_part(&item.get("content"))?))
    });
    parts.sort_by(|(first, _), (second, _)| first.cmp(second));
    parts.into_iter().map(|(_, part)| part).collect()
}

fn containerd_part(content: &Cursor) -> Option<Object> {
    let text = content.text().unwrap_or_default().trim_start_matches('\u{feff}');
    let mut part: Object = content.accept(toml::from_str(text).map_err(|error| {
        // The parser's own words could quote a password.
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("line {} of the content is not valid TOML", before.matches('\n').count() + 1)
    }))?;
    part.remove("version");
    let has_address = part.get("grpc").is_some_and(|grpc| grpc.get("address").is_some());
    if let Some(key) =
        ["root", "state"].into_iter().find(|key| part.contains_key(*key)).or(has_address.then_some("grpc.address"))
    {
        return content.refuse(format_args!("{key}: {MANAGED}"));
    }
    let old = part.get("plugins").and_then(|plugins| plugins["io.containerd.grpc.v1.cri"].as_object());
    if old.is_some_and(|old| old.keys().any(|key| !key.contains("stream") && key != "disable_tcp_service")) {
        content.warn(
            "containerd 2 reads only streaming settings from io.containerd.grpc.v1.cri; \
             move the others to io.containerd.cri.v1.runtime or io.containerd.cri.v1.images",
        );
    }
    Some(part)
}

//! Patches made from the list of keys give the same config under osctl and the real talosctl.

#![cfg(test)]

use std::fs;
use std::path::Path;
use std::process::Command;

use corten_config::schema::{Field, KINDS, MAIN, Shape};
use serde_json::{Value, json};

const OSCTL: &str = env!("CARGO_BIN_EXE_osctl");

fn run(folder: &Path, program: &str, words: &str) -> String {
    let output = Command::new(program).args(words.split(' ')).current_dir(folder).env("HOME", folder).output();
    let output = output.unwrap_or_else(|error| panic!("{program}: {error}; `make test` fetches it"));
    assert!(output.status.success(), "{program} {words}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// What a patch holds. Rounds differ in every value but those that name an item or a document.
#[derive(Clone, Copy, PartialEq)]
enum Round {
    First,
    Second,
    /// Names other items and documents than the first.
    Others,
    /// Empty texts, zeros and empty lists.
    Blank,
}

/// talosctl parses some texts as it reads them.
fn text(path: &str, round: Round) -> String {
    let name = path.rsplit('.').next().unwrap();
    let is_identity = ["name", "interface", "vlanId"].contains(&name) || path.ends_with("configFiles.mountPath");
    let number = match round {
        Round::Second | Round::Blank if is_identity => 1,
        Round::Blank if is_parsed(path) => 1,
        Round::Blank => return String::new(),
        round => round as u8 + 1,
    };
    let is = |endings: &[&str]| endings.iter().any(|ending| path.ends_with(ending));
    match () {
        () if is(&[".crt", ".cert", ".key", "tls.ca", "TLSConfig.ca"]) => format!("YWJ{number}"),
        () if is(&["Timeout", ".timeout", "Interval", "Lifetime"]) => format!("{number}s"),
        () if is(&["minSize", "maxSize", "partitions.size"]) => format!("{number}GB"),
        () if is(&["diskSelector.size"]) => format!(">= {number}GB"),
        () if is(&[".match", "Expression"]) => format!("a == {number}"),
        () if is(&["Config.hardwareAddr"]) => format!("02:00:00:00:00:0{number}"),
        () if is(&[".ports"]) => format!("{number}000-9000"),
        () if is(&["duidRaw"]) => format!("00:0{number}"),
        () if is(&["wakeOnLan"]) => ["phy", "magic", "unicast"][usize::from(number) - 1].to_owned(),
        () if is(&[".table"]) => format!("{number}"),
        () if is(&["controlPlane.endpoint", "destinations.endpoint", ".url", "apiUrl"]) => format!("tcp://a{number}:1"),
        () if is(&["Config.peers.endpoint", "AnnouncedEndpoints"]) => format!("192.0.2.{number}:1"),
        () if is(&["addresses.address", "routes.destination", ".subnet", ".except", ".allowedIPs"]) => {
            format!("192.0.{number}.0/24")
        }
        () if is(&[".address", ".gateway", "routes.source", "Targets"]) => format!("192.0.2.{number}"),
        () if is(&["Config.name"]) => format!("text{number}{}", path.to_lowercase()),
        () => format!("text{number}"),
    }
}

/// Whether talosctl reads it as something other than text, which cannot be empty.
fn is_parsed(path: &str) -> bool {
    !text(path, Round::First).starts_with("text")
}

fn sample(path: &str, shape: Shape, round: Round) -> Value {
    let (index, is_blank) = (round as usize, round == Round::Blank);
    match shape {
        Shape::Text => text(path, round).into(),
        Shape::Bool => (index % 2 == 0).into(),
        Shape::Integer(_) if path.ends_with("vlanId") => json!(1 + u8::from(round == Round::Others)),
        Shape::Integer(_) => json!(if is_blank { 0 } else { index + 1 }),
        Shape::Choice(values) => values[index % values.len()].into(),
        Shape::Object if path.ends_with("nodeID") || is_blank => json!({}),
        Shape::Object => json!({ "shared": { "list": [index], "value": index }, format!("own{index}"): true }),
        Shape::List(_) if is_blank && !has_identity(shape) => json!([]),
        Shape::List(item) => json!([sample(path, *item, round)]),
        Shape::Map(value) => {
            json!({ "shared": sample(path, *value, round), format!("own{index}"): sample(path, *value, round) })
        }
        Shape::Record(_) => {
            let entry = |field: &Field| {
                let path = format!("{path}.{}", field.name);
                (!is_left_out(&path, round)).then(|| (field.name, sample(&path, field.shape, round)))
            };
            shape.fields().filter_map(entry).collect()
        }
    }
}

fn is_left_out(path: &str, round: Round) -> bool {
    let is = |endings: &[&str]| endings.iter().any(|ending| path.ends_with(ending));
    // talosctl knows these only in the other form.
    let is_ours = is(&["TLSConfig.clientIdentity.crt", "tls.clientIdentity.cert"])
        || (path.contains("systemDiskEncryption") && is(&["lockToState", "tpm.options"]));
    // It fails on a second size, and passes over `accept` after `block`, which osctl does not.
    is_ours || (round != Round::First && is(&["diskSelector.size", "DefaultActionConfig.ingress"]))
}

fn has_identity(list: Shape) -> bool {
    matches!(list, Shape::List(item) if ["interface", "vlanId", "name"].iter().any(|key| item.field(key).is_some()))
}

fn every_key(round: Round) -> String {
    let documents = KINDS.iter().filter(|kind| kind.api_version == MAIN.api_version).map(|kind| {
        let mut document = sample(kind.root.name, kind.root.shape, round);
        (document["apiVersion"], document["kind"]) = (kind.api_version.into(), kind.root.name.into());
        document
    });
    let documents = [sample("", MAIN.root.shape, round)].into_iter().chain(documents);
    documents.map(|document| format!("---\n{document}\n")).collect()
}

/// Patches `config.yaml` with both, and leaves the result there.
#[track_caller]
fn compare(folder: &Path, patch: &str) {
    fs::write(folder.join("patch.yaml"), patch).unwrap();
    let words = "machineconfig patch config.yaml -p @patch.yaml";
    fs::write(folder.join("ours.yaml"), run(folder, OSCTL, words)).unwrap();
    fs::write(folder.join("theirs.yaml"), run(folder, "talosctl", words)).unwrap();
    // talosctl writes both out again, so that only their meaning can differ.
    let [ours, theirs] = ["ours", "theirs"]
        .map(|name| run(folder, "talosctl", &format!(r#"machineconfig patch {name}.yaml -p {{"machine":{{}}}}"#)));
    let diff = corten_config::Review::new(Some(&theirs), &ours).unwrap().diff();
    assert!(diff.is_empty(), "from talosctl's result to osctl's:\n{diff}");
    fs::rename(folder.join("theirs.yaml"), folder.join("config.yaml")).unwrap();
}

#[test]
fn every_key_merges_alike() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    run(folder, OSCTL, "gen config demo https://192.0.2.1:6443 -t controlplane -o config.yaml");
    for round in [Round::First, Round::Second, Round::Others, Round::Blank] {
        compare(folder, &every_key(round));
    }
    let delete = json!({ "$patch": "delete" });
    let main = json!({
        "machine": {
            "sysctls": { "shared": delete },
            "udev": delete,
            "network": { "interfaces": [{ "interface": "text3", "$patch": "delete" }] },
        },
        "cluster": { "apiServer": { "admissionControl": [{ "name": "PodSecurity", "$patch": "delete" }] } },
    });
    compare(
        folder,
        &format!("{main}\n---\napiVersion: v1alpha1\nkind: LinkConfig\nname: text1linkconfig.name\n$patch: delete\n"),
    );
}

#[test]
fn json_patches_act_alike() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    run(folder, OSCTL, "gen config demo https://192.0.2.1:6443 -t controlplane -o config.yaml");
    let operations = json!([
        { "op": "add", "path": "/machine/certSANs/-", "value": "a.test" },
        { "op": "add", "path": "/machine/nodeLabels/example.com~1zone", "value": "a" },
        { "op": "copy", "from": "/machine/nodeLabels", "path": "/machine/nodeAnnotations" },
        { "op": "move", "from": "/machine/certSANs/0", "path": "/cluster/apiServer/certSANs/0" },
        { "op": "replace", "path": "/machine/install/wipe", "value": true },
        { "op": "test", "path": "/machine/type", "value": "controlplane" },
        { "op": "remove", "path": "/cluster/apiServer/admissionControl/0" },
    ]);
    compare(folder, &operations.to_string());
    run(folder, OSCTL, "validate -c config.yaml");
}

//! Strategic-merge and RFC 6902 patches.

use corten_config::{KUBERNETES_OFF, LinkMatch, Patch, patch};

use crate::{control_plane, parse, patched, with};

#[test]
fn an_empty_patch_and_empty_values_change_nothing() {
    for nothing in ["", "# later\n---\n", "machine: {token: '', ca: {}, install: {disk: null}}", "[]"] {
        assert_eq!(patched(nothing).unwrap(), control_plane());
    }
}

#[test]
fn lists_append_except_those_that_are_replaced_or_keyed() {
    let text = patched(
        "machine: {certSANs: [a], network: {interfaces: [{interface: eth0, dhcp: true}, {interface: eth1}]}}
---
machine: {certSANs: [b], network: {interfaces: [{interface: eth0, mtu: 1400, dhcp: false}]}}
cluster:
  network: {podSubnets: [10.1.0.0/16]}
  apiServer: {admissionControl: [{name: PodSecurity, configuration: {exemptions: {namespaces: [storage]}}}]}",
    );
    let config = parse(&text.unwrap()).unwrap().config;
    assert_eq!(config.machine.cert_sans, ["a", "b"].map(|san| san.parse().unwrap()));
    assert_eq!(config.cluster.pod_subnets, ["10.1.0.0/16".parse().unwrap()]);
    let interfaces = &config.network.interfaces;
    assert_eq!((interfaces.len(), interfaces[0].mtu, &interfaces[0].dhcp), (2, Some(1400), &None));
    let plugins = config.control_plane.unwrap().api_server.admission_control;
    assert_eq!(plugins[0].configuration["exemptions"]["namespaces"], serde_json::json!(["kube-system", "storage"]));
}

#[test]
fn documents_pair_up_by_kind_and_name() {
    let link = |keys| format!("---\n{{apiVersion: v1alpha1, kind: LinkConfig, {keys}}}\n");
    let steps = ["name: a", "name: b", "name: c", "name: a, mtu: 1400", "name: b, $patch: delete"];
    let config = with(&(steps.map(link).concat() + KUBERNETES_OFF)).config;
    let links: Vec<_> =
        config.network.interfaces.into_iter().map(|interface| (interface.link, interface.mtu)).collect();
    assert_eq!(links, [(LinkMatch::Name("a".into()), Some(1400)), (LinkMatch::Name("c".into()), None)]);
    assert!(!config.kubernetes_enabled);
}

#[test]
fn delete_removes_keys_and_items_and_refuses_a_name_that_may_be_a_typo() {
    let config = with(
        "machine: {nodeLabels: {node.kubernetes.io/exclude-from-external-load-balancers: {$patch: delete}}}
cluster: {apiServer: {admissionControl: [{name: PodSecurity, $patch: delete}]}, discovery: {$patch: delete}}
---
{apiVersion: v1alpha1, kind: HostnameConfig, $patch: delete}",
    )
    .config;
    assert!(
        config.machine.node_labels.is_empty() && config.control_plane.unwrap().api_server.admission_control.is_empty()
    );
    let error = patched("machine:\n  nodeLabels: {zone: {$patch: delete}}").unwrap_err().to_string();
    assert_eq!(error, "line 2, column 23: machine.nodeLabels.zone: there is nothing here to delete (in patch 1)");
    assert!(patched("machine: {install: {$patch: replace}}").unwrap_err().to_string().contains("takes only `delete`"));
}

#[test]
fn json_patches_act_on_the_main_document_and_keep_spellings() {
    let config = control_plane() + KUBERNETES_OFF;
    let operations = "- {op: add, path: /machine/nodeLabels/v, value: 1.10}
- {op: replace, path: /machine/install/wipe, value: yes}
- {op: remove, path: /cluster/apiServer/admissionControl}";
    let text = patch(config.as_bytes(), &[Patch::parse(operations.as_bytes()).unwrap()]).unwrap();
    let config = parse(&text).unwrap().config;
    assert_eq!((&*config.machine.node_labels["v"], config.machine.install.wipe), ("1.10", true));
    assert!(!config.kubernetes_enabled && config.control_plane.unwrap().api_server.admission_control.is_empty());
}

#[test]
fn an_error_points_into_the_patch() {
    for (patch, error) in [
        ("machine:\n  instal: {}", "line 2, column 3: machine.instal: unknown key; did you mean `install`?"),
        ("\n- {op: add, path: /machine/instal, value: 1}", "line 2, column 3: machine.instal: unknown key"),
        ("- {op: remove, path: /machine/pods}", "line 1, column 3: /machine/pods: path is invalid"),
        ("- {op: delete, path: /machine}", "line 1, column 3: [0]: expected an RFC 6902 operation"),
    ] {
        let found = patched(patch).unwrap_err().to_string();
        assert!(found.starts_with(error), "{found}");
    }
}

#[test]
fn copies_cannot_grow_a_config_without_bound() {
    let copy = |index| {
        format!("- {{op: copy, from: /cluster/apiServer/auditPolicy, path: /cluster/apiServer/auditPolicy/a{index}}}\n")
    };
    assert!(patched(&(0..40).map(copy).collect::<String>()).unwrap_err().to_string().contains("limit"));
}

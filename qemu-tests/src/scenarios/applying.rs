//! Changing a running node's config: modes, patches, edits and the history.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::harness::Provisioner::Sandbox;
use crate::harness::{Cluster, Env, Program, WITHOUT_KUBERNETES, expect_text, step};

fn label(client: Program, name: &str) -> Program {
    client.words("patch mc -p").arg(format!(r#"{{"machine":{{"nodeLabels":{{"{name}":"set"}}}}}}"#))
}

/// What a command says of its work.
fn says(program: Program, expected: &[&str]) -> Result<String> {
    let finished = program.succeed()?;
    let text = finished.stdout + &finished.stderr;
    expect_text(&text, expected).map(|()| text)
}

fn has(cluster: &Cluster, id: &str, name: &str, expected: bool) -> Result<()> {
    let config = cluster.talosctl(&format!("get mc {id} -o yaml")).run()?;
    ensure!(config.contains(&format!("{name}: set")) == expected, "in {id}, {name} should be there: {expected}");
    Ok(())
}

pub fn both_clients_change_a_config(env: &Env) -> Result<()> {
    env.write("off.yaml", WITHOUT_KUBERNETES)?;
    env.with_cluster(Sandbox, "--config-patch @off.yaml", |cluster| {
        fs::copy(cluster.file("controlplane.yaml"), env.home().join("first.yaml"))?;
        step("nothing changes on a dry run, a repeat or a refusal", || nothing_changes(cluster))?;
        step("talosctl leaves our documents alone", || {
            label(cluster.talosctl(""), "talos").run()?;
            has(cluster, "v1alpha1", "talos", true)?;
            cluster.osctl("get cortenconfig -o yaml").prints(&["KubernetesConfig"])
        })?;
        step("try reverts unless it is confirmed", || {
            label(cluster.talosctl(""), "brief").words("--mode try --timeout 500ms").run()?;
            cluster.eventually(|| cluster.talosctl("get configrevisions").prints(&["reverted", "mode try"]))?;
            has(cluster, "v1alpha1", "brief", false)?;
            label(cluster.osctl(""), "tried").words("--mode try --timeout 1h").run()?;
            has(cluster, "persistent", "tried", false)?;
            cluster.osctl("config-history confirm").run()?;
            has(cluster, "persistent", "tried", true)
        })?;
        step("staged changes add up, and wait for a boot", || staged(cluster))?;
        step("no edit is lost", || edits(cluster))?;
        step("an earlier config is shown and restored", || {
            let shown = cluster.osctl("config-history show 2").run()?;
            expect_text(&shown, &["--- revision 1", "+    talos: set"])?;
            cluster.osctl("config-history restore 1").run()?;
            has(cluster, "v1alpha1", "talos", false)?;
            cluster.osctl("config-history restore 99").fails_with(&["no revision 99"]).map(drop)
        })?;
        step("a reset erases the history", || {
            cluster.osctl("reset --yes --graceful=false").run()?;
            let left = cluster.eventually(|| cluster.osctl_insecure("get configrevisions").documents())?;
            ensure!(left.is_empty(), "it still has {left:?}");
            Ok(())
        })
    })
}

fn nothing_changes(cluster: &Cluster) -> Result<()> {
    let state = || anyhow::Ok((cluster.osctl("get mc").json()?, cluster.osctl("config-history").run()?));
    let before = state()?;
    says(cluster.osctl("apply-config -f first.yaml"), &["Nothing has changed"])?;
    for client in [cluster.osctl(""), cluster.talosctl("")] {
        let patch = r#"{"machine":{"token":"abcdef.0123456789hushed","nodeLabels":{"zone":"a"}}}"#;
        let expected = ["+    zone: a", "token: \"****** (new)\"", "No service would restart"];
        let account = says(client.words("patch mc --dry-run -p").arg(patch), &expected)?;
        ensure!(!account.contains("hushed"), "a secret shows: {account}");
    }
    let mesh = r#"{"machine":{"network":{"kubespan":{"enabled":true}}}}"#;
    cluster.osctl("patch mc -p").arg(mesh).fails_with(&["machine.network.kubespan"])?;
    let argument = r#"{"machine":{"install":{"extraKernelArgs":["quiet"]}}}"#;
    cluster.osctl("patch mc --mode no-reboot -p").arg(argument).fails_with(&["needs a reboot"])?;
    ensure!(state()? == before, "the config or its history changed");
    Ok(())
}

fn staged(cluster: &Cluster) -> Result<()> {
    for name in ["one", "two"] {
        label(cluster.osctl(""), name).words("--mode staged").run()?;
    }
    label(cluster.osctl(""), "three").fails_with(&["a config is staged"])?;
    cluster.osctl("get mc").prints(&["persistent", "v1alpha1"])?;
    has(cluster, "v1alpha1", "one", false)?;
    has(cluster, "persistent", "one", true)?;
    // A name for the certificate puts it on trial, which osctl ends after the boot.
    let name = r#"{"machine":{"certSANs":["node.test"]}}"#;
    says(cluster.osctl("patch mc --mode reboot -p").arg(name), &["applied and confirmed"])?;
    has(cluster, "v1alpha1", "one", true).and(has(cluster, "v1alpha1", "two", true))
}

fn edits(cluster: &Cluster) -> Result<()> {
    let edit = |script: &str| {
        cluster.env.write("editor.sh", script)?;
        anyhow::Ok(cluster.osctl("edit mc").env("EDITOR", "sh editor.sh").env("TMPDIR", cluster.env.home()))
    };
    let kept = |refusal: String| {
        let path = refusal.split_once("Your edit is in ").and_then(|(_, rest)| rest.split_once(", which"));
        anyhow::Ok(fs::read_to_string(path.context("no file is named")?.0)?)
    };
    // The second round sees the refusal, and mends the slip.
    let mends = r#"if grep -q 'osctl: .*did you mean' "$1"; then sed -i s/nodeLabls/nodeLabels/ "$1"
        else sed -i 's/nodeLabels/nodeLabls/; s/one: set/edited: set/' "$1"; fi"#;
    edit(mends)?.run()?;
    has(cluster, "v1alpha1", "edited", true)?;
    let refusal = edit(r#"sed -i s/nodeLabels:/nodeLabls:/ "$1""#)?.fails_with(&["machine.nodeLabls"])?.stderr;
    expect_text(&kept(refusal)?, &["nodeLabls"])?;

    let overtaken = r#""$OSCTL" patch mc -p 'machine: {nodeLabels: {theirs: set}}'; sed -i s/edited:/mine:/ "$1""#;
    let refused = edit(overtaken)?.env("OSCTL", cluster.env.dist.join("osctl")).fails_with(&["someone else"])?;
    expect_text(&kept(refused.stderr)?, &["mine: set"])?;
    has(cluster, "v1alpha1", "theirs", true)?;

    let names = ["first", "second", "third"];
    let patches = names.map(|name| label(cluster.osctl(""), name)).map(|patch| std::thread::spawn(|| patch.run()));
    patches.into_iter().try_for_each(|patch| patch.join().ok().context("a thread panicked")?.map(drop))?;
    names.iter().try_for_each(|name| has(cluster, "v1alpha1", name, true))
}

pub fn only_what_changed_restarts(env: &Env) -> Result<()> {
    env.with_cluster(Sandbox, "", |cluster| {
        step("a dry run names the services that then restart", || {
            let patch = "{machine: {kubelet: {extraArgs: {v: 2}}}, cluster: {scheduler: {extraArgs: {v: 2}}}}";
            says(cluster.osctl("patch mc --dry-run -p").arg(patch), &[": kube-scheduler, kubelet."])?;
            let before = cluster.services()?;
            cluster.osctl("patch mc -p").arg(patch).run()?;
            cluster.eventually(|| {
                let after = cluster.services()?;
                let restarted = Vec::from_iter(before.keys().filter(|name| after.get(*name) != before.get(*name)));
                ensure!(restarted == ["kube-scheduler", "kubelet"], "these restarted: {restarted:?}");
                Ok(())
            })?;
            cluster.wait_until_healthy()
        })?;
        step("turning Kubernetes off stops its containers", || {
            let processes = cluster.sandbox_root()?.join("proc");
            let of_pods = || {
                let names =
                    fs::read_dir(&processes)?.flatten().flat_map(|it| fs::read_to_string(it.path().join("comm")));
                anyhow::Ok(Vec::from_iter(names.filter(|name| ["coredns", "pause"].contains(&name.trim()))))
            };
            ensure!(!of_pods()?.is_empty(), "no pod runs");
            cluster.osctl("patch mc -p").arg(WITHOUT_KUBERNETES).run()?;
            cluster.eventually(|| {
                let left = of_pods()?;
                ensure!(left.is_empty(), "these still run: {left:?}");
                Ok(())
            })
        })
    })
}

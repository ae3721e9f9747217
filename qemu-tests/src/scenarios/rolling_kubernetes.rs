//! `upgrade-k8s` on several nodes.

use std::fs;

use anyhow::{Result, ensure};

use super::availability::virtual_ip;
use super::kubernetes::{COMPONENTS, NEW, OLD};
use crate::harness::{Cluster, Env, Program, Provisioner, Writer, step};

/// Makes `NAME.tar`: the old image under the name that a config gives it.
fn rename_image(env: &Env, component: &str) -> Result<()> {
    let tar = |words: &str| Program::new("tar").at_home(&env.home()).words(words);
    let (index, registry) = (
        format!("{component}/index.json"),
        if component == "kubelet" { "ghcr.io/siderolabs" } else { "registry.k8s.io" },
    );
    fs::create_dir(env.home().join(component))?;
    tar(&format!("-C {component} -xf")).arg(env.tools.join(format!("{component}-{OLD}.tar"))).run()?;
    env.write(&index, env.read(&index)?.replace("corten.test", registry))?;
    tar(&format!("-C {component} -cf {component}.tar oci-layout index.json blobs")).run().map(drop)
}

fn start_old(cluster: &Cluster) -> Result<()> {
    COMPONENTS.into_iter().try_for_each(|component| rename_image(cluster.env, component))?;
    for node in &cluster.nodes {
        let (file, components) = match node.role.as_str() {
            "worker" => (cluster.file("worker.yaml"), &COMPONENTS[3..]),
            _ => (cluster.file("controlplane.yaml"), &COMPONENTS[..]),
        };
        fs::write(&file, fs::read_to_string(&file)?.replace(NEW, OLD))?;
        cluster.env.osctl(&format!("apply-config --insecure -n {} -f", node.address)).arg(file).run()?;
        for component in components {
            cluster.eventually(|| cluster.osctl_on(node, &format!("image import {component}.tar")).run())?;
        }
        // A worker gets its certificate from a control plane that is up.
        if node.name == cluster.node().name {
            cluster.osctl("bootstrap").run()?;
        }
    }
    cluster.command("create --reuse").words(&cluster.wait_timeout()).run().map(drop)
}

pub fn kubernetes_is_upgraded_node_by_node(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "--controlplanes 2 --workers 1 --vip --skip-config", |cluster| {
        step("the old version runs", || start_old(cluster))?;
        let upgrade = || cluster.osctl(&format!("upgrade-k8s --timeout 5m --to {NEW}"));
        step("no API server restarts while another is away", || {
            let second = &cluster.nodes[1];
            cluster.osctl_on(second, "service kube-apiserver stop").run()?;
            cluster.eventually(|| cluster.kubectl_on(second, "get --raw /readyz").fails_with(&["refused"]))?;
            upgrade().fails_with(&["needs the API server of", &second.name])?;
            cluster.kubectl_on(cluster.node(), "get --raw /version").prints(&[OLD])?;
            cluster.osctl_on(second, "service kube-apiserver start").run()?;
            cluster.wait_until_healthy()
        })?;
        let writer = Writer::start(cluster, &virtual_ip(cluster)?)?;
        let report = step("upgrade-k8s", || upgrade().succeed())?.stderr;
        println!("  the longest gap in the writes was {:.1?}", writer.finish()?.longest_gap);
        let done = report.lines().filter(|line| line.ends_with(&format!("runs {NEW}")));
        let order: Vec<_> = done.filter_map(|line| COMPONENTS.iter().position(|name| line.contains(name))).collect();
        ensure!(order == [0, 0, 1, 2, 1, 2, 3, 4, 3, 4, 3, 4], "the order was\n{report}");
        let kubelets = cluster.kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}").run()?;
        ensure!(kubelets.matches(NEW).count() == 3, "the kubelets are at {kubelets}");
        cluster
            .control_planes()
            .into_iter()
            .try_for_each(|node| cluster.kubectl_on(node, "get --raw /version").prints(&[NEW]))
    })
}

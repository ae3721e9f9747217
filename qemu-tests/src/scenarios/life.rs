//! One node's life, from a blank disk to a pod, through crashes and power cuts, to a clean end.

use anyhow::{Result, ensure};

use super::node_checks;
use crate::harness::{Cluster, Env, Provisioner, expect_text, step};

pub fn blank_machine_to_pod(env: &Env, provisioner: Provisioner) -> Result<()> {
    let is_vm = provisioner == Provisioner::Qemu;
    env.with_cluster(provisioner, if is_vm { "--iso" } else { "" }, |cluster| {
        step("the lone control plane takes pods", || {
            let taints = cluster.kubectl("get nodes -o jsonpath={.items[*].spec.taints}").run()?;
            ensure!(!taints.contains("control-plane"), "the node has the taints {taints}");
            Ok(())
        })?;
        step("a pod reaches a Service by its name", || run_pods(cluster))?;
        step("a privileged pod starts", || cluster.start_privileged_pod())?;
        step("add-ons find their host paths", || node_checks::host_paths(cluster))?;
        step("the cluster is locked down", || node_checks::security(cluster))?;
        if is_vm {
            step("the root is the installed one, verified", || node_checks::installed_root(cluster))?;
        } else {
            step("the node cannot change its host", || node_checks::confinement(cluster))?;
        }
        step("a second bootstrap is refused", || cluster.osctl("bootstrap").fails_with(&["already"]))?;
        step("killing machined restarts nothing", || cluster.kill_machined())?;
        for service in ["etcd", "kubelet"] {
            step(&format!("a killed {service} is restarted"), || cluster.kill_service(service))?;
        }
        if !is_vm {
            power_cut(cluster)?;
            step("the pod survives a reboot", || {
                comes_back_with(cluster, "rebooted", "true", || cluster.osctl("reboot").run().map(drop))
            })?;
        }
        step("the power button shuts down cleanly", || power_button(cluster))
    })
}

/// Apart from the test above, since an emulated node takes minutes to start Kubernetes again.
pub fn a_pod_outlives_a_power_cut(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Qemu, "--iso", |cluster| {
        run_pods(cluster)?;
        cluster.start_privileged_pod()?;
        power_cut(cluster)
    })
}

fn power_cut(cluster: &Cluster) -> Result<()> {
    step("the pod survives a power cut with its data", || {
        comes_back_with(cluster, "synced", "sync", || {
            cluster.power("kill")?;
            cluster.power("start")
        })
    })
}

/// Leaves the pods `web` and `client` running.
pub fn run_pods(cluster: &Cluster) -> Result<()> {
    cluster.import_busybox()?;
    cluster.start_web()?;
    cluster.start_pod("client", "echo the client has started")?;
    cluster.eventually(|| cluster.in_pod("web", "echo hello > /data/greeting").run())?;
    cluster.eventually(|| cluster.kubectl("logs client").prints(&["the client has started"]))?;
    cluster.eventually(|| cluster.fetch("greeting").prints(&["hello"]))
}

/// Writes a file in `web`, takes the node down and up with `outage`, and fetches the file again.
pub fn comes_back_with(cluster: &Cluster, file: &str, flush: &str, outage: impl FnOnce() -> Result<()>) -> Result<()> {
    let boot_id = || cluster.on_host("cat /host/proc/sys/kernel/random/boot_id").run();
    let content = format!("{file} {}", fastrand::u64(..));
    let boot = cluster.eventually(boot_id)?;
    cluster.eventually(|| cluster.in_pod("web", &format!("echo {content} > /data/{file}; {flush}")).run())?;
    outage()?;
    cluster.wait_until_healthy()?;
    cluster.eventually(|| cluster.fetch(file).prints(&[&content]))?;
    ensure!(cluster.eventually(boot_id)? != boot, "the node did not boot again");
    Ok(())
}

pub fn a_deleted_node_comes_back_with_a_working_network(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", deleted_node)
}

fn deleted_node(cluster: &Cluster) -> Result<()> {
    let subnet = || cluster.kubectl("get nodes -o jsonpath={.items[0].spec.podCIDR}").run();
    // The controller manager hands out the next subnet, as long as it remembers the last.
    let before = subnet()?;
    cluster.kubectl("delete nodes --all").run()?;
    cluster.eventually(|| {
        let now = subnet()?;
        ensure!(!now.is_empty() && now != before, "the Node has the subnet {now:?}");
        Ok(())
    })?;
    cluster.import_busybox()?;
    cluster.start_pod("later", "true")?;
    cluster.eventually(|| cluster.in_pod("later", "nslookup kubernetes.default.svc.cluster.local").run()).map(drop)
}

fn power_button(cluster: &Cluster) -> Result<()> {
    let node = cluster.node();
    let seen = node.console_text().len();
    cluster.power("stop")?;
    ensure!(cluster.show()?[0].state == "stopped", "the node is still on");
    let console = node.console_text();
    let last_words = console.get(seen..).unwrap_or(&console);
    if cluster.provisioner == Provisioner::Sandbox {
        return expect_text(last_words, &["init: powering off"]);
    }
    expect_text(last_words, &["reboot: Power down"])?;
    super::disks::expect_unmounted(&node.disks[0])
}

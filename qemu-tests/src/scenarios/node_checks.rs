//! What a privileged pod finds on a running node.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::harness::{Cluster, Provisioner};

/// Runs each script in the privileged pod. One `exec` serves for all, because each is slow under emulation.
fn expect_on_host(cluster: &Cluster, checks: &[(&str, &str)]) -> Result<()> {
    let script = checks.iter().map(|(claim, script)| format!("( {script} ) >&2 || echo \"not so: {claim}\"\n"));
    let finished = cluster.on_host(&script.collect::<String>()).succeed()?;
    ensure!(finished.stdout.is_empty(), "{}{}", finished.stdout, finished.stderr);
    Ok(())
}

pub fn host_paths(cluster: &Cluster) -> Result<()> {
    let mut checks = vec![
        ("/etc/cni/net.d is writable", "cd /host/etc/cni/net.d && touch probe && rm probe"),
        (
            "/opt/cni/bin is writable and runs programs",
            "cd /host/opt/cni/bin && cp /bin/busybox true && ./true && rm true",
        ),
        ("bpffs is mounted", "grep -q ' /sys/fs/bpf bpf ' /proc/1/mounts"),
        ("/lib/modules holds modules", "ls /host/lib/modules/*/modules.dep"),
        ("/run/udev exists", "test -d /host/run/udev"),
        ("there is a machine id", "grep -Eqx '[0-9a-f]{32}' /host/etc/machine-id"),
        ("os-release names Corten", "grep -Eqx 'ID=\"?corten\"?' /host/etc/os-release"),
        ("there is no shell", "test ! -e /host/bin/sh"),
        ("the root is read-only", "! touch /host/usr/probe"),
    ];
    if cluster.provisioner == Provisioner::Qemu {
        checks.push(("the modules are for the running kernel", "test -d /host/lib/modules/$(uname -r)"));
        checks.push(("udev knows the disk", "ls /host/run/udev/data/b8:0"));
    }
    expect_on_host(cluster, &checks)?;
    mounts_propagate(cluster)
}

/// A storage driver mounts a volume in its own container, and the kubelet must see it.
fn mounts_propagate(cluster: &Cluster) -> Result<()> {
    let mut driver = Cluster::privileged_pod("kube-system");
    driver["metadata"]["name"] = "driver".into();
    driver["spec"]["restartPolicy"] = "Never".into();
    driver["spec"]["volumes"][0]["hostPath"] = json!({ "path": "/var/lib/kubelet", "type": "Directory" });
    let container = &mut driver["spec"]["containers"][0];
    container["volumeMounts"][0]["mountPropagation"] = "Bidirectional".into();
    container["command"][2] = "mkdir /host/probe && mount -t tmpfs probe /host/probe".into();
    cluster.kubectl("create --validate=false -f -").input(&driver).run()?;
    let seen = "grep -q '^probe /var/lib/kubelet/probe ' /proc/$(pidof kubelet)/mounts";
    cluster.eventually(|| cluster.on_host(seen).run()).context("the kubelet does not see a pod's mount")?;
    cluster.kubectl("delete pod driver --namespace kube-system").run().map(drop)
}

pub fn security(cluster: &Cluster) -> Result<()> {
    let privileged = Cluster::privileged_pod("default");
    cluster.kubectl("create --validate=false -f -").input(&privileged).fails_with(&["PodSecurity", "baseline"])?;
    for user in ["--as=stranger", "--as=system:node:another --as-group=system:nodes"] {
        cluster.kubectl("get secrets").words(user).fails_with(&["Forbidden"])?;
    }
    cluster.kubectl("create secret generic probe --from-literal=key=kept-out-of-etcd").run()?;
    cluster.kubectl("create configmap probe --from-literal=key=plain-in-etcd").run()?;
    // The log is allocated far ahead of what it holds.
    let etcd = "head -c 16000000 $(find /host/var/lib/etcd -name '*.wal') | strings > /tmp/etcd";
    let user = |program: &str| format!("$(stat -c %u /proc/$(pidof {program}))");
    let users = ["apid", "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"].map(user).join(" ");
    let checks = [
        ("etcd's log can be searched", &*format!("{etcd} && grep -q plain-in-etcd /tmp/etcd")),
        ("secrets are encrypted at rest", "grep -q k8s:enc: /tmp/etcd && ! grep -q kept-out-of-etcd /tmp/etcd"),
        ("the audit log has the refusal", "grep -rq stranger /host/var/log/audit"),
        ("each service has its own user", &format!("test $(printf '%s\\n' 0 {users} | sort -u | wc -l) = 6")),
    ];
    expect_on_host(cluster, &checks)
}

pub fn installed_root(cluster: &Cluster) -> Result<()> {
    let checks = [
        ("the root is erofs on a mapped device", "grep -Eq '^/dev/(dm-|mapper/)[^ ]* / erofs ro' /proc/1/mounts"),
        ("it comes from the disk's first slot", "ls /sys/block/dm-*/slaves/sda2"),
        (
            "STATE and EPHEMERAL are on the disk",
            "test $(grep -Ec '^/dev/sda. /(var|system/state) ' /proc/1/mounts) = 2",
        ),
    ];
    expect_on_host(cluster, &checks)
}

/// Reads what confines the node. It does not try the host's limits.
pub fn confinement(cluster: &Cluster) -> Result<()> {
    // SYS_MODULE, SYS_RAWIO, SYS_BOOT and SYS_TIME.
    let dangerous = 1 << 16 | 1 << 17 | 1 << 22 | 1 << 25;
    let capabilities = format!("test $((0x$(awk '/CapBnd/ {{print $2}}' /proc/1/status) & {dangerous})) = 0");
    let checks = [
        ("the capabilities over the host are gone", capabilities.as_str()),
        ("/sys and /proc/sys are read-only", "test $(grep -Ec ' (/proc)?/sys [a-z]+ ro,' /proc/1/mounts) = 2"),
        ("/dev has no disk", "test -z \"$(find /host/dev -type b)\""),
        ("a listed device opens", "mknod /dev/probe-zero c 1 5 && head -c 1 /dev/probe-zero"),
        // The node's own root, which is harmless to read.
        (
            "any other does not",
            "mknod /dev/probe-root b $(awk '$5 == \"/\" {print $3}' /proc/1/mountinfo | tr : ' ') && \
             head -c 1 /dev/probe-root 2>&1 | grep 'not permitted'",
        ),
    ];
    expect_on_host(cluster, &checks)?;
    let mounts = std::fs::read_to_string("/proc/self/mountinfo")?;
    ensure!(!mounts.contains(&cluster.node().name), "a mount of the node reached the host:\n{mounts}");
    Ok(())
}

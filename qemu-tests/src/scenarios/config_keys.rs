//! Many config keys on one running node: what each does, what it restarts, and that removing it undoes it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use crate::harness::{Cluster, Env, Provisioner, expect_text, step};

/// None of these restarts a service.
const QUIET: &str = include_str!("config_keys/quiet.yaml");
const RESTARTING: &str = include_str!("config_keys/restarting.yaml");
const ALONE: &str = "
machine: {kubelet: {skipNodeRegistration: true}, pods: [{metadata: {name: alone}, spec: {hostNetwork: true, containers:
  [{name: a, image: 'corten.test/busybox:1', command: [sh, -c, 'echo ran > /out/alone; sleep 600'],
    volumeMounts: [{name: out, mountPath: /out}]}], volumes: [{name: out, hostPath: {path: /var/tmp/out}}]}}]}
";
const OWN_NETWORK: &str = "
machine: {kubelet: {registerWithFQDN: true}}
cluster: {network: {cni: {name: none}}, proxy: {disabled: true}, externalCloudProvider: {enabled: true}}
---
{apiVersion: v1alpha1, kind: HostnameConfig, auto: off, hostname: one.example.test}
";

/// The first line of each request that the web server got, and each record that the collector got.
type Heard = Arc<Mutex<String>>;

pub fn config_keys_take_effect_and_are_undone(env: &Env) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        cluster.import_busybox()?;
        let (heard, _stalled) = listen(cluster)?;
        let hear = |words: &[&str]| {
            let has = |text: &String| text.lines().any(|line| words.iter().all(|word| line.contains(word)));
            cluster.eventually(|| {
                heard.lock().is_ok_and(|text| has(&text)).then_some(()).with_context(|| format!("no {words:?}"))
            })
        };
        let (services, release) = (processes(cluster)?, cluster.read_file("/etc/os-release")?);
        let connections = cluster.read_file("/proc/sys/net/core/somaxconn")?;
        fs::write(cluster.sandbox_root()?.join("var/appended"), "first\n")?;

        step("keys that restart nothing", || {
            cluster.apply_patches(&[QUIET])?.run()?;
            host_settings(cluster, &release)?;
            manifests(cluster)?;
            hear(&[r#""talos-service":"etcd""#, r#""site":"test""#])?;
            cluster.eventually(|| expect_text(&cluster.node().console_text(), &["[kubelet] "]))?;
            restarted_are(cluster, &services, &[])
        })?;
        step("keys that restart their services", || {
            cluster.start_pod("before", "")?;
            let plain = confinement(cluster, "before")?;
            cluster.apply_patches(&[QUIET, RESTARTING])?.run()?;
            restarted_are(cluster, &services, &["containerd", "kube-apiserver", "kube-scheduler", "kubelet"])?;
            control_plane(cluster)?;
            containers(cluster, &plain)?;
            hear(&["GET http://manifests.test/proxied.yaml"])?;
            hear(&["CONNECT registry.test:443"])?;
            cluster.osctl("logs kubelet").prints(&["test-provider"])
        })?;
        step("a new machined undoes them", || {
            cluster.sandbox_kill_machined()?;
            let changed = cluster.eventually(|| cluster.wait_until_healthy().and_then(|()| processes(cluster)))?;
            cluster.eventually(|| cluster.apply_patches(&[])?.run())?;
            restarted_are(cluster, &changed, &["containerd", "kube-apiserver", "kube-scheduler", "kubelet"])?;
            cluster.wait_for_file("/proc/sys/net/core/somaxconn", Some(&connections))?;
            undone(cluster)
        })?;
        step("a kubelet without a Node runs static pods", || {
            cluster.apply_patches(&[ALONE])?.run()?;
            cluster.wait_for_file("/var/tmp/out/alone", Some("ran"))?;
            cluster.eventually(|| cluster.expect_ready())
        })?;
        step("a full name, a cloud provider, and no network of ours", || own_network(cluster))
    })
}

/// On the node's loopback: a web server that is also a proxy, a collector, and one that never reads.
fn listen(cluster: &Cluster) -> Result<(Heard, TcpListener)> {
    let network = File::open(cluster.sandbox_root()?.join("proc/1/ns/net"))?;
    let bind = move || {
        setns(network, CloneFlags::CLONE_NEWNET)?;
        let tcp = |port| TcpListener::bind(("127.0.0.1", port));
        anyhow::Ok((tcp(8080)?, UdpSocket::bind("127.0.0.1:5140")?, tcp(5141)?))
    };
    let (web, collector, stalled) = thread::spawn(bind).join().map_err(|_| anyhow!("binding panicked"))??;
    // The node sends all that it has logged at once.
    let _ = nix::sys::socket::setsockopt(&collector, nix::sys::socket::sockopt::RcvBufForce, &(16 << 20));
    let heard = Heard::default();
    let note = |heard: Heard| move |line: &str| heard.lock().iter_mut().for_each(|all| **all += &format!("{line}\n"));
    let (note_request, note_record) = (note(heard.clone()), note(heard.clone()));
    thread::spawn(move || {
        for mut stream in web.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            let request = head.first().cloned().unwrap_or_default();
            note_request(&request);
            let is_allowed = request.starts_with("GET") && head.iter().any(|line| line == "token: secret");
            let name = if request.contains("proxied") { "proxied" } else { "downloaded" };
            let body = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": name } });
            let _ =
                write!(stream, "HTTP/1.1 {} X\r\nConnection: close\r\n\r\n{body}", if is_allowed { 200 } else { 403 });
        }
    });
    thread::spawn(move || {
        let mut record = vec![0; 1 << 16];
        while let Ok(length) = collector.recv(&mut record) {
            note_record(&String::from_utf8_lossy(&record[..length]));
        }
    });
    Ok((heard, stalled))
}

fn processes(cluster: &Cluster) -> Result<BTreeMap<String, Option<u32>>> {
    Ok(cluster.services()?.into_iter().map(|(name, service)| (name, service.pid)).collect())
}

fn restarted_are(cluster: &Cluster, before: &BTreeMap<String, Option<u32>>, expected: &[&str]) -> Result<()> {
    cluster.eventually(|| {
        let services = cluster.services()?;
        let restarted: Vec<_> =
            services.iter().filter(|(name, it)| before.get(*name) != Some(&it.pid)).map(|it| it.0).collect();
        ensure!(restarted == expected, "{restarted:?} restarted");
        ensure!(services.values().all(|service| service.healthy), "the services are {services:?}");
        Ok(())
    })
}

fn of_service(cluster: &Cluster, name: &str, file: &str) -> Result<std::path::PathBuf> {
    let pid = processes(cluster)?.remove(name).flatten().with_context(|| format!("{name} is not running"))?;
    Ok(cluster.sandbox_root()?.join(format!("proc/{pid}/{file}")))
}

fn shows(cluster: &Cluster, words: &str, expected: &[&str]) -> Result<()> {
    cluster.eventually(|| cluster.kubectl(words).prints(expected))
}

fn host_settings(cluster: &Cluster, release: &str) -> Result<()> {
    cluster.wait_for_file("/var/appended", Some("first\nsecond"))?;
    cluster.wait_for_file("/etc/nfsmount.conf", Some("nfsvers=4.2"))?;
    cluster.wait_for_file("/proc/sys/net/core/somaxconn", Some("1234"))?;
    cluster.wait_for_file("/etc/os-release", Some(release))?;
    ensure!(cluster.sandbox_root()?.join("etc/nfsmount.conf").metadata()?.mode() & 0o777 == 0o640, "the mode is wrong");
    shows(cluster, "get pods --no-headers -l static=yes", &["fixed-", "Running"])?;
    shows(cluster, "get nodes -o jsonpath={.items[0].metadata}{.items[0].spec}", &[r#""rack":"a""#, r#""key":"slow""#])
}

fn manifests(cluster: &Cluster) -> Result<()> {
    shows(cluster, "get widgets.example.test --namespace made", &["first"])?;
    shows(cluster, "get configmaps", &["downloaded"])?;
    cluster.wait_for_condition("config-manifests", &["broken: ConfigMap Bad_Name"])?;
    // It was there before, and is not the config's.
    ensure!(!cluster.kubectl("get namespace kube-public --show-labels").run()?.contains("stale"), "it was taken over");
    cluster.apply_patches(&[&QUIET.replace("size: 1", "size: 2")])?.run()?;
    shows(cluster, "get widgets.example.test first --namespace made -o jsonpath={.size}", &["2"])
}

fn as_stranger(cluster: &Cluster) -> crate::harness::Program {
    let server = format!("--server https://{}:6443", cluster.node().address);
    cluster.env.tool("kubectl", "get --raw /api/v1/nodes --insecure-skip-tls-verify --token letmein").words(&server)
}

fn memory_limit(cluster: &Cluster) -> Result<String> {
    let read = |path| cluster.read_file(&format!("/sys/fs/cgroup/{path}"));
    read("system/kube-scheduler/memory.max").or_else(|_| read("memory/system/kube-scheduler/memory.limit_in_bytes"))
}

fn control_plane(cluster: &Cluster) -> Result<()> {
    // The token is in a file that only root may read, and only the config's authoriser lets its user in.
    cluster.eventually(|| as_stranger(cluster).prints(&["NodeList"]))?;
    let written = fs::write(of_service(cluster, "kube-apiserver", "root/etc/tokens/new")?, "");
    ensure!(
        written.is_err_and(|error| error.kind() == std::io::ErrorKind::ReadOnlyFilesystem),
        "the volume is writable"
    );
    ensure!(!cluster.sandbox_root()?.join("etc/tokens/tokens.csv").exists(), "the volume shows on the host");
    expect_text(&memory_limit(cluster)?, &["536870912"])?;
    let environment = |name| anyhow::Ok(fs::read_to_string(of_service(cluster, name, "environ")?)?);
    expect_text(&environment("kubelet")?, &["HTTPS_PROXY=", "NO_PROXY=localhost,", "10.96.0.0/12"])?;
    ensure!(!environment("kube-apiserver")?.contains("PROXY"), "the API server has a proxy");
    expect_text(&fs::read_to_string(of_service(cluster, "kubelet", "root/vendor/tokens.csv")?)?, &["letmein"])
}

/// What a container is kept from, which a base spec must not change.
fn confinement(cluster: &Cluster, pod: &str) -> Result<String> {
    let script = "grep -E 'Cap|NoNewPrivs' /proc/1/status; cut -d' ' -f2,3 /proc/mounts | sort; cat /proc/1/cmdline";
    cluster.eventually(|| cluster.in_pod(pod, script).run())
}

fn containers(cluster: &Cluster, plain: &str) -> Result<()> {
    cluster.start_pod("after", "")?;
    let based = confinement(cluster, "after")?;
    ensure!(based == plain, "a container had\n{plain}\nand now has\n{based}");
    // The token is on a mount that the kubelet makes in its own namespace.
    let script = "ulimit -n; cat /proc/sys/net/ipv4/ip_unprivileged_port_start; test -s /var/run/secrets/*/*/token";
    cluster.in_pod("after", script).prints(&["4321\n1024"])?;
    let pod = |name: &str, image: &str, more: Value| {
        let command = ["sh", "-c", "mkdir /made; true"];
        let containers = json!([{ "name": name, "image": image, "command": command }]);
        let mut pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": more });
        (pod["spec"]["containers"], pod["spec"]["restartPolicy"]) = (containers, json!("Never"));
        cluster.kubectl("create --validate=false -f -").input(&pod).run()
    };
    let profile = json!({ "seccompProfile": { "type": "Localhost", "localhostProfile": "profiles/no-mkdir.json" } });
    pod("confined", "corten.test/busybox:1", json!({ "schedulerName": "second", "securityContext": profile }))?;
    pod("pulled", "registry.test/absent:1", json!({}))?;
    shows(cluster, "logs confined", &["Operation not permitted"])?;
    // Without the proxy it would ask for the registry's address.
    shows(cluster, "get pod pulled", &["Pull"])?;
    cluster.kubectl("delete pod pulled --force").run().map(drop)
}

fn undone(cluster: &Cluster) -> Result<()> {
    cluster.wait_for_file("/var/appended", Some("first"))?;
    for path in ["/etc/nfsmount.conf", "/var/lib/tokens/tokens.csv", "/var/lib/kubelet/seccomp/profiles/no-mkdir.json"]
    {
        cluster.wait_for_file(path, None)?;
    }
    as_stranger(cluster).fails_with(&["logged in"])?;
    ensure!(!memory_limit(cluster)?.contains("536870912"), "the scheduler keeps its limit");
    ensure!(!of_service(cluster, "kubelet", "root/vendor")?.exists(), "the kubelet keeps its mount");
    cluster.kubectl("get configmaps").prints(&["downloaded", "proxied"])?;
    cluster.eventually(|| {
        let left =
            cluster.kubectl("get pods,nodes -o jsonpath={.items[*].metadata.labels}{.items[*].spec.taints}").run()?;
        ensure!(!["static", "rack", "slow"].iter().any(|word| left.contains(word)), "{left}");
        Ok(())
    })
}

fn own_network(cluster: &Cluster) -> Result<()> {
    cluster.apply_patches(&[OWN_NETWORK])?.run()?;
    shows(
        cluster,
        "get node one.example.test -o jsonpath={.spec.taints}",
        &["cloudprovider.kubernetes.io/uninitialized"],
    )?;
    cluster.eventually(|| {
        ensure!(!cluster.services()?.contains_key("kube-proxy"), "kube-proxy still runs");
        ensure!(
            fs::read_dir(cluster.sandbox_root()?.join("etc/cni/net.d"))?.count() == 0,
            "our network is still set up"
        );
        Ok(())
    })?;
    // As an add-on's DaemonSet would.
    let network = json!({ "cniVersion": "1.0.0", "name": "own", "plugins": [{ "type": "loopback" }] });
    fs::write(cluster.sandbox_root()?.join("etc/cni/net.d/05-own.conflist"), network.to_string())?;
    shows(cluster, "get node one.example.test", &[" Ready"])
}

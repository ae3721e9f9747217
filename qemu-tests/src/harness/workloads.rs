//! The pods that tests run, and what tests do through them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Cluster, Program};

const BUSYBOX: &str = "corten.test/busybox:1";

/// A shell as a container's first process ignores SIGTERM, and would hold up each shutdown.
const UNTIL_STOPPED: &str = "trap exit TERM; sleep 2147483647 & wait";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Service {
    pub pid: Option<u32>,
    pub restarts: u32,
    pub healthy: bool,
}

pub fn pod(namespace: &str, name: &str, script: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "namespace": namespace, "name": name, "labels": { "app": name } },
        "spec": {
            // An unedited config keeps other pods off its control plane.
            "tolerations": [{ "key": "node-role.kubernetes.io/control-plane", "operator": "Exists" }],
            "containers": [{
                "name": name,
                "image": BUSYBOX,
                "imagePullPolicy": "Never",
                "command": ["sh", "-c", format!("{script}\n{UNTIL_STOPPED}")],
            }],
        },
    })
}

impl Cluster<'_> {
    pub fn services(&self) -> Result<BTreeMap<String, Service>> {
        let documents = self.osctl("get services").within(Duration::from_secs(60)).documents()?;
        let entry = |mut service: Value| {
            let id = service["metadata"]["id"].as_str().context("a service has no id")?.to_owned();
            Ok((id, serde_json::from_value(service["spec"].take())?))
        };
        documents.into_iter().map(entry).collect()
    }

    pub fn import_busybox(&self) -> Result<()> {
        self.osctl("image import").arg(self.env.tools.join("busybox.tar")).run()?;
        self.osctl("image list").prints(&[BUSYBOX])
    }

    /// A namespace takes pods only once it has its service account, so this tries until it does.
    pub fn apply(&self, object: &Value) -> Result<()> {
        self.eventually(|| self.kubectl("apply --validate=false -f -").input(object).run().map(drop))
    }

    /// Starts a pod in the default namespace that runs `script` and then idles.
    pub fn start_pod(&self, name: &str, script: &str) -> Result<()> {
        self.apply(&pod("default", name, script))
    }

    /// Starts the pod `web`, which serves its volume `/data` as the Service `web`.
    pub fn start_web(&self) -> Result<()> {
        let mut web = pod("default", "web", "httpd -p 8080 -h /data");
        web["spec"]["volumes"] = json!([{ "name": "data", "emptyDir": {} }]);
        web["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "data", "mountPath": "/data" }]);
        self.apply(&web)?;
        self.apply(&json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": "web" },
            "spec": { "selector": { "app": "web" }, "ports": [{ "port": 80, "targetPort": 8080 }] },
        }))
    }

    /// A pod that sees the node's processes and network, and its root at `/host`.
    pub fn privileged_pod(namespace: &str) -> Value {
        let mut host = pod(namespace, "host", "");
        let spec = &mut host["spec"];
        spec["hostPID"] = true.into();
        spec["hostNetwork"] = true.into();
        spec["volumes"] = json!([{ "name": "root", "hostPath": { "path": "/" } }]);
        spec["containers"][0]["securityContext"] = json!({ "privileged": true });
        spec["containers"][0]["volumeMounts"] = json!([{ "name": "root", "mountPath": "/host" }]);
        host
    }

    pub fn start_privileged_pod(&self) -> Result<()> {
        self.apply(&Self::privileged_pod("kube-system"))?;
        self.eventually(|| self.on_host("true").run().map(drop))
    }

    pub fn in_pod(&self, name: &str, script: &str) -> Program {
        self.kubectl(&format!("exec {name} -- sh -ec")).arg(script).within(Duration::from_secs(120))
    }

    /// Runs a script in the privileged pod.
    pub fn on_host(&self, script: &str) -> Program {
        self.in_pod("--namespace kube-system host", script)
    }

    /// Fetches a file from `web` by its DNS name, as the pod `client`.
    pub fn fetch(&self, file: &str) -> Program {
        self.in_pod("client", &format!("timeout 20 wget -qO- http://web.default.svc.cluster.local/{file}"))
    }

    pub fn pid_of(&self, program: &str) -> Result<u32> {
        // Services such as kube-prism run machined's program too, with arguments.
        let machined = r#"for pid in $(pidof machined); do
            [ "$(tr -d '\0' < /proc/$pid/cmdline)" != /usr/bin/machined ] || echo $pid
        done"#;
        let find = if program == "machined" { machined.to_owned() } else { format!("pidof {program}") };
        self.eventually(|| Ok(self.on_host(&find).run()?.trim().parse()?))
    }

    /// Kills a process of the node, and waits until it is gone.
    pub fn kill(&self, pid: u32) -> Result<()> {
        // The victim may carry this very command, so the command's own failure means nothing.
        self.eventually(|| self.on_host(&format!("kill -KILL {pid} || true; test ! -e /proc/{pid}")).run().map(drop))
    }

    /// Kills a service, and waits until another process has taken its place.
    pub fn kill_service(&self, name: &str) -> Result<()> {
        let service = || self.services()?.remove(name).with_context(|| format!("there is no service {name}"));
        let before = self.eventually(service)?;
        self.kill(before.pid.with_context(|| format!("{name} is not running"))?)?;
        self.eventually(|| {
            let now = service()?;
            ensure!(now.healthy && now.pid != before.pid && now.restarts > before.restarts, "{name} is {now:?}");
            Ok(())
        })
    }

    /// Kills machined, and checks that its successor adopts every service and that no pod notices.
    pub fn kill_machined(&self) -> Result<()> {
        let (services, containers, machined) = (self.services()?, self.containers()?, self.pid_of("machined")?);
        self.kill(machined)?;
        self.wait_until_healthy()?;
        ensure!(self.pid_of("machined")? != machined, "machined was not killed");
        self.eventually(|| {
            let now = self.services()?;
            ensure!(now == services, "the services were {services:?} and are {now:?}");
            Ok(())
        })?;
        let now = self.containers()?;
        ensure!(now == containers, "the containers were\n{containers}\nand are\n{now}");
        Ok(())
    }

    /// The id and state of every container, and the process of `web`.
    pub fn containers(&self) -> Result<String> {
        let fields = "{.items[*].status.containerStatuses[*]['name','containerID','state']}";
        let statuses = self.kubectl(&format!("get pods --all-namespaces -o jsonpath={fields}")).run()?;
        // The status can lag. A process cannot.
        Ok(format!("{statuses}\nhttpd: {}", self.pid_of("httpd")?))
    }
}

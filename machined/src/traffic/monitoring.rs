//! Headless Services through which monitoring finds the components that are not pods.

use std::time::{Duration, Instant};

use corten_config::ControlPlane;
use serde_json::{Value, json};

use super::serving::Serving;
use crate::cluster::Member;
use crate::containers::Component;
use crate::etcd::{self, Leadership};
use crate::facts::ControlPlaneFacts;
use crate::kubernetes::{CONTROLLER_MANAGER_PORT, Client, SCHEDULER_PORT};
use crate::runtime::{Controller, Pass, Wiring};

/// Under the runtime's resync, which thus restores what was deleted.
const REWRITE_AFTER: Duration = Duration::from_secs(50);
const MANAGER: &str = "corten.dev";

/// Each component with the name and number of its port.
fn components(control_plane: &ControlPlane) -> [(&'static str, &'static str, u16); 3] {
    let urls = control_plane.etcd.extra_args.get("listen-metrics-urls");
    let metrics = urls.and_then(|urls| Some((urls.starts_with("https"), urls.rsplit_once(':')?.1.parse().ok()?)));
    let (is_https, etcd_port) = metrics.unwrap_or((true, etcd::CLIENT_PORT));
    [
        (etcd::SERVICE, if is_https { "https-metrics" } else { "http-metrics" }, etcd_port),
        (Component::ControllerManager.name(), "https-metrics", CONTROLLER_MANAGER_PORT),
        (Component::Scheduler.name(), "https-metrics", SCHEDULER_PORT),
    ]
}

/// With their paths. A control plane that is down stays listed, since monitoring is there to tell of that.
fn objects(node: &ControlPlaneFacts, is_ipv4: bool, members: &[&Member]) -> Vec<(String, Value)> {
    let allowed = &node.config().machine.kubelet.node_ip_subnets;
    let endpoint = |member: &&Member| {
        let mut of_family = member.addresses.iter().filter(|address| address.is_ipv4() == is_ipv4);
        let address = of_family.clone().find(|address| allowed.allows(**address)).or(of_family.next())?;
        Some(json!({ "addresses": [address], "nodeName": member.hostname, "conditions": { "ready": true } }))
    };
    let endpoints: Vec<_> = members.iter().filter_map(endpoint).collect();
    let pair = |(component, port_name, port): (&str, &str, u16)| {
        let name = format!("corten-{component}");
        let ports = json!([{ "name": port_name, "port": port, "protocol": "TCP" }]);
        let labels = json!({ "app.kubernetes.io/name": component, "app.kubernetes.io/managed-by": MANAGER });
        let metadata = json!({ "name": name, "namespace": "kube-system", "labels": labels });
        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": { "clusterIP": "None", "ports": ports },
        });
        let mut slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
            "addressType": if is_ipv4 { "IPv4" } else { "IPv6" }, "endpoints": endpoints, "ports": ports,
        });
        slice["metadata"]["labels"]["kubernetes.io/service-name"] = json!(name);
        slice["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"] = json!(MANAGER);
        [
            (format!("/api/v1/namespaces/kube-system/services/{name}"), service),
            (format!("/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices/{name}"), slice),
        ]
    };
    components(&node.control_plane).into_iter().flat_map(pair).collect()
}

#[derive(Default)]
pub struct MonitoringEndpoints {
    written: Option<(Vec<(String, Value)>, Instant)>,
}

impl Controller for MonitoringEndpoints {
    const NAME: &'static str = "monitoring-endpoints";

    fn wire(wiring: &Wiring) {
        wiring
            .input::<crate::machine_config::MachineConfig>()
            .input::<Serving>()
            .input::<Leadership>()
            .input::<Member>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let (Ok(node), Some(own), Some(leadership)) =
            (ControlPlaneFacts::gather(pass), Serving::address(pass), Leadership::held(pass))
        else {
            self.written = None;
            return Ok(());
        };
        let members = pass.list::<Member>();
        let members: Vec<_> = members.iter().map(|(_, member)| &**member).filter(|it| it.is_control_plane()).collect();
        let objects = objects(&node, own.is_ipv4(), &members);
        if self.written.as_ref().is_some_and(|(written, at)| *written == objects && at.elapsed() < REWRITE_AFTER) {
            return Ok(());
        }
        let write = async {
            let mut client = Client::connect(&node).await?;
            for (path, object) in &objects {
                client.apply(path, object).await?;
            }
            Ok(())
        };
        leadership.during(pass, write).await?;
        self.written = Some((objects, Instant::now()));
        Ok(())
    }
}

//! CoreDNS.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, ensure};
use corten_config::Cluster;
use serde_json::{Value, json};
use tokio::net::UdpSocket;

use super::client::Client;
use super::manifests::binding;
use crate::facts::NodeFacts;

const NAMESPACE: &str = "kube-system";
const NAME: &str = "coredns";
/// The most that CoreDNS takes.
const MAX_UPSTREAMS: usize = 15;

fn corefile(domain: &str, resolvers: &[IpAddr]) -> String {
    // A pod cannot reach the node's loopback, and CoreDNS refuses to start with an empty list.
    let reachable = resolvers.iter().filter(|resolver| !resolver.is_loopback()).take(MAX_UPSTREAMS);
    let upstreams: String = reachable.map(|resolver| format!(" {resolver}")).collect();
    // The others are for when the host DNS is down, or absent from the pod's node.
    let has_host_dns = resolvers.first() == Some(&crate::dns::FOR_PODS.into());
    let policy = if has_host_dns { " {\n        policy sequential\n    }" } else { "" };
    let forward = if upstreams.is_empty() { String::new() } else { format!("    forward .{upstreams}{policy}\n") };
    format!(
        ".:53 {{\n    errors\n    health\n    ready\n    prometheus :9153\n    \
         kubernetes {domain} in-addr.arpa ip6.arpa {{\n        pods insecure\n        \
         fallthrough in-addr.arpa ip6.arpa\n    }}\n{forward}    cache 30\n    reload\n    loadbalance\n}}\n"
    )
}

fn deployment(image: &str, labels: &Value) -> Value {
    let container = json!({
        "name": NAME,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["-conf", "/etc/coredns/Corefile"],
        "ports": [
            { "name": "dns", "containerPort": 53, "protocol": "UDP" },
            { "name": "dns-tcp", "containerPort": 53, "protocol": "TCP" },
            { "name": "metrics", "containerPort": 9153, "protocol": "TCP" },
        ],
        "resources": { "requests": { "cpu": "100m", "memory": "70Mi" }, "limits": { "memory": "170Mi" } },
        "volumeMounts": [{ "name": "config", "mountPath": "/etc/coredns", "readOnly": true }],
        "livenessProbe": { "httpGet": { "path": "/health", "port": 8080 }, "initialDelaySeconds": 60, "timeoutSeconds": 5, "failureThreshold": 5 },
        "readinessProbe": { "httpGet": { "path": "/ready", "port": 8181 }, "periodSeconds": 2, "timeoutSeconds": 5 },
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            // The upstream binary carries this capability and cannot be started without it.
            "capabilities": { "drop": ["ALL"], "add": ["NET_BIND_SERVICE"] },
        },
    });
    let spread = json!({ "weight": 100, "podAffinityTerm": { "labelSelector": { "matchLabels": labels }, "topologyKey": "kubernetes.io/hostname" } });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": { "name": NAME, "namespace": NAMESPACE, "labels": labels },
        "spec": {
            "selector": { "matchLabels": labels },
            "template": {
                "metadata": { "labels": labels },
                "spec": {
                    "serviceAccountName": NAME,
                    "priorityClassName": "system-cluster-critical",
                    "dnsPolicy": "Default",
                    "nodeSelector": { "kubernetes.io/os": "linux" },
                    "tolerations": [
                        { "key": "node-role.kubernetes.io/control-plane", "operator": "Exists", "effect": "NoSchedule" },
                        { "key": "CriticalAddonsOnly", "operator": "Exists" },
                    ],
                    "affinity": { "podAntiAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [spread] } },
                    "securityContext": { "runAsNonRoot": true, "runAsUser": 65532, "runAsGroup": 65532, "seccompProfile": { "type": "RuntimeDefault" } },
                    "containers": [container],
                    "volumes": [{ "name": "config", "configMap": { "name": NAME } }],
                },
            },
        },
    })
}

/// Each after those that it refers to.
pub fn objects(cluster: &Cluster, image: &str, resolvers: &[IpAddr]) -> Vec<Value> {
    let (labels, role) = (json!({ "k8s-app": "kube-dns" }), "system:coredns");
    let metadata = json!({ "name": NAME, "namespace": NAMESPACE });
    let addresses = cluster.dns_service_addresses();
    vec![
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata }),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "metadata": { "name": role },
            "rules": [
                { "apiGroups": [""], "resources": ["endpoints", "services", "pods", "namespaces"], "verbs": ["list", "watch"] },
                { "apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"] },
            ],
        }),
        binding(role, role, json!({ "kind": "ServiceAccount", "name": NAME, "namespace": NAMESPACE })),
        json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "Corefile": corefile(&cluster.dns_domain, resolvers) } }),
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": "kube-dns", "namespace": NAMESPACE, "labels": labels },
            "spec": {
                "selector": labels,
                "clusterIP": addresses.first(),
                "clusterIPs": addresses,
                "ipFamilyPolicy": if addresses.len() > 1 { "RequireDualStack" } else { "SingleStack" },
                "ports": [
                    { "name": "dns", "port": 53, "protocol": "UDP" },
                    { "name": "dns-tcp", "port": 53, "protocol": "TCP" },
                    { "name": "metrics", "port": 9153, "protocol": "TCP" },
                ],
            },
        }),
        deployment(image, &labels),
    ]
}

/// For a cluster of several nodes: the loss of one must not take its DNS along.
pub fn spread(objects: &mut [Value]) {
    for object in objects.iter_mut().filter(|object| object["kind"] == "Deployment") {
        let spec = &mut object["spec"];
        let apart = json!({ "labelSelector": spec["selector"], "topologyKey": "kubernetes.io/hostname" });
        spec["replicas"] = json!(2);
        // On two nodes a new pod has no place until an old one has gone.
        spec["strategy"] = json!({ "type": "RollingUpdate", "rollingUpdate": { "maxUnavailable": 1 } });
        spec["template"]["spec"]["affinity"] =
            json!({ "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [apart] } });
    }
}

/// Asks the DNS Service for the API server's name, which also proves the pod network and the proxy.
pub async fn check_cluster_dns(node: &NodeFacts) -> anyhow::Result<()> {
    let cluster = &node.config().cluster;
    let path = format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{NAME}");
    let deployment = Client::connect(node).await?.get(&path).await?.context("its Deployment does not exist yet")?;
    ensure!(deployment["status"]["readyReplicas"].as_u64() > Some(0), "no CoreDNS pod is ready");

    let server = *cluster.dns_service_addresses().first().context("no service subnet")?;
    // One question, with recursion desired.
    let mut query = vec![fastrand::u8(..), fastrand::u8(..), 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in format!("kubernetes.default.svc.{}", cluster.dns_domain).split_terminator('.') {
        query.push(u8::try_from(label.len())?);
        query.extend(label.bytes());
    }
    query.extend([0, 0, if server.is_ipv4() { 1 } else { 28 }, 0, 1]);

    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    let mut answer = [0; 512];
    let exchange = async {
        socket.connect((server, 53)).await?;
        socket.send(&query).await?;
        tokio::time::timeout(Duration::from_secs(1), socket.recv(&mut answer)).await?
    };
    exchange.await.with_context(|| format!("asking {server}"))?;
    ensure!(answer[..2] == query[..2] && answer[6..8] != [0, 0], "{server} does not know the kubernetes Service yet");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_resolvers_that_a_pod_can_reach_are_forwarded_to() {
        assert!(!corefile("cluster.local", &[Ipv4Addr::LOCALHOST.into()]).contains("forward"));
        let resolvers = [Ipv4Addr::LOCALHOST.into(), [192, 0, 2, 1].into(), [192, 0, 2, 2].into()];
        assert!(corefile("cluster.local", &resolvers).contains("\n    forward . 192.0.2.1 192.0.2.2\n"));
    }
}

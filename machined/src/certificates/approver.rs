//! Approves a kubelet's request for a serving certificate if every name in it is bound to that node.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use corten_pki::SigningRequest;
use serde_json::{Value, json};

use crate::cluster::Member;
use crate::etcd::Leadership;
use crate::facts::NodeFacts;
use crate::kubernetes::{Client, when_api_is_ready};
use crate::runtime::{Controller, Pass, Wiring};
use crate::services::ServiceStatus;
use crate::task::OwnedTask;

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const SELECTOR: &str = "fieldSelector=spec.signerName%3Dkubernetes.io%2Fkubelet-serving";
const NODES: &str = "system:nodes";
/// A kubelet with an ECDSA key leaves out the last.
const USAGES: [&str; 3] = ["server auth", "digital signature", "key encipherment"];

fn check<M: AsRef<Member>>(spec: &Value, member: impl FnOnce(&str) -> Option<M>) -> Result<()> {
    let texts = |key: &str| spec[key].as_array().into_iter().flatten().filter_map(Value::as_str).collect::<Vec<_>>();
    let user = spec["username"].as_str().unwrap_or_default();
    let name = user.strip_prefix("system:node:").filter(|_| texts("groups").contains(&NODES));
    let name = name.with_context(|| format!("{user:?} is not a kubelet"))?;
    let member = member(name).with_context(|| format!("{name:?} is not a member"))?;
    let usages = texts("usages");
    ensure!(usages.contains(&USAGES[0]) && usages.iter().all(|it| USAGES.contains(it)), "it asks for {usages:?}");

    let request = SigningRequest::from_pem(BASE64_STANDARD.decode(spec["request"].as_str().unwrap_or_default())?)?;
    ensure!(request.common_names == [user] && request.organizations == [NODES], "its subject is not that of {name}");
    ensure!(!request.sans.is_empty(), "it names no host and no address");
    request.sans.iter().try_for_each(|san| {
        ensure!(member.as_ref().owns(san), "{:?} does not belong to {name}", san.to_string());
        Ok(())
    })
}

#[derive(Default)]
pub struct Approver {
    watch: Option<OwnedTask>,
}

impl Controller for Approver {
    const NAME: &'static str = "kubelet-certificates";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<ServiceStatus>().input::<Leadership>().input::<Member>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        self.watch = None;
        let Some(node) = Leadership::held(pass).and_then(|_| when_api_is_ready(pass)) else { return Ok(()) };
        let mut client = Client::connect(&node).await?;
        let list = client.get(&format!("{REQUESTS}?{SELECTOR}")).await?.unwrap_or_default();
        for request in list["items"].as_array().into_iter().flatten() {
            let name = request["metadata"]["name"].as_str().unwrap_or_default();
            // A kubelet's have plain names. Any other could change the meaning of a URL.
            if !request["status"]["conditions"].is_null() || !corten_pki::is_dns_name(name) {
                continue;
            }
            // Not denied: a node's new address may be bound a moment later, or an admin may know better.
            if let Err(error) = check(&request["spec"], |node| pass.get::<Member>(node)) {
                pass.waiting(format!("an admin to decide on {name}: {error:#}"));
                continue;
            }
            let approval = json!({
                // The name could by now be that of another request.
                "metadata": { "resourceVersion": request["metadata"]["resourceVersion"] },
                "status": { "conditions": [{ "type": "Approved", "status": "True", "reason": "NamesAreTheNodes" }] },
            });
            let path = format!("{REQUESTS}/{name}/approval");
            if let Err(error) = client.merge(&path, &approval).await {
                pass.failed(name, error);
            }
        }
        let version = list["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let (changes, waker) = (format!("{REQUESTS}?{SELECTOR}&watch=true&resourceVersion={version}"), pass.waker());
        self.watch = Some(OwnedTask::spawn(async move {
            // The next pass lists again, and says what is wrong.
            let _ = client.events(&changes, |_, _| waker.wake()).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            waker.wake();
        }));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::sync::Arc;

    use super::*;

    const SUBJECT: &str = "/O=system:nodes/CN=system:node:one";

    fn spec(subject: &str, extensions: &[&str]) -> Value {
        let mut openssl = Command::new("openssl");
        openssl.args("req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /dev/null -subj".split(' '));
        let output = openssl.arg(subject).args(extensions.iter().flat_map(|it| ["-addext", it])).output().unwrap();
        json!({
            "username": "system:node:one",
            "groups": ["system:nodes", "system:authenticated"],
            "usages": ["digital signature", "server auth"],
            "request": BASE64_STANDARD.encode(output.stdout),
        })
    }

    fn verdict(spec: &Value) -> String {
        let one = json!({
            "nodeId": "", "hostname": "one", "machineType": "worker", "operatingSystem": "", "addresses": ["10.0.0.1"],
        });
        let member = |name: &str| (name == "one").then(|| Arc::new(serde_json::from_value::<Member>(one).unwrap()));
        check(spec, member).map_or_else(|error| error.to_string(), |()| "approved".to_owned())
    }

    #[test]
    fn only_a_nodes_own_names_are_approved() {
        let own = "subjectAltName=DNS:one,IP:10.0.0.1";
        for (subject, extensions, expected) in [
            (SUBJECT, &[own][..], "approved"),
            (SUBJECT, &["subjectAltName=DNS:one,IP:10.0.0.2"], "\"10.0.0.2\" does not belong to one"),
            (SUBJECT, &["subjectAltName=DNS:kubernetes.default"], "\"kubernetes.default\" does not belong to one"),
            (SUBJECT, &["subjectAltName=DNS:one,email:a@one"], "it asks for more than host names and addresses"),
            (SUBJECT, &["subjectAltName=DNS:one,URI:spiffe://one"], "it asks for more than host names and addresses"),
            (SUBJECT, &[own, "basicConstraints=CA:TRUE"], "it asks for more than host names and addresses"),
            (SUBJECT, &[], "it names no host and no address"),
            ("/O=system:nodes/CN=system:node:two", &[own], "its subject is not that of one"),
            ("/O=system:masters/O=system:nodes/CN=system:node:one", &[own], "its subject is not that of one"),
        ] {
            assert_eq!(verdict(&spec(subject, extensions)), expected);
        }
        for (key, value, expected) in [
            ("usages", json!(["server auth", "key encipherment", "digital signature"]), "approved"),
            ("usages", json!(["server auth", "client auth"]), "it asks for [\"server auth\", \"client auth\"]"),
            ("groups", json!(["system:authenticated"]), "\"system:node:one\" is not a kubelet"),
            ("username", json!("system:node:two"), "\"two\" is not a member"),
            ("request", json!("AAAA"), "not a PEM-encoded certificate request that its own key signed"),
        ] {
            let mut spec = spec(SUBJECT, &[own]);
            spec[key] = value;
            assert_eq!(verdict(&spec), expected);
        }
    }
}

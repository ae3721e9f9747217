//! Whether this node's API server may be sent traffic.

use std::net::SocketAddr;
use std::time::Duration;

use corten_node::accounts;
use serde::Serialize;
use tokio::sync::watch;

use super::readiness::{self, Health};
use crate::containers::Component;
use crate::facts::ControlPlaneFacts;
use crate::kubernetes::{Server, advertised_address, readiness_files};
use crate::lifecycle::PowerOperation;
use crate::runtime::{Controller, Definition, Pass, Resource, Store, Wiring};
use crate::services::{ServiceFolder, ServiceStatus, StopNotice};
use crate::task::OwnedTask;

pub const API_SERVER: &str = Component::ApiServer.name();
/// A busy server should keep its traffic. A node that is dead or cut off loses it through its leases, and sooner.
const CHECK_WITHIN: Duration = Duration::from_secs(5);

/// Exists while the API server is ready and not about to stop.
#[derive(PartialEq, Serialize)]
pub struct Serving {
    pub address: SocketAddr,
}

impl Resource for Serving {
    const DEFINITION: Definition = Definition::new("k8s", "ServingApiServers.k8s.corten.dev", "ServingApiServer")
        .columns(&[("Address", "{.address}")]);
}

impl Serving {
    const ID: &str = "local";

    pub fn address(store: &Store) -> Option<SocketAddr> {
        store.get::<Self>(Self::ID).map(|serving| serving.address)
    }
}

/// The supervisor asks a healthy service too seldom to steer traffic by.
struct Check {
    process: Option<i32>,
    failure: watch::Receiver<Option<String>>,
    _task: OwnedTask,
}

impl Check {
    fn start(pass: &Pass, node: &ControlPlaneFacts, process: Option<i32>) -> anyhow::Result<Self> {
        let server = Server::on_loopback(node.config().cluster.local_api_server_port);
        let files = readiness_files(&mut ServiceFolder::open("machined-readiness", accounts::ROOT)?, node)?;
        let ((report, failure), waker) = (watch::channel(None), pass.waker());
        let task = OwnedTask::spawn(async move {
            readiness::watch(&server, &files, CHECK_WITHIN, |health, reason| {
                report.send_replace((health == Health::Down).then(|| reason.to_owned()));
                waker.wake();
            })
            .await;
        });
        Ok(Self { process, failure, _task: task })
    }
}

#[derive(Default)]
pub struct ServingWatch {
    check: Option<Check>,
}

impl ServingWatch {
    fn address(&mut self, pass: &mut Pass) -> anyhow::Result<Option<SocketAddr>> {
        let is_leaving = PowerOperation::current(pass).is_some() || pass.get::<StopNotice>(API_SERVER).is_some();
        let status = pass.get::<ServiceStatus>(API_SERVER).filter(|status| status.healthy && !is_leaving);
        let (Ok(node), Some(status)) = (ControlPlaneFacts::gather(pass), status) else {
            self.check = None;
            return Ok(None);
        };
        if self.check.as_ref().is_none_or(|check| check.process != status.pid) {
            self.check = Some(Check::start(pass, &node, status.pid)?);
        }
        if let Some(reason) = self.check.as_ref().and_then(|check| check.failure.borrow().clone()) {
            pass.waiting(format!("the API server to be ready again: {reason}"));
            return Ok(None);
        }
        Ok(Some(SocketAddr::new(advertised_address(&node)?, node.config().cluster.local_api_server_port)))
    }
}

impl Controller for ServingWatch {
    const NAME: &'static str = "api-server-traffic";

    fn wire(wiring: &Wiring) {
        ControlPlaneFacts::wire(wiring).input::<ServiceStatus>().input::<StopNotice>().input::<PowerOperation>();
        wiring.output::<Serving>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let address = self.address(pass);
        let serving = address.as_ref().ok().copied().flatten();
        pass.replace_all(serving.map(|address| (Serving::ID.to_owned(), Serving { address })));
        address.map(drop)
    }
}

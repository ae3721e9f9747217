//! The few calls that machined makes to the Kubernetes API, as plain JSON.

use std::time::Duration;

use anyhow::Context;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::time::timeout;

use super::credentials::{Server, node_server, observer_files, own_files, own_server};
use crate::containers::Component;
use crate::facts::{NoFacts, NodeFacts};
use crate::http::{ClientFiles, Connection, Refusal, Request};
use crate::runtime::{Pass, Store};
use crate::services::is_ready;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);

/// A worker has no API server of its own to wait for, and finds out by calling.
pub fn may_call_api(store: &Store, node: &NodeFacts) -> bool {
    !node.is_control_plane() || is_ready(store, Component::ApiServer.name())
}

/// The node, if it may call the API. Otherwise the pass says what it waits for.
pub fn when_api_is_ready(pass: &mut Pass) -> Option<NodeFacts> {
    match NodeFacts::gather(pass) {
        Ok(node) if may_call_api(pass, &node) => return Some(node),
        Err(NoFacts::Off) => {}
        Err(NoFacts::Waiting(reason)) => pass.waiting(reason),
        Ok(_) => pass.waiting("the API server to be ready"),
    }
    None
}

pub struct Client(Connection);

impl Client {
    /// On a worker it reaches only the node's own Node and pods.
    pub async fn connect(node: &NodeFacts) -> anyhow::Result<Self> {
        Self::connect_as(&own_server(node), &own_files(node)?).await
    }

    /// For reading Nodes, Services and EndpointSlices on any node.
    pub async fn observer(node: &NodeFacts) -> anyhow::Result<Self> {
        Self::connect_as(&node_server(node), &observer_files(node)?).await
    }

    /// An observer at whichever of these answers first.
    pub async fn observer_of(node: &NodeFacts, servers: Vec<Server>) -> anyhow::Result<Self> {
        anyhow::ensure!(!servers.is_empty(), "it has no address");
        let (files, mut dials) = (observer_files(node)?, Vec::new());
        for server in &servers {
            dials.push(Box::pin(Self::connect_as(server, &files)));
        }
        Ok(futures_util::future::select_ok(dials).await?.0)
    }

    async fn connect_as(server: &Server, files: &ClientFiles) -> anyhow::Result<Self> {
        let connect = async { timeout(ANSWER_WITHIN, files.connect_to_host(&server.host, server.port)).await? };
        Ok(Self(connect.await.context("calling the API server")?))
    }

    async fn call(
        &mut self,
        method: Method,
        path: &str,
        body: Option<(&'static str, &Value)>,
    ) -> anyhow::Result<Value> {
        let body = body.map(|(media_type, body)| (media_type, body.to_string().into_bytes()));
        let request = Request { method, path: path.to_owned(), body };
        Ok(serde_json::from_slice(&timeout(ANSWER_WITHIN, self.0.fetch(request)).await??)?)
    }

    pub async fn get(&mut self, path: &str) -> anyhow::Result<Option<Value>> {
        match self.call(Method::GET, path, None).await {
            Err(error) if Refusal::is(&error, StatusCode::NOT_FOUND) => Ok(None),
            object => object.map(Some),
        }
    }

    /// Server-side apply, taking over the fields that it names.
    pub async fn apply(&mut self, path: &str, object: &Value) -> anyhow::Result<()> {
        let path = format!("{path}?fieldManager=corten&force=true");
        self.call(Method::PATCH, &path, Some(("application/apply-patch+yaml", object))).await.map(drop)
    }

    pub async fn merge(&mut self, path: &str, patch: &Value) -> anyhow::Result<()> {
        self.call(Method::PATCH, path, Some(("application/merge-patch+json", patch))).await.map(drop)
    }

    pub async fn create(&mut self, path: &str, object: &Value) -> anyhow::Result<()> {
        self.call(Method::POST, path, Some(("application/json", object))).await.map(drop)
    }

    pub async fn delete(&mut self, path: &str) -> anyhow::Result<()> {
        self.call(Method::DELETE, path, None).await.map(drop)
    }

    /// The first line of the server's metrics that starts so. There are megabytes of them.
    pub async fn metric(&mut self, start: &str) -> anyhow::Result<Option<String>> {
        let search = async {
            let (mut body, mut pending) = (self.0.stream(Request::get("/metrics")).await?, Vec::new());
            while let Some(frame) = body.frame().await {
                pending.extend_from_slice(&frame?.into_data().unwrap_or_default());
                let whole = pending.iter().rposition(|byte| *byte == b'\n').unwrap_or(0);
                let lines = String::from_utf8(pending.drain(..whole).collect())?;
                if let Some(line) = lines.lines().find(|line| line.starts_with(start)) {
                    return Ok(Some(line.to_owned()));
                }
            }
            Ok(None)
        };
        timeout(ANSWER_WITHIN, search).await?
    }

    /// Reports one object of a collection as it is now and after each change; `None` when it is absent.
    /// Returns when the server ends the watch.
    pub async fn watch(
        mut self,
        collection: &str,
        name: &str,
        mut report: impl FnMut(Option<&Value>),
    ) -> anyhow::Result<()> {
        let selection = format!("{collection}?fieldSelector=metadata.name%3D{name}");
        let list = self.call(Method::GET, &selection, None).await?;
        report(list["items"].get(0));
        let version = list["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let changes = format!("{selection}&watch=true&resourceVersion={version}");
        self.events(&changes, |kind, object| match kind {
            "ADDED" | "MODIFIED" => report(Some(object)),
            "DELETED" => report(None),
            _ => {}
        })
        .await
    }

    /// Reports the type and the object of each event of a watch, until the server ends it.
    pub async fn events(&mut self, path: &str, mut report: impl FnMut(&str, &Value)) -> anyhow::Result<()> {
        let mut body = self.0.stream(Request::get(path)).await?;
        let mut pending = Vec::new();
        while let Some(frame) = body.frame().await {
            pending.extend_from_slice(&frame?.into_data().unwrap_or_default());
            while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(pending.drain(..=end).as_slice())?;
                report(event["type"].as_str().unwrap_or_default(), &event["object"]);
            }
        }
        Ok(())
    }

    /// Reports each object, with only a few in memory at once, and returns the version of the list.
    pub async fn list_in_pages(&mut self, collection: &str, mut report: impl FnMut(&Value)) -> anyhow::Result<String> {
        let mut next = String::new();
        loop {
            let page = self.call(Method::GET, &format!("{collection}?limit=16&continue={next}"), None).await?;
            page["items"].as_array().into_iter().flatten().for_each(&mut report);
            let text = |key| page["metadata"][key].as_str().unwrap_or_default().to_owned();
            next = text("continue");
            if next.is_empty() {
                return Ok(text("resourceVersion"));
            }
        }
    }

    pub async fn check_readiness(&mut self) -> anyhow::Result<()> {
        timeout(ANSWER_WITHIN, self.0.fetch(Request::get("/readyz"))).await?.map(drop)
    }
}

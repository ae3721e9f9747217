//! The few calls that machined makes to its node's API server, as plain JSON.

use std::time::Duration;

use anyhow::Context;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::time::timeout;

use super::credentials::own_endpoint;
use crate::containers::Component;
use crate::facts::{NoFacts, NodeFacts};
use crate::http::{Connection, Refusal, Request};
use crate::runtime::Pass;
use crate::services::is_ready;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);

/// The node, if its API server is ready. Otherwise the pass says what it waits for.
pub fn when_api_is_ready(pass: &mut Pass) -> Option<NodeFacts> {
    match NodeFacts::gather(pass) {
        Ok(node) if is_ready(pass, Component::ApiServer.name()) => return Some(node),
        Err(NoFacts::Off) => {}
        _ => pass.waiting("the API server to be ready"),
    }
    None
}

pub struct Client(Connection);

impl Client {
    pub async fn connect(node: &NodeFacts) -> anyhow::Result<Self> {
        Ok(Self(timeout(ANSWER_WITHIN, own_endpoint(node)?.connect()).await?.context("calling the API server")?))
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
        let mut body = self.0.stream(Request::get(format!("{selection}&watch=true&resourceVersion={version}"))).await?;
        let mut pending = Vec::new();
        while let Some(frame) = body.frame().await {
            pending.extend_from_slice(&frame?.into_data().unwrap_or_default());
            while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(pending.drain(..=end).as_slice())?;
                match event["type"].as_str() {
                    Some("ADDED" | "MODIFIED") => report(Some(&event["object"])),
                    Some("DELETED") => report(None),
                    _ => return Ok(()),
                }
            }
        }
        Ok(())
    }
}

//! Asking a service whether it is ready.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Serialize;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::containers::Containerd;
use crate::http::{Endpoint, Request};

const ANSWER_WITHIN: Duration = Duration::from_secs(15);
const INTERVAL_WHEN_HEALTHY: Duration = Duration::from_secs(20);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Probe {
    /// The file exists.
    File(&'static str),
    /// The port on loopback takes connections.
    Tcp(u16),
    TcpAt(std::net::SocketAddr),
    Http {
        endpoint: Endpoint,
        path: &'static str,
    },
    ContainerRuntime,
}

impl Probe {
    async fn ask(&self) -> anyhow::Result<()> {
        match self {
            Self::File(path) => std::fs::metadata(path).map(drop).context(*path),
            Self::Tcp(port) => TcpStream::connect((Ipv4Addr::LOCALHOST, *port)).await.map(drop).context("connecting"),
            Self::TcpAt(address) => TcpStream::connect(address).await.map(drop).context("connecting"),
            Self::Http { endpoint, path } => endpoint.connect().await?.fetch(Request::get(*path)).await.map(drop),
            Self::ContainerRuntime => Containerd::connect().await?.check().await,
        }
    }

    pub async fn answer(&self) -> Result<(), String> {
        match timeout(ANSWER_WITHIN, self.ask()).await {
            Ok(answer) => answer.map_err(|error| format!("{error:#}")),
            Err(_) => Err(format!("no answer within {} s", ANSWER_WITHIN.as_secs())),
        }
    }

    /// Reports the first answer and each change.
    pub async fn monitor(&self, report: impl Fn(Result<(), String>)) -> ! {
        let (mut last, mut unhealthy_since) = (None, Instant::now());
        loop {
            let answer = self.answer().await;
            let interval = if answer.is_ok() {
                unhealthy_since = Instant::now() + INTERVAL_WHEN_HEALTHY;
                INTERVAL_WHEN_HEALTHY
            } else {
                // Readiness is seen at most 3% late, on a fast machine and on a slow one.
                (unhealthy_since.elapsed() / 32).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
            };
            if last.replace(answer.clone()).as_ref() != Some(&answer) {
                report(answer);
            }
            sleep(interval).await;
        }
    }
}

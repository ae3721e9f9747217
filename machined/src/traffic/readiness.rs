//! Asking an API server again and again whether it is ready, over one connection.

use std::time::Duration;

use anyhow::anyhow;
use tokio::time::{sleep, timeout};

use crate::http::{ClientFiles, Connection, Request};
use crate::kubernetes::Server;

const INTERVAL: Duration = Duration::from_secs(2);
/// Until the second opinion after a failed check.
const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// It has not been asked yet, or has failed one check, as every server may while etcd elects a leader.
    #[default]
    Doubtful,
    Down,
}

impl Health {
    fn after(self, has_passed: bool) -> Self {
        match self {
            _ if has_passed => Self::Ready,
            Self::Ready => Self::Doubtful,
            _ => Self::Down,
        }
    }
}

async fn ask(server: &Server, files: &ClientFiles, open: Option<Connection>) -> anyhow::Result<Connection> {
    let mut connection = match open {
        Some(connection) => connection,
        // The proxy's clients expect this name, so a server without it in its certificate is of no use.
        None => files.connect_expecting(&server.host, server.port, "127.0.0.1").await?,
    };
    connection.fetch(Request::get("/readyz")).await?;
    Ok(connection)
}

/// Reports each change, with the reason for a failure.
pub async fn watch(server: &Server, files: &ClientFiles, patience: Duration, report: impl Fn(Health, &str)) {
    let (mut health, mut open) = (Health::default(), None);
    loop {
        let answer = timeout(patience, ask(server, files, open.take())).await;
        let answer = answer.unwrap_or_else(|_| Err(anyhow!("no answer within {} s", patience.as_secs())));
        let now = health.after(answer.is_ok());
        if std::mem::replace(&mut health, now) != now {
            report(now, &answer.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default());
        }
        open = answer.ok();
        sleep(if health == Health::Doubtful { RETRY_AFTER } else { INTERVAL }).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ready_server_is_down_after_two_failures_in_a_row_and_back_after_one_success() {
        let after = |checks: &[bool]| checks.iter().fold(Health::Ready, |health, passed| health.after(*passed));
        assert_eq!(after(&[false, true, false]), Health::Doubtful);
        assert_eq!(after(&[false, false]), Health::Down);
        assert_eq!(after(&[false, false, false, true]), Health::Ready);
    }
}

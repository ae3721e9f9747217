//! Reaching a node again after a change that could have cut it off, so that it keeps the change.

use std::time::Duration;

use anyhow::{Result, anyhow};
use corten_api::corten::ConfirmRequest;
use corten_api::machine::ApplyConfiguration;
use corten_api::machine::apply_configuration_request::Mode;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tonic::Code;

use super::client;
use crate::connection::{Connection, Node};
use crate::error;
use crate::progress::Progress;

/// After the node's deadline, for it to come back and say why it reverted.
const RETURN_TIME: Duration = Duration::from_mins(1);
const REBOOT_TIME: Duration = Duration::from_mins(15);
/// A try that meets the change hangs, so new ones start beside it: at first often, and in the end this seldom.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LAST_PAUSE: Duration = Duration::from_secs(1);
const TRY_TIME: Duration = Duration::from_secs(20);
const MAX_NEW_ADDRESSES: usize = 8;

async fn call(connection: &Connection, trial: &str) -> Result<()> {
    let mut request = tonic::Request::new(ConfirmRequest { trial: trial.to_owned() });
    // A node that forwards the call must not use a connection from before the change either.
    request
        .metadata_mut()
        .insert(corten_api::FRESH_CONNECTION_HEADER, tonic::metadata::MetadataValue::from_static("1"));
    client(connection).confirm(request).await?;
    Ok(())
}

/// Returns the account of a config that stays.
pub async fn confirm(
    node: &Node,
    used: &Connection,
    reply: &ApplyConfiguration,
    timeout: Duration,
    progress: &Progress,
) -> Result<String> {
    let reboots = reply.mode() == Mode::Reboot;
    progress.waiting(if reboots {
        "rebooting, then confirming the config"
    } else {
        "reconnecting to confirm the config"
    });
    let addresses = reply.new_addresses.iter().filter_map(|address| address.parse().ok()).take(MAX_NEW_ADDRESSES);
    let ways: Vec<_> = [node.clone()].into_iter().chain(addresses.flat_map(|address| node.moved_to(address))).collect();

    let mut tries: FuturesUnordered<LocalBoxFuture<(&Node, Result<()>)>> = FuturesUnordered::new();
    // It confirms nothing, but tells the node that its reply has arrived.
    tries.push(call(used, &reply.trial).map(|outcome| (node, outcome)).boxed_local());
    let mut limit = std::pin::pin!(sleep(timeout + if reboots { REBOOT_TIME + timeout } else { RETURN_TIME }));
    let (mut pause, mut next_round) = (FIRST_PAUSE, interval(LAST_PAUSE));
    next_round.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last_failure = "it does not answer".to_owned();
    loop {
        // Cancel safety: the tries live on in `tries`, and the timers keep their deadlines.
        tokio::select! {
            _ = next_round.tick() => {
                for way in &ways {
                    let attempt = async move { call(&way.connect().await?, &reply.trial).await };
                    let attempt = tokio::time::timeout(TRY_TIME, attempt);
                    let attempt = attempt.map(move |it| (way, it.unwrap_or_else(|_| Err(anyhow!("it does not answer")))));
                    tries.push(attempt.boxed_local());
                }
                next_round.reset_after(pause);
                pause = (pause * 3 / 2).min(LAST_PAUSE);
            }
            Some((way, outcome)) = tries.next() => match outcome {
                Ok(()) if way.name == node.name => return Ok("The config is applied and confirmed.".to_owned()),
                Ok(()) => return Ok(format!("The config is applied, and confirmed at the new address {}.", way.name)),
                Err(failure) if way.name != node.name => drop(failure),
                Err(failure) if error::code(&failure) == Some(Code::FailedPrecondition) => return Err(failure),
                Err(failure) => last_failure = error::describe(&failure),
            },
            () = &mut limit => {
                return Err(anyhow!(
                    "the config could not be confirmed, so the node reverts it; see `osctl config-history list`: \
                     {last_failure}"
                ));
            }
        }
    }
}

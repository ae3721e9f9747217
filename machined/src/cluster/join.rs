//! A node in maintenance mode exchanges a token for its config.

use anyhow::{Context, Result};
use corten_api::corten::RedeemRequest;
use corten_config::Patch;
use corten_pki::Identity;
use futures_util::future::join_all;
use tokio::sync::OnceCell;

use super::Refused;
use super::reach::{Caller, Client, resolve};
use super::token_text::TokenText;

/// By this key a control plane tells that the same node is asking again.
static KEY: OnceCell<Identity> = OnceCell::const_new();

/// `apply` takes a config and whether this is a dry run. It first gets one with throw-away secrets, so that
/// whatever this node refuses costs the token no use.
pub async fn join<T, F: Future<Output = Result<T>>>(
    token: &str,
    patches: &[String],
    dry_run: bool,
    apply: impl Fn(String, bool) -> F,
) -> Result<T> {
    let token = TokenText::parse(token)?;
    let invalid = |errors| Refused(format!("a patch does not fit:\n{errors}"));
    let patches: Vec<_> =
        patches.iter().map(|it| Patch::parse(it.as_bytes())).collect::<Result<_, _>>().map_err(invalid)?;
    let caller = Caller {
        trusted: vec![token.ca.clone()],
        key: KEY.get_or_try_init(async || Identity::self_signed(&[])).await?.clone(),
        on_other_ca: "its CA is not the token's: the token is from another cluster, or from before the CA was rotated; \
                      make a new one with `osctl token create`",
    };
    let found = join_all(token.hosts.iter().map(|host| resolve(host))).await;
    let addresses: Vec<_> = found.into_iter().flatten().flatten().collect();
    let fetch = async |addresses, rehearsal| {
        let request = &RedeemRequest { id: token.id.clone(), secret: token.secret.expose().to_owned(), rehearsal };
        let call = |mut client: Client| async move { client.redeem(request.clone()).await };
        let (address, reply) = caller.ask(addresses, call, |_| true).await.context("asking for a config")?;
        anyhow::Ok((address, corten_config::patch(reply.config.as_bytes(), &patches).map_err(invalid)?))
    };
    let (address, rehearsal) = fetch(addresses, true).await?;
    let rehearsed = apply(rehearsal, true).await.context("the token is not used")?;
    if dry_run {
        return Ok(rehearsed);
    }
    let (_, config) = fetch(vec![address], false).await?;
    apply(config, false).await.context("this node may use the token again until it reboots")
}

//! Join tokens on a control plane. Only the hash of each secret is stored.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use corten_config::{MachineType, SecretsBundle};
use corten_pki::{Secret, random_bytes};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Refused;
use super::control_plane::known_members;
use super::ledger::{Entry, Ledger};
use super::token_text::TokenText;
use crate::facts::own_names;
use crate::kubernetes::Server;
use crate::machine_config::MachineConfig;
use crate::runtime::Store;

const MAX_TOKENS: usize = 1000;
const MAX_USES: u32 = 1000;
/// So long after its expiry a token is still listed, and still refused with the true cause.
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);
/// etcd limits the size of a transaction.
const PURGED_AT_ONCE: usize = 64;

struct Limits {
    lifetime: Duration,
    longest: Duration,
    uses: u32,
}

/// A control plane's token yields every key of the cluster.
fn limits(role: MachineType) -> Limits {
    match role {
        MachineType::ControlPlane => {
            Limits { lifetime: Duration::from_mins(15), longest: Duration::from_hours(24), uses: 1 }
        }
        MachineType::Worker => {
            Limits { lifetime: Duration::from_hours(24), longest: Duration::from_hours(8760), uses: 100 }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Use {
    /// The fingerprint of the key that asked.
    pub key: String,
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    sha256: String,
    pub role: MachineType,
    pub expires: Timestamp,
    pub uses: u32,
    pub used_by: Vec<Use>,
    revoked: bool,
    pub created_by: String,
}

impl Entry for Token {
    const TABLE: &'static str = "tokens";
}

pub type Tokens = BTreeMap<String, Token>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Valid,
    Revoked,
    Expired,
    Spent,
}

impl Token {
    pub fn state(&self, now: Timestamp) -> State {
        match () {
            () if self.revoked => State::Revoked,
            () if now >= self.expires => State::Expired,
            () if self.used_by.len() >= self.uses as usize => State::Spent,
            () => State::Valid,
        }
    }
}

fn hash(secret: &Secret) -> String {
    hex::encode(Sha256::digest(secret.expose()))
}

/// A node whose reply was lost, or whose disk failed, may ask again without spending another use.
fn spend(tokens: &mut Tokens, id: &str, secret: &Secret, user: &Use, now: Timestamp) -> Result<MachineType, Refused> {
    let refuse = |cause: &str| Refused(format!("the token {cause}; make a new one with `osctl token create`"));
    let token = tokens.get_mut(id).filter(|token| Secret::new(&token.sha256) == Secret::new(hash(secret)));
    let token = token.ok_or_else(|| refuse("is unknown to the cluster"))?;
    let is_repeat = token.used_by.iter().any(|earlier| earlier.key == user.key);
    match token.state(now) {
        State::Revoked => Err(refuse("is revoked")),
        State::Expired => Err(refuse(&format!("expired at {}", token.expires))),
        State::Spent | State::Valid if is_repeat => Ok(token.role),
        State::Spent => Err(refuse("is spent")),
        State::Valid => {
            token.used_by.push(user.clone());
            Ok(token.role)
        }
    }
}

/// Returns its id, its record, and the token itself.
pub async fn create(
    store: &Store,
    role: MachineType,
    lifetime: Option<Duration>,
    uses: Option<u32>,
    created_by: String,
) -> Result<(String, Token, Secret)> {
    let (limits, now) = (limits(role), Timestamp::now());
    let (lifetime, uses) = (lifetime.unwrap_or(limits.lifetime), uses.unwrap_or(limits.uses));
    if lifetime > limits.longest || uses > MAX_USES {
        let (role, hours) = (role.as_str(), limits.longest.as_secs() / 3600);
        return Err(Refused(format!("a {role} token lasts at most {hours}h, for at most {MAX_USES} uses")).into());
    }
    let ledger = Ledger::open(store).await?;
    let config = &MachineConfig::active(store).context("the node has no config")?.config;
    let members = known_members(store, config)?;
    let control_planes = members.values().filter(|member| member.is_control_plane());
    let mut hosts: Vec<_> =
        control_planes.flat_map(|it| it.addresses.iter().take(2).map(ToString::to_string)).collect();
    hosts.extend(Some(Server::at_endpoint(&config.cluster).host).filter(|host| !hosts.contains(host)));
    let (id, secret) = (hex::encode(random_bytes::<6>()?), Secret::new(hex::encode(random_bytes::<16>()?)));
    let expires = Timestamp::from_second(now.checked_add(lifetime)?.as_second() + 1)?;
    let token = Token { sha256: hash(&secret), role, expires, uses, used_by: Vec::new(), revoked: false, created_by };

    let add = |tokens: &mut Tokens| {
        let is_old = |_: &String, token: &mut Token| now.duration_since(token.expires) > KEPT_FOR;
        tokens.extract_if(.., is_old).take(PURGED_AT_ONCE).for_each(drop);
        if tokens.len() >= MAX_TOKENS {
            return Err(Refused(format!("the cluster has {MAX_TOKENS} tokens; each goes a week after it expires")));
        }
        tokens.insert(id.clone(), token.clone());
        Ok(())
    };
    ledger.update(add).await?;
    Ok((id.clone(), token, TokenText { id, secret, hosts, ca: config.machine.ca.clone() }.encode()))
}

pub async fn list(store: &Store) -> Result<Tokens> {
    Ledger::open(store).await?.read().await
}

pub async fn revoke(store: &Store, id: &str) -> Result<Token> {
    let revoke = |tokens: &mut Tokens| {
        let token =
            tokens.get_mut(id).ok_or_else(|| Refused("no token has this id; see `osctl token list`".to_owned()))?;
        token.revoked = true;
        Ok(token.clone())
    };
    Ledger::open(store).await?.update(revoke).await
}

/// The config that the token stands for. A rehearsal spends nothing, and gives no secret.
pub async fn redeem(store: &Store, id: &str, secret: &Secret, user: Use, is_rehearsal: bool) -> Result<String> {
    let (ledger, now) = (Ledger::open(store).await?, Timestamp::now());
    let role = spend(&mut ledger.read().await?, id, secret, &user, now)?;
    let text = MachineConfig::active(store).context("the node has no config")?.documents.join();
    let own = own_names(store);
    let config = tokio::task::spawn_blocking(move || {
        let stand_ins = is_rehearsal.then(|| SecretsBundle::generate(SystemTime::now())).transpose()?;
        anyhow::Ok(corten_config::for_another_node(&text, role, &own, stand_ins.as_ref())?)
    });
    let config = config.await??;
    if !is_rehearsal {
        ledger.update(|tokens| spend(tokens, id, secret, &user, now)).await?;
        tracing::info!("gave {} a {} config for the token {id}", user.address, role.as_str());
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_serves_its_number_of_nodes_until_it_expires_or_is_revoked() {
        // As it is stored. The hash is that of `secret`.
        let stored = serde_json::json!({ "id": {
            "sha256": "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b",
            "role": "worker", "expires": "1970-01-01T00:01:00Z", "uses": 2, "usedBy": [], "revoked": false, "createdBy": "",
        } });
        let mut tokens: Tokens = serde_json::from_value(stored).unwrap();
        let attempt = |tokens: &mut Tokens, secret: &str, key: &str, second| {
            let (user, before) = (Use { key: key.to_owned(), address: [10, 0, 0, 1].into() }, tokens.clone());
            let outcome = spend(tokens, "id", &Secret::new(secret), &user, Timestamp::from_second(second).unwrap());
            assert!(outcome.is_ok() || *tokens == before);
            outcome.map_or_else(|refusal| refusal.0, |role| role.as_str().to_owned())
        };
        assert!(attempt(&mut tokens, "guess", "a", 0).contains("unknown"));
        assert!(attempt(&mut tokens, "secret", "a", 60).contains("expired at 1970-01-01T00:01:00Z"));
        assert_eq!(["a", "a", "b", "a"].map(|key| attempt(&mut tokens, "secret", key, 59)), ["worker"; 4]);
        assert!(attempt(&mut tokens, "secret", "c", 0).contains("spent"));
        tokens.get_mut("id").unwrap().revoked = true;
        assert!(attempt(&mut tokens, "secret", "a", 0).contains("revoked"));
    }
}

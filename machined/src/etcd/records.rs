//! What Corten keeps in etcd: JSON values with a format version, under `/corten/v1/`.
//!
//! Every key here is given without that prefix.

use anyhow::{Context, ensure};
use etcd_client::{Compare, CompareOp, GetOptions, KeyValue, Txn, TxnOp, WatchOptions, WatchStream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Leadership;
use super::client::{Client, call, etcd_says};

const PREFIX: &str = "/corten/v1/";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    value: T,
}

pub fn full_key(key: &str) -> String {
    format!("{PREFIX}{key}")
}

pub fn encode(value: &impl Serialize) -> anyhow::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Envelope { format: FORMAT, value })?)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    let Envelope::<serde_json::Value> { format, value } = serde_json::from_slice(bytes)?;
    ensure!(format == FORMAT, "it has format {format}, from a later release");
    Ok(serde_json::from_value(value)?)
}

pub struct Record<T> {
    pub key: String,
    pub value: T,
    /// Of its last change.
    pub revision: i64,
}

impl<T: DeserializeOwned> Record<T> {
    pub fn read(stored: &KeyValue) -> anyhow::Result<Self> {
        let key = String::from_utf8_lossy(stored.key());
        let value = decode(stored.value()).with_context(|| format!("reading {key} in etcd"))?;
        Ok(Self { key: key.strip_prefix(PREFIX).unwrap_or(&key).to_owned(), value, revision: stored.mod_revision() })
    }
}

/// Writes that happen together, and only if every condition holds.
#[derive(Default)]
pub struct Change {
    conditions: Vec<Compare>,
    writes: Vec<TxnOp>,
}

impl Change {
    /// Holds for as long as this term of the leader lasts.
    pub fn as_leader(leadership: &Leadership) -> Self {
        Self::default().if_unchanged(Leadership::KEY, leadership.revision)
    }

    /// `revision` is that of the [`Record`], or 0 for a key that must not exist.
    pub fn if_unchanged(mut self, key: &str, revision: i64) -> Self {
        self.conditions.push(Compare::mod_revision(full_key(key), CompareOp::Equal, revision));
        self
    }

    pub fn put(self, key: &str, value: &impl Serialize) -> anyhow::Result<Self> {
        self.put_leased(key, value, 0)
    }

    /// The key goes when the lease ends.
    pub fn put_leased(mut self, key: &str, value: &impl Serialize, lease: i64) -> anyhow::Result<Self> {
        let options = etcd_client::PutOptions::new().with_lease(lease);
        self.writes.push(TxnOp::put(full_key(key), encode(value)?, Some(options)));
        Ok(self)
    }

    pub fn delete(mut self, key: &str) -> Self {
        self.writes.push(TxnOp::delete(full_key(key), None));
        self
    }
}

/// Tells when keys change.
pub struct Watch(WatchStream);

impl Watch {
    /// Fails when the connection ends.
    pub async fn changed(&mut self) -> anyhow::Result<()> {
        loop {
            let reply = self.0.message().await.map_err(etcd_says)?;
            if !reply.filter(|reply| !reply.canceled()).context("etcd ended the watch")?.events().is_empty() {
                return Ok(());
            }
        }
    }
}

impl Client {
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> anyhow::Result<Option<Record<T>>> {
        call(self.raw().get(full_key(key), None)).await?.kvs().first().map(Record::read).transpose()
    }

    /// In order of key.
    pub async fn list<T: DeserializeOwned>(&self, prefix: &str) -> anyhow::Result<Vec<Record<T>>> {
        let found = call(self.raw().get(full_key(prefix), Some(GetOptions::new().with_prefix()))).await?;
        found.kvs().iter().map(Record::read).collect()
    }

    pub async fn put(&self, key: &str, value: &(impl Serialize + Sync)) -> anyhow::Result<()> {
        self.commit(Change::default().put(key, value)?).await.map(drop)
    }

    /// The revision of the writes, or `None` if a condition did not hold.
    pub async fn commit(&self, change: Change) -> anyhow::Result<Option<i64>> {
        let reply = call(self.raw().txn(Txn::new().when(change.conditions).and_then(change.writes))).await?;
        Ok(reply.header().filter(|_| reply.succeeded()).map(|header| header.revision()))
    }

    /// Start it before reading the keys, and no change is missed.
    pub async fn watch(&self, prefix: &str) -> anyhow::Result<Watch> {
        let mut stream = call(self.raw().watch(full_key(prefix), Some(WatchOptions::new().with_prefix()))).await?;
        // The first reply says that the watch is in place.
        call(stream.message()).await?;
        Ok(Watch(stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_a_later_one_is_refused() {
        assert_eq!(encode(&[7]).unwrap(), br#"{"format":1,"value":[7]}"#);
        assert_eq!(decode::<[u8; 1]>(br#"{"format":1,"value":[7]}"#).unwrap(), [7]);
        let error = decode::<[u8; 1]>(br#"{"format":2,"value":{}}"#).unwrap_err();
        assert!(error.to_string().contains("later release"));
    }
}

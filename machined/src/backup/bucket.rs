//! This cluster's folder in an S3 bucket. Every object is sealed. Every call blocks, and streams.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use corten_config::RegistryTls;
use corten_config::policy::S3;
use http::Response;
use http::header::CONTENT_LENGTH;
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};
use ureq::{Agent, Body, SendBody};

use super::retention::{Name, surplus};
use crate::machine_config::MachineConfig;
use crate::runtime::Store;
use crate::seal::{Sealer, plain_size, sealed_size};

const SUFFIX: &str = ".db.sealed";
const SIGNED_FOR: Duration = Duration::from_mins(15);
/// What S3 takes in one request.
const MAX_OBJECT_BYTES: u64 = 5 << 30;
const PAGE_OBJECTS: usize = 500;
const MAX_PAGES: usize = 200;
const MAX_REPLY_BYTES: u64 = 2 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub name: Name,
    /// Tells apart the clusters that were bootstrapped or recovered from one config.
    lineage: String,
    /// Of the snapshot inside.
    pub bytes: u64,
}

impl Object {
    fn parse(file_name: &str, sealed_bytes: u64) -> Option<Self> {
        let (name, lineage) = file_name.strip_suffix(SUFFIX)?.split_once('-')?;
        hex::decode(lineage).ok()?;
        Some(Self { name: name.parse().ok()?, lineage: lineage.to_owned(), bytes: plain_size(sealed_bytes) })
    }
}

pub struct Bucket {
    agent: Agent,
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
    folder: String,
    sealer: Sealer,
    keep: usize,
}

/// An S3 error repeats parts of the signed request, so only its code is passed on.
fn success(reply: Result<Response<Body>, ureq::Error>) -> anyhow::Result<Body> {
    let (head, body) = reply?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let text = text(body).unwrap_or_default();
    let code = text.split("<Code>").nth(1).unwrap_or_default();
    let code: String = code.chars().take_while(char::is_ascii_alphanumeric).take(64).collect();
    bail!("the server says {} {code}: check backup.s3 in the policy, and the node's clock", head.status)
}

fn text(body: Body) -> anyhow::Result<String> {
    Ok(body.into_with_config().limit(MAX_REPLY_BYTES).read_to_string()?)
}

impl Bucket {
    pub fn open(store: &Store, s3: &S3) -> anyhow::Result<Self> {
        let (sealer, active) =
            (Sealer::of_node(store)?, MachineConfig::active(store).context("the node has no config")?);
        let tls = RegistryTls { cas: s3.cas.clone(), ..RegistryTls::default() };
        let style = if s3.path_style { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let bucket = rusty_s3::Bucket::new(s3.endpoint.clone(), style, s3.bucket.clone(), s3.region.clone());
        Ok(Self {
            // A signature holds for one host only.
            agent: corten_registry::http_settings(&active.config.registries, &s3.endpoint, &tls)?
                .max_redirects(0)
                .build()
                .into(),
            bucket: bucket.context("backup.s3 in the policy does not make a URL")?,
            credentials: Credentials::new(s3.access_key_id.expose(), s3.secret_access_key.expose()),
            folder: format!("{}{}/", s3.prefix, sealer.id()),
            sealer,
            keep: s3.keep,
        })
    }

    fn key(&self, object: &Object) -> String {
        format!("{}{}-{}{SUFFIX}", self.folder, object.name, object.lineage)
    }

    pub fn location(&self, object: &Object) -> String {
        format!("s3://{}/{}", self.bucket.name(), self.key(object))
    }

    pub fn list(&self) -> anyhow::Result<Vec<Object>> {
        let (mut objects, mut request) = (Vec::new(), self.bucket.list_objects_v2(Some(&self.credentials)));
        request.with_prefix(self.folder.clone());
        request.with_max_keys(PAGE_OBJECTS);
        for _ in 0..MAX_PAGES {
            let reply = success(self.agent.get(request.sign(SIGNED_FOR).as_str()).call()).and_then(text);
            let page = ListObjectsV2::parse_response(&reply.context("listing the bucket")?);
            let page = page.ok().context("backup.s3.endpoint does not answer as S3 does")?;
            let ours = page.contents.iter().filter_map(|it| Some((it.key.strip_prefix(&self.folder)?, it.size?)));
            objects.extend(ours.filter_map(|(file_name, size)| Object::parse(file_name, size)));
            match page.next_continuation_token {
                Some(token) => request.with_continuation_token(token),
                None => return Ok(objects),
            }
        }
        bail!("the bucket has over {} objects under {}", MAX_PAGES * PAGE_OBJECTS, self.folder)
    }

    pub fn upload(&self, name: Name, lineage: &str, snapshot: File) -> anyhow::Result<Object> {
        let object = Object { name, lineage: lineage.to_owned(), bytes: snapshot.metadata()?.len() };
        let size = sealed_size(object.bytes);
        ensure!(size <= MAX_OBJECT_BYTES, "the snapshot is over the limit of 5 GiB: run `osctl etcd defrag`");
        let url = self.bucket.put_object(Some(&self.credentials), &self.key(&object)).sign(SIGNED_FOR);
        let body = SendBody::from_owned_reader(self.sealer.sealing(snapshot)?);
        let reply = self.agent.put(url.as_str()).header(CONTENT_LENGTH, size).send(body);
        success(reply).with_context(|| format!("uploading {}", self.location(&object)))?;
        Ok(object)
    }

    /// Only the lineage of `newest` is touched, so that an empty cluster never pushes out the backups of a lost one.
    pub fn prune(&self, listed: &[Object], newest: &Object) -> anyhow::Result<()> {
        let ours = listed.iter().filter(|object| object.lineage == newest.lineage).map(|object| object.name);
        for name in surplus(ours.collect(), newest.name, self.keep, Name::now()) {
            let object = Object { name, ..newest.clone() };
            let url = self.bucket.delete_object(Some(&self.credentials), &self.key(&object)).sign(SIGNED_FOR);
            success(self.agent.delete(url.as_str()).call())
                .with_context(|| format!("deleting {}", self.location(&object)))?;
        }
        Ok(())
    }

    pub fn download(&self, object: &Object) -> anyhow::Result<impl Read + Send + use<>> {
        let url = self.bucket.get_object(Some(&self.credentials), &self.key(object)).sign(SIGNED_FOR);
        Ok(self.sealer.opening(success(self.agent.get(url.as_str()).call())?.into_reader())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_objects_that_we_named_are_backups() {
        let ours = Object::parse("19700101T000001Z-0a1b.db.sealed", sealed_size(9));
        assert_eq!(ours, Some(Object { name: Name(1), lineage: "0a1b".to_owned(), bytes: 9 }));
        for theirs in ["notes.txt", "19700101T000001Z-copy.db.sealed", "old/19700101T000001Z-0a1b.db.sealed"] {
            assert_eq!(Object::parse(theirs, 100), None);
        }
    }
}

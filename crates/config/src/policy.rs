//! The `ClusterPolicy` document: what a cluster does by itself. Each job has a section, and an absent one means its defaults.

use std::time::Duration;

use corten_pki::{Certificate, Secret};
use url::Url;

use crate::cursor::Cursor;
use crate::diagnostic::Report;
use crate::schema::{self, CORTEN_API_VERSION, Field, Shape, key, record, text};
use crate::yaml::{self, Node, Value};
use crate::{Errors, Position};

const KIND: &str = "ClusterPolicy";
/// etcd holds the policy in one value.
const MAX_BYTES: usize = 512 << 10;
const MOST_KEPT: i64 = 1000;
const SHORTEST_INTERVAL: Duration = Duration::from_secs(10);
const LONGEST_INTERVAL: Duration = Duration::from_hours(24 * 31);
const CREDENTIALS: [&str; 2] = ["accessKeyId", "secretAccessKey"];
const HIDDEN: &str = "<hidden>";

const DOCUMENT: Field = record!(
    KIND,
    text("apiVersion"),
    text("kind"),
    record!(
        "backup",
        key("enabled", Shape::Bool),
        text("interval"),
        text("keep"),
        record!(
            "s3",
            text("endpoint"),
            text("region"),
            text("bucket"),
            text("prefix"),
            key("pathStyle", Shape::Bool),
            text("ca"),
            text("accessKeyId"),
            text("secretAccessKey"),
            text("keep"),
        ),
    ),
);

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterPolicy {
    pub backup: Backup,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backup {
    pub enabled: bool,
    pub interval: Duration,
    pub keep: usize,
    pub s3: Option<S3>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct S3 {
    pub endpoint: Url,
    pub region: String,
    pub bucket: String,
    /// Empty, or ends with a slash.
    pub prefix: String,
    pub path_style: bool,
    /// Trusted beside the system's roots.
    pub cas: Vec<Certificate>,
    pub access_key_id: Secret,
    pub secret_access_key: Secret,
    pub keep: usize,
}

impl Default for ClusterPolicy {
    fn default() -> Self {
        Self { backup: Backup { enabled: true, interval: Duration::from_hours(1), keep: 24, s3: None } }
    }
}

impl ClusterPolicy {
    /// The policy of a cluster that was given none.
    pub const DEFAULT_TEXT: &str =
        "apiVersion: corten/v1\nkind: ClusterPolicy\nbackup:\n  enabled: true\n  interval: 1h\n  keep: 24\n";

    pub fn parse(bytes: &[u8]) -> Result<Self, Errors> {
        if bytes.len() > MAX_BYTES {
            let message = format!("the policy is larger than the limit of {} KiB", MAX_BYTES >> 10);
            return Err(Errors::one(Position::default(), message));
        }
        let report = Report::default();
        let root = yaml::read_one(bytes, &report)?;
        let cursor = Cursor::root(&root, "", &report);
        for (name, expected) in [("apiVersion", CORTEN_API_VERSION), ("kind", KIND)] {
            if cursor.get(name).text() != Some(expected) {
                cursor.get(name).error(format_args!("expected {expected}"));
            }
        }
        schema::check(&cursor, DOCUMENT.shape);
        report.finish(Some(Self { backup: backup(&cursor.get("backup")) })).map(|(policy, _)| policy)
    }

    /// A policy's text for those who may not see its credentials. Comments could hold some, so they go too.
    pub fn without_credentials(text: &str) -> Result<String, Errors> {
        let mut root = yaml::read_one(text.as_bytes(), &Report::default())?;
        hide(&mut root);
        Ok(yaml::write([&root]))
    }
}

fn hide(node: &mut Node) {
    if let Value::Map(entries) = &mut node.value {
        for entry in entries {
            if CREDENTIALS.contains(&entry.key.as_str()) {
                entry.node.value = Value::Text(HIDDEN.to_owned());
            }
            hide(&mut entry.node);
        }
    }
}

fn backup(cursor: &Cursor) -> Backup {
    let default = ClusterPolicy::default().backup;
    let interval = cursor.get("interval").parse_with(|text| {
        let interval = text.parse::<jiff::SignedDuration>().ok().and_then(|it| Duration::try_from(it).ok());
        let interval = interval.filter(|interval| (SHORTEST_INTERVAL..=LONGEST_INTERVAL).contains(interval));
        interval.ok_or("expected a duration from 10s to 744h, such as 30m or 24h")
    });
    let keep = cursor.get("keep").integer(1..=MOST_KEPT).unwrap_or(default.keep);
    Backup {
        enabled: cursor.get("enabled").boolean().unwrap_or(default.enabled),
        interval: interval.unwrap_or(default.interval),
        keep,
        s3: cursor.get("s3").node().and_then(|_| s3(&cursor.get("s3"), keep)),
    }
}

/// Text of letters, digits and `others`.
fn plain(cursor: &Cursor, others: &str) -> Option<String> {
    cursor.parse_with(|text| {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
        let is_sound = is_plain && text.len() <= 255 && !text.split('/').any(|part| [".", ".."].contains(&part));
        is_sound.then(|| text.to_owned()).ok_or(format!("expected up to 255 letters, digits and any of {others}"))
    })
}

fn endpoint(text: &str) -> Result<Url, &'static str> {
    let is_bare = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && is_bare(url));
    url.ok_or("expected a URL such as https://s3.example.com, with no user and no query")
}

fn credential(cursor: &Cursor) -> Option<Secret> {
    cursor.required().parse_with(|text| match text.trim() {
        HIDDEN => Err("this copy hides the value; an admin's `osctl policy get` shows it"),
        text if text.contains(char::is_whitespace) => Err("expected one word"),
        text => Ok(Secret::new(text)),
    })
}

fn s3(cursor: &Cursor, local_keep: usize) -> Option<S3> {
    let endpoint = cursor.get("endpoint").required().parse_with(endpoint);
    let bucket = plain(cursor.get("bucket").required(), "-_.");
    let region = plain(&cursor.get("region"), "-_.").unwrap_or_else(|| "us-east-1".to_owned());
    let prefix = plain(&cursor.get("prefix"), "-_./").unwrap_or_default();
    let prefix = prefix.split('/').filter(|part| !part.is_empty()).flat_map(|part| [part, "/"]).collect();
    let cas = cursor.get("ca").parse_with(Certificate::all_from_pem).unwrap_or_default();
    let [access_key_id, secret_access_key] = CREDENTIALS.map(|name| credential(&cursor.get(name)));
    let keep = cursor.get("keep").integer(1..=MOST_KEPT).unwrap_or(local_keep);
    let path_style = cursor.get("pathStyle").boolean().unwrap_or(true);
    let endpoint = endpoint?;
    if !path_style && endpoint.domain().is_none() {
        cursor.get("pathStyle").error("the bucket can be part of a host name only, and the endpoint is an address");
    }
    if !cas.is_empty() && endpoint.scheme() == "http" {
        cursor.get("ca").error("it has no effect unless the endpoint starts with https://");
    }
    let (bucket, access_key_id, secret_access_key) = (bucket?, access_key_id?, secret_access_key?);
    Some(S3 { endpoint, region, bucket, prefix, path_style, cas, access_key_id, secret_access_key, keep })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WHOLE: &str = "apiVersion: corten/v1\nkind: ClusterPolicy\nbackup:\n  interval: 30m\n  keep: 5\n  s3:\n    \
        endpoint: https://192.0.2.1:9000\n    bucket: backups\n    prefix: /a//b\n    accessKeyId: hush-id\n    \
        secretAccessKey: hush-key # was hush-old\n";

    fn parse(text: &str) -> Result<ClusterPolicy, String> {
        ClusterPolicy::parse(text.as_bytes()).map_err(|errors| errors.to_string())
    }

    #[test]
    fn absent_keys_take_their_defaults() {
        assert_eq!(parse(ClusterPolicy::DEFAULT_TEXT), Ok(ClusterPolicy::default()));
        assert_eq!(parse("apiVersion: corten/v1\nkind: ClusterPolicy"), Ok(ClusterPolicy::default()));
        let backup = parse(WHOLE).unwrap().backup;
        let s3 = backup.s3.unwrap();
        assert_eq!((backup.interval.as_secs(), s3.keep, s3.prefix.as_str(), s3.path_style), (1800, 5, "a/b/", true));
        assert_eq!(parse(&format!("\u{feff}---\n{WHOLE}---\n").replace('\n', "\r\n")), parse(WHOLE));
    }

    #[test]
    fn each_fault_is_named_without_its_value() {
        for (from, to, expected) in [
            ("keep: 5", "kep: 5", "line 5, column 3: backup.kep: unknown key; did you mean `keep`?"),
            ("keep: 5", "keep: 0", "backup.keep: expected a whole number from 1"),
            ("30m", "1s", "backup.interval: expected a duration"),
            ("ClusterPolicy", "Policy", "kind: expected ClusterPolicy"),
            ("https://", "https://hush:hush@", "backup.s3.endpoint: expected a URL"),
            ("/a//b", "a/../b", "backup.s3.prefix: expected"),
            ("prefix: /a//b", "pathStyle: false", "backup.s3.pathStyle: "),
            ("prefix: /a//b", "ca: hush", "backup.s3.ca: "),
            ("bucket: backups", "", "backup.s3.bucket: a value is required"),
            (WHOLE, "", "kind: expected ClusterPolicy"),
        ] {
            let error = parse(&WHOLE.replace(from, to)).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hush"), "{error}");
        }
    }

    #[test]
    fn a_readers_copy_has_no_credentials_and_cannot_be_applied() {
        let shown = ClusterPolicy::without_credentials(WHOLE).unwrap();
        assert!(shown.contains("bucket: backups") && !shown.contains("hush"), "{shown}");
        assert!(parse(&shown).unwrap_err().contains("hides the value"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_policy_is_refused_with_a_reason_or_stays_in_bounds(at in 0..WHOLE.len(), noise in "[ -~\n]{0,4}") {
            match parse(&[&WHOLE[..at], &noise, &WHOLE[at + 1..]].concat()) {
                Ok(policy) => prop_assert!(policy.backup.keep > 0 && policy.backup.interval >= SHORTEST_INTERVAL),
                Err(error) => prop_assert!(!error.is_empty()),
            }
        }
    }
}

//! Replacing a CA in three stages, between any two of which all nodes believe each other.

use std::time::SystemTime;

use corten_pki::{Certificate, CertificateAuthority, KeyAlgorithm};
use serde_json::{Value, json};

use crate::cursor::Cursor;
use crate::diagnostic::Report;
use crate::{Config, Errors, Patch, keys, yaml};

const FORMAT: i64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authority {
    NodeApi,
    Kubernetes,
}

impl Authority {
    pub const ALL: [Self; 2] = [Self::NodeApi, Self::Kubernetes];

    /// The section of a config that holds its `ca` and `acceptedCAs`.
    pub fn section(self) -> &'static str {
        match self {
            Self::NodeApi => "machine",
            Self::Kubernetes => "cluster",
        }
    }

    pub fn issuer(self, config: &Config) -> &Certificate {
        match self {
            Self::NodeApi => &config.machine.ca,
            Self::Kubernetes => &config.cluster.ca,
        }
    }

    pub fn accepted(self, config: &Config) -> &[Certificate] {
        match self {
            Self::NodeApi => &config.machine.accepted_cas,
            Self::Kubernetes => &config.cluster.accepted_cas,
        }
    }

    fn with_key(self, config: &Config) -> Option<&CertificateAuthority> {
        let plane = config.control_plane.as_ref()?;
        Some(if self == Self::NodeApi { &plane.os_ca } else { &plane.kubernetes_ca })
    }
}

/// Every node must finish one before any begins the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Trust,
    Issue,
    Retire,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Trust, Self::Issue, Self::Retire];
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    pub authority: Authority,
    pub new: CertificateAuthority,
    /// More than one if an earlier rotation was abandoned halfway.
    pub old: Vec<Certificate>,
    /// The new CA as the old ones signed it. Pods read their CA once, and go on believing the API server through these.
    bridges: Vec<Certificate>,
}

fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

fn listed<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> Value {
    certificates.into_iter().map(|certificate| json!({ "crt": keys::encode(certificate.pem()) })).collect()
}

impl Rotation {
    /// `None` if none of the configs is a control plane's.
    pub fn begin(authority: Authority, configs: &[Config], now: SystemTime) -> Result<Option<Self>, corten_pki::Error> {
        let signers = distinct(configs.iter().filter_map(|config| authority.with_key(config)));
        let Some(current) = signers.first() else { return Ok(None) };
        let is_api = authority == Authority::NodeApi;
        let new = current.successor(if is_api { KeyAlgorithm::Ed25519 } else { KeyAlgorithm::EcdsaP256 }, now)?;
        let bridges = signers.iter().filter(|_| !is_api).map(|old| old.vouch_for(&new)).collect::<Result<_, _>>()?;
        let old = distinct(configs.iter().map(|config| authority.issuer(config).clone()));
        Ok(Some(Self { authority, new, old, bridges }))
    }

    /// Whether the node is somewhere on the way from the old CA to the new one.
    pub fn covers(&self, config: &Config) -> bool {
        let issuer = self.authority.issuer(config);
        issuer == self.new.certificate() || self.old.contains(issuer)
    }

    /// What brings a node to the end of `stage`, or `None` if it is there or beyond.
    pub fn patch(&self, stage: Stage, config: &Config) -> Result<Option<Patch>, Errors> {
        let (issuer, before) = (self.authority.issuer(config), self.authority.accepted(config));
        let (new, section) = (self.new.certificate(), self.authority.section());
        let set = |key: &str, value| json!({ "op": "add", "path": format!("/{section}/{key}"), "value": value });
        let mut operations = Vec::new();
        let accepted = match stage {
            Stage::Trust if issuer != new => distinct(before.iter().chain([new])),
            Stage::Issue if issuer != new => {
                let is_worker = config.control_plane.is_none();
                let ca = if is_worker { listed([new])[0].take() } else { keys::authority_json(&self.new) };
                operations.push(set("ca", ca));
                distinct(before.iter().filter(|ca| *ca != new).chain([issuer]).chain(&self.bridges))
            }
            // By key, so that the bridge of an earlier rotation goes too.
            Stage::Retire => before.iter().filter(|ca| !self.old.iter().any(|old| ca.has_key_of(old))).collect(),
            _ => return Ok(None),
        };
        if operations.is_empty() && accepted.iter().copied().eq(before) {
            return Ok(None);
        }
        operations.push(set("acceptedCAs", listed(accepted)));
        Patch::parse(Value::from(operations).to_string().as_bytes()).map(Some)
    }

    /// The CAs whose clients a node will still accept afterwards.
    pub fn others<'c>(&self, config: &'c Config) -> impl Iterator<Item = &'c Certificate> {
        let is_ours = |ca: &Certificate| self.old.iter().chain([self.new.certificate()]).any(|it| ca.has_key_of(it));
        self.authority.accepted(config).iter().filter(move |ca| !is_ours(ca))
    }

    /// Holds the new keys, so that an interrupted run can go on.
    pub fn write_journal(rotations: &[Self]) -> String {
        let mut journal = json!({ "format": FORMAT });
        for Self { authority, new, old, bridges } in rotations {
            journal[authority.section()] =
                json!({ "new": keys::authority_json(new), "old": listed(old), "bridges": listed(bridges) });
        }
        yaml::write_json(journal)
    }

    pub fn read_journal(bytes: &[u8]) -> Result<Vec<Self>, Errors> {
        let report = Report::default();
        let root = yaml::read_one(bytes, &report)?;
        let journal = Cursor::root(&root, "", &report);
        if root.get("format").and_then(yaml::Node::integer) != Some(FORMAT) {
            journal.get("format").error("expected 1; a later osctl may have written this file");
        }
        let read = |authority: Authority| {
            let part = Some(journal.get(authority.section())).filter(Cursor::is_set)?;
            let [old, bridges] = ["old", "bridges"].map(|key| part.get(key).list(keys::authority_certificate));
            Some(Self { authority, new: keys::authority(&part.get("new"))?, old, bridges })
        };
        let rotations = Authority::ALL.into_iter().filter_map(read).collect();
        report.finish(Some(rotations)).map(|(rotations, _)| rotations)
    }
}

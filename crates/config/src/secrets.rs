//! A cluster's secrets, in the format of `talosctl gen secrets`.

use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use corten_pki::{CertificateAuthority, Error, KeyAlgorithm, PrivateKey, Secret, random_bytes};
use serde_json::json;

use crate::cursor::Cursor;
use crate::diagnostic::Report;
use crate::schema::{self, Field, key_pair, record, text};
use crate::{BootstrapToken, Config, Errors, keys, yaml};

const BUNDLE: Field = record!(
    "",
    record!("cluster", text("id"), text("secret")),
    record!("secrets", text("bootstraptoken"), text("aescbcencryptionsecret"), text("secretboxencryptionsecret")),
    record!("trustdinfo", text("token")),
    record!(
        "certs",
        key_pair("etcd"),
        key_pair("k8s"),
        key_pair("k8saggregator"),
        record!("k8sserviceaccount", text("key")),
        key_pair("os"),
    ),
);

/// Everything in a cluster's configs that cannot be made again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretsBundle {
    pub cluster_id: String,
    pub cluster_secret: Secret,
    pub bootstrap_token: BootstrapToken,
    /// At least one of these two is set.
    pub secretbox_secret: Option<Secret>,
    pub aescbc_secret: Option<Secret>,
    pub machine_token: Secret,
    pub os_ca: CertificateAuthority,
    pub kubernetes_ca: CertificateAuthority,
    pub aggregator_ca: CertificateAuthority,
    pub etcd_ca: CertificateAuthority,
    pub service_account_key: PrivateKey,
}

impl SecretsBundle {
    pub fn generate(now: SystemTime) -> Result<Self, Error> {
        let key = || random_bytes::<32>().map(|bytes| Secret::new(keys::encode(bytes)));
        let authority = |organization| CertificateAuthority::generate(organization, KeyAlgorithm::EcdsaP256, now);
        Ok(Self {
            cluster_id: URL_SAFE.encode(random_bytes::<32>()?),
            cluster_secret: key()?,
            bootstrap_token: token()?,
            secretbox_secret: Some(key()?),
            aescbc_secret: None,
            machine_token: token()?.joined(),
            os_ca: CertificateAuthority::generate(Some("corten"), KeyAlgorithm::Ed25519, now)?,
            kubernetes_ca: authority(Some("kubernetes"))?,
            aggregator_ca: authority(None)?,
            etcd_ca: authority(Some("etcd"))?,
            service_account_key: PrivateKey::generate(KeyAlgorithm::Rsa2048)?,
        })
    }

    /// The secrets that a control plane's config holds, unless it is a worker's or lacks some.
    pub fn of(config: &Config) -> Option<Self> {
        let (plane, cluster) = (config.control_plane.as_ref()?, &config.cluster);
        Some(Self {
            cluster_id: cluster.id.clone()?,
            cluster_secret: cluster.secret.clone()?,
            bootstrap_token: cluster.token.clone(),
            secretbox_secret: plane.secretbox_secret.clone(),
            aescbc_secret: plane.aescbc_secret.clone(),
            machine_token: config.machine.token.clone(),
            os_ca: plane.os_ca.clone(),
            kubernetes_ca: plane.kubernetes_ca.clone(),
            aggregator_ca: plane.aggregator_ca.clone(),
            etcd_ca: plane.etcd.ca.clone(),
            service_account_key: plane.service_account_key.clone(),
        })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Errors> {
        let report = Report::default();
        let root = yaml::read_one(bytes, &report)?;
        let cursor = Cursor::root(&root, "", &report);
        schema::check(&cursor, BUNDLE.shape);
        report.finish(Self::read(&cursor)).map(|(bundle, _)| bundle)
    }

    fn read(cursor: &Cursor) -> Option<Self> {
        let cluster_id = cursor.get("cluster.id").required().string();
        let [cluster_secret, machine_token] =
            ["cluster.secret", "trustdinfo.token"].map(|key| keys::secret(cursor.get(key).required()));
        let secrets = cursor.get("secrets");
        let bootstrap_token = keys::bootstrap_token(&secrets.get("bootstraptoken"));
        let (secretbox_secret, aescbc_secret) =
            keys::encryption_secrets(&secrets.get("secretboxencryptionsecret"), &secrets.get("aescbcencryptionsecret"));
        let [os_ca, kubernetes_ca, aggregator_ca, etcd_ca] =
            ["os", "k8s", "k8saggregator", "etcd"].map(|name| keys::authority(&cursor.get("certs").get(name)));
        let service_account_key = keys::service_account_key(&cursor.get("certs.k8sserviceaccount.key"));
        Some(Self {
            cluster_id: cluster_id?,
            cluster_secret: cluster_secret?,
            bootstrap_token: bootstrap_token?,
            secretbox_secret,
            aescbc_secret,
            machine_token: machine_token?,
            os_ca: os_ca?,
            kubernetes_ca: kubernetes_ca?,
            aggregator_ca: aggregator_ca?,
            etcd_ca: etcd_ca?,
            service_account_key: service_account_key?,
        })
    }

    pub fn to_yaml(&self) -> String {
        yaml::write_json(json!({
            "cluster": { "id": self.cluster_id, "secret": self.cluster_secret.expose() },
            "secrets": {
                "bootstraptoken": self.bootstrap_token.joined().expose(),
                "aescbcencryptionsecret": self.aescbc_secret.as_ref().map(Secret::expose),
                "secretboxencryptionsecret": self.secretbox_secret.as_ref().map(Secret::expose),
            },
            "trustdinfo": { "token": self.machine_token.expose() },
            "certs": {
                "etcd": keys::authority_json(&self.etcd_ca),
                "k8s": keys::authority_json(&self.kubernetes_ca),
                "k8saggregator": keys::authority_json(&self.aggregator_ca),
                "k8sserviceaccount": { "key": keys::encode(self.service_account_key.talos_pem()) },
                "os": keys::authority_json(&self.os_ca),
            },
        }))
    }
}

fn token() -> Result<BootstrapToken, Error> {
    let mut characters = String::new();
    while characters.len() < 22 {
        // Values past the alphabet are dropped, so that each character is equally likely.
        characters.extend(random_bytes::<32>()?.iter().filter_map(|byte| char::from_digit((byte % 64).into(), 36)));
    }
    Ok(BootstrapToken { id: characters[..6].to_owned(), secret: Secret::new(&characters[6..22]) })
}

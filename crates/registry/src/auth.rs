//! Answering a registry's challenge: with a password, or with a token from the service that it names.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use corten_config::RegistryAuth;
use http::HeaderValue;
use http::header::AUTHORIZATION;
use http_auth::ChallengeRef;
use ureq::Agent;
use url::Url;

use crate::client::{read_document, success};

pub struct Login<'a> {
    pub credentials: Option<&'a RegistryAuth>,
    pub scope: &'a str,
    pub registry: &'a Url,
}

impl Login<'_> {
    /// The value of the `Authorization` header.
    pub fn answer(&self, agent: &Agent, header: &str) -> Result<HeaderValue> {
        let challenges = http_auth::parse_challenges(header).ok().context("the registry's challenge is malformed")?;
        let offered = |scheme| challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
        let text = match (offered("bearer"), offered("basic")) {
            (Some(bearer), _) => format!("Bearer {}", self.token(agent, bearer).context("asking for a token")?),
            (None, Some(_)) => self.basic().context("the registry needs credentials: a user name and a password")?,
            (None, None) => bail!("the registry offers neither basic nor bearer authentication"),
        };
        let mut value = HeaderValue::try_from(text).context("the registry's token is malformed")?;
        value.set_sensitive(true);
        Ok(value)
    }

    fn basic(&self) -> Option<String> {
        let RegistryAuth::Password { username, password } = self.credentials? else { return None };
        Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{}", password.expose()))))
    }

    fn token(&self, agent: &Agent, challenge: &ChallengeRef) -> Result<String> {
        let parameter = |name| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm: Url = parameter("realm").context("the registry names no token service")?.parse()?;
        let is_downgrade = self.registry.scheme() == "https" && realm.scheme() != "https";
        ensure!(!is_downgrade, "the registry uses HTTPS, but its token service {realm} does not");
        let service = parameter("service");
        let mut fields = vec![("scope", self.scope)];
        fields.extend(service.as_deref().map(|service| ("service", service)));
        let reply = if let Some(RegistryAuth::IdentityToken(token)) = self.credentials {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "corten"),
                ("refresh_token", token.expose()),
            ]);
            agent.post(realm.as_str()).send_form(fields)?
        } else {
            let request = agent.get(realm.as_str()).query_pairs(fields);
            self.basic().into_iter().fold(request, |request, basic| request.header(AUTHORIZATION, basic)).call()?
        };
        let json: serde_json::Value = serde_json::from_slice(&read_document(success(reply)?)?)?;
        let token = json["token"].as_str().or(json["access_token"].as_str());
        Ok(token.context("the reply holds no token")?.to_owned())
    }
}

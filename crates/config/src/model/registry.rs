//! Where images come from, and how to talk to each host on the way.

use std::collections::BTreeMap;

use corten_pki::{Certificate, Identity, Secret};
use url::Url;

use super::{ImageRef, Proxies};

/// The name of the mirror that serves every registry without one of its own.
pub const ANY_REGISTRY: &str = "*";
const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_API: &str = "registry-1.docker.io";

/// Keys are a host in lower case, with a port if one was written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Registries {
    /// By the registry that images name, or [`ANY_REGISTRY`].
    pub mirrors: BTreeMap<String, Mirror>,
    /// By the host that is called, like `auth`: a mirror never gets what was meant for its registry.
    pub tls: BTreeMap<String, RegistryTls>,
    pub auth: BTreeMap<String, RegistryAuth>,
    /// Trusted for every host, besides the system's roots.
    pub trusted_roots: Vec<Certificate>,
    pub proxies: Proxies,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    /// Each as [`RegistryEndpoint::api`]. There is at least one.
    pub endpoints: Vec<Url>,
    /// Whether the registry itself is never asked.
    pub skip_fallback: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RegistryTls {
    /// Trusted besides the system's roots and [`Registries::trusted_roots`].
    pub cas: Vec<Certificate>,
    pub client_identity: Option<Identity>,
    pub insecure_skip_verify: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RegistryAuth {
    Password {
        username: String,
        password: Secret,
    },
    /// An OAuth 2 refresh token, for the registry's token service.
    IdentityToken(Secret),
}

/// One place to ask for an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryEndpoint<'a> {
    /// The root of the registry API with a final slash, usually `https://HOST/v2/`.
    pub api: Url,
    /// A mirror expects the registry's name in the query parameter `ns`.
    pub is_mirror: bool,
    pub tls: Option<&'a RegistryTls>,
    pub auth: Option<&'a RegistryAuth>,
}

impl Registries {
    /// The endpoints to try for a registry such as [`ImageRef::registry`], in order. It is empty only
    /// if `registry` is not a host.
    pub fn endpoints(&self, registry: &str) -> Vec<RegistryEndpoint<'_>> {
        let registry = registry.to_ascii_lowercase();
        let mirror = self.mirrors.get(&registry).or_else(|| self.mirrors.get(ANY_REGISTRY));
        let mirrored = mirror.iter().flat_map(|mirror| &mirror.endpoints);
        let mut endpoints: Vec<_> = mirrored.map(|api| self.endpoint(api.clone(), true)).collect();
        let own = self
            .endpoint_of(&registry)
            .filter(|_| !mirror.is_some_and(|mirror| mirror.skip_fallback))
            .filter(|own| endpoints.iter().all(|endpoint| endpoint.api != own.api));
        endpoints.extend(own);
        endpoints
    }

    /// The registry itself, whatever its mirrors.
    pub fn endpoint_of(&self, registry: &str) -> Option<RegistryEndpoint<'_>> {
        Some(self.endpoint(registry_api(if registry == DOCKER_HUB { DOCKER_HUB_API } else { registry })?, false))
    }

    fn endpoint(&self, api: Url, is_mirror: bool) -> RegistryEndpoint<'_> {
        RegistryEndpoint { tls: for_host(&self.tls, &api), auth: for_host(&self.auth, &api), api, is_mirror }
    }
}

fn for_host<'a, T>(settings: &'a BTreeMap<String, T>, api: &Url) -> Option<&'a T> {
    let with_port = format!("{}:{}", api.host_str()?, api.port_or_known_default()?);
    let alias = (api.authority() == DOCKER_HUB_API).then_some(DOCKER_HUB);
    [api.authority(), &with_port].into_iter().chain(alias).find_map(|host| settings.get(host))
}

/// `None` unless `host` is a name or an address, with an optional port.
pub(crate) fn registry_api(host: &str) -> Option<Url> {
    let is_plain = host.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
        && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:[]".contains(c));
    format!("https://{host}/v2/").parse().ok().filter(|_| is_plain)
}

impl ImageRef {
    fn split_registry(&self) -> (&str, &str) {
        let names_host = |(first, _): &(&str, &str)| first.contains(['.', ':']) || *first == "localhost";
        self.repository.split_once('/').filter(names_host).unwrap_or((DOCKER_HUB, &self.repository))
    }

    /// `docker.io` if the reference names none.
    pub fn registry(&self) -> &str {
        self.split_registry().0
    }

    /// The repository's name within its registry, such as `library/busybox`.
    pub fn path(&self) -> String {
        match self.split_registry() {
            (DOCKER_HUB, path) if !path.contains('/') => format!("library/{path}"),
            (_, path) => path.to_owned(),
        }
    }
}

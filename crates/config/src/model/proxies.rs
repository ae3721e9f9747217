//! The proxies that `machine.env` names, and what never goes through them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use corten_pki::Secret;
use ipnet::IpNet;
use url::Url;

use super::Cluster;

const NO_PROXY: [&str; 2] = ["NO_PROXY", "no_proxy"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Proxies {
    http: Option<Secret>,
    https: Option<Secret>,
    /// The items of `NO_PROXY`, and what lies within the cluster.
    direct: Vec<String>,
}

pub fn is_proxy_variable(name: &str) -> bool {
    ["http_proxy", "https_proxy", "grpc_proxy", "no_proxy"].iter().any(|known| name.eq_ignore_ascii_case(known))
}

impl Proxies {
    /// Reads the variables as Go does, so that machined and the services agree.
    pub fn of(env: &BTreeMap<String, Secret>, cluster: &Cluster) -> Self {
        let set = |name: &str| env.get(name).filter(|value| !value.expose().is_empty()).cloned();
        let [http, https] = ["HTTP_PROXY", "HTTPS_PROXY"].map(|name| set(name).or_else(|| set(&name.to_lowercase())));
        if http.is_none() && https.is_none() {
            return Self::default();
        }
        let listed = NO_PROXY.iter().filter_map(|name| env.get(*name)).flat_map(|list| list.expose().split(','));
        let endpoint = cluster.endpoint.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let own = ["localhost", "127.0.0.0/8", "::1", ".svc", &cluster.dns_domain, endpoint];
        let ranges = cluster.pod_subnets.iter().chain(&cluster.service_subnets).map(ToString::to_string);
        let direct = listed.chain(own).map(|item| item.trim().to_ascii_lowercase()).chain(ranges);
        Self { http, https, direct: direct.filter(|item| !item.is_empty()).collect() }
    }

    /// The variables that keep a service's calls within the cluster away from the proxies.
    pub fn exemptions(&self) -> impl Iterator<Item = (String, String)> {
        NO_PROXY.into_iter().filter(|_| !self.direct.is_empty()).map(|name| (name.to_owned(), self.direct.join(",")))
    }

    /// The proxy's URL, which may hold a password. `None` means a direct call.
    pub fn for_url(&self, url: &Url) -> Option<&Secret> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        proxy.as_ref().filter(|_| !self.direct.iter().any(|item| covers(item, url)))
    }
}

fn covers(item: &str, url: &Url) -> bool {
    let bare = |host: &str| host.trim_matches(['[', ']']).to_owned();
    let host = bare(url.host_str().unwrap_or_default());
    let port = format!(":{}", url.port_or_known_default().unwrap_or_default());
    let item = bare(if item.parse::<IpAddr>().is_ok() { item } else { item.strip_suffix(&port).unwrap_or(item) });
    if let Ok(address) = host.parse::<IpAddr>() {
        return item == "*"
            || item.parse() == Ok(address)
            || item.parse().is_ok_and(|range: IpNet| range.contains(&address));
    }
    match item.strip_prefix('*').unwrap_or(&item) {
        "" => item == "*",
        subdomains if subdomains.starts_with('.') => host.ends_with(subdomains),
        domain => format!(".{host}").ends_with(&format!(".{domain}")),
    }
}

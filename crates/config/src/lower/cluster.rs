//! The part of `cluster` that every node reads.

use std::net::IpAddr;

use ipnet::IpNet;
use url::{Host, Url};

use super::args;
use super::values::{distinct, dns_name, line, prefix};
use crate::cursor::Cursor;
use crate::{Cluster, Cni, CoreDns, DEFAULT_DNS_DOMAIN, DEFAULT_POD_SUBNET, DEFAULT_SERVICE_SUBNET, Proxy, keys};

pub(super) fn cluster(cursor: &Cursor) -> Option<Cluster> {
    let name = Some(line(&cursor.get("clusterName"))).filter(|name| !name.is_empty());
    let token = keys::bootstrap_token(&cursor.get("token"));
    let endpoint = cursor.get("controlPlane.endpoint").required().parse_with(parse_endpoint);
    let port = cursor.get("controlPlane.localAPIServerPort").nonzero(1..=65535);
    let dns_domain = dns_name(&cursor.get("network.dnsDomain"));
    let ranges = ranges(&cursor.get("network"));
    let cni = cni(&cursor.get("network.cni.name"));
    let ca = keys::authority_certificate(&cursor.get("ca"));
    let accepted_cas = cursor.get("acceptedCAs").list(keys::authority_certificate);
    let proxy = Proxy {
        disabled: cursor.get("proxy.disabled").is_true(),
        image: cursor.get("proxy.image").parse(),
        extra_args: args::extra_args(&cursor.get("proxy"), args::PROXY),
    };
    let core_dns =
        CoreDns { disabled: cursor.get("coreDNS.disabled").is_true(), image: cursor.get("coreDNS.image").parse() };
    let (endpoint, (pod_subnets, service_subnets)) = (endpoint?, ranges?);
    let address = match endpoint.host() {
        Some(Host::Ipv4(address)) => Some(IpAddr::from(address)),
        Some(Host::Ipv6(address)) => Some(IpAddr::from(address)),
        _ => None,
    };
    if address.is_some_and(|address| pod_subnets.iter().chain(&service_subnets).any(|range| range.contains(&address))) {
        cursor.get("controlPlane.endpoint").warn("lies in the pod or service range; choose others in cluster.network");
    }
    Some(Cluster {
        id: cursor.get("id").string(),
        secret: keys::secret(&cursor.get("secret")),
        name: name.unwrap_or_else(|| "corten".to_owned()),
        token: token?,
        endpoint,
        local_api_server_port: port.unwrap_or(6443),
        dns_domain: dns_domain.unwrap_or_else(|| DEFAULT_DNS_DOMAIN.to_owned()),
        pod_subnets,
        service_subnets,
        cni,
        ca: ca?,
        accepted_cas,
        proxy,
        core_dns,
        external_cloud_provider: cursor.get("externalCloudProvider.enabled").is_true(),
    })
}

/// Reads the URL of a cluster's Kubernetes API.
pub fn parse_endpoint(text: &str) -> Result<Url, &'static str> {
    let is_host = |host: Host<&str>| !matches!(host, Host::Domain(name) if !corten_pki::is_dns_name(name));
    // `Url` would complete a slip such as `10.0.1` to an address.
    let is_as_written =
        |url: &Url| !matches!(url.host(), Some(Host::Ipv4(address)) if !text.contains(&address.to_string()));
    let is_bare = |url: &Url| url.as_str().strip_suffix('/') == Some(&url.origin().ascii_serialization());
    Url::parse(text)
        .ok()
        .filter(|url| url.scheme() == "https" && url.port() != Some(0) && url.host().is_some_and(is_host))
        .filter(|url| is_bare(url) && is_as_written(url))
        .ok_or("expected an https URL with only a host and a port, such as https://192.168.1.10:6443")
}

fn cni(name: &Cursor) -> Cni {
    match name.text() {
        Some("none" | "custom") => Cni::None,
        _ => Cni::BuiltIn,
    }
}

/// The pod and the service ranges.
fn ranges(network: &Cursor) -> Option<(Vec<IpNet>, Vec<IpNet>)> {
    let services_key = network.get("serviceSubnets");
    let (pods, services) =
        (subnets(&network.get("podSubnets"), DEFAULT_POD_SUBNET), subnets(&services_key, DEFAULT_SERVICE_SUBNET));
    let (pods, services) = (pods?, services?);
    let families = |subnets: &[IpNet]| subnets.iter().map(|subnet| subnet.addr().is_ipv4()).collect::<Vec<_>>();
    if families(&pods) != families(&services) {
        return services_key.refuse("expected the address families of podSubnets, in the same order");
    }
    if pods.iter().zip(&services).any(|(pod, service)| pod.contains(service) || service.contains(pod)) {
        return services_key.refuse("overlaps podSubnets; choose ranges that are apart");
    }
    Some((pods, services))
}

fn subnets(cursor: &Cursor, default: IpNet) -> Option<Vec<IpNet>> {
    let read: Vec<_> = cursor.items().iter().map(subnet).collect();
    match distinct(read.into_iter().collect::<Option<Vec<_>>>()?)[..] {
        [] => Some(vec![default]),
        [only] => Some(vec![only]),
        [first, second] if first.addr().is_ipv4() != second.addr().is_ipv4() => Some(vec![first, second]),
        _ => cursor.refuse("expected one range, or one IPv4 and one IPv6 range"),
    }
}

fn subnet(cursor: &Cursor) -> Option<IpNet> {
    let subnet = prefix(cursor.required())?;
    let (start, longest) = (subnet.network(), subnet.max_prefix_len() - 4);
    if !(8..=longest).contains(&subnet.prefix_len()) {
        cursor.refuse(format_args!("expected a prefix length from 8 to {longest}"))
    } else if subnet != subnet.trunc() {
        cursor.refuse(format_args!("the address is not the start of its range, {}", subnet.trunc()))
    } else if start.is_unspecified() || start.is_loopback() || start.is_multicast() {
        cursor.refuse("expected a unicast range, such as a private one")
    } else {
        Some(subnet)
    }
}

//! What a new config may change on a node that has one. Each refusal is a key's path and the way out.

use corten_config::{Config, Hostname, ImageRef};

use super::ApiTrust;
use crate::containers::{Component, DefaultVersions};

/// Refuses a change that would cost the owner the API.
pub fn check_trust(current: &ApiTrust, new: &ApiTrust) -> Result<(), String> {
    if current.is_worker != new.is_worker {
        return Err("machine.type: a node keeps its role; `osctl reset` it, and then apply this config".to_owned());
    }
    let knows = |trust: &ApiTrust, other: &ApiTrust| trust.client_cas().any(|ca| ca == other.owner());
    if knows(current, new) && knows(new, current) {
        return Ok(());
    }
    Err("machine.ca: it is from another cluster and would lock you out. To change the CA, first add the new one to \
         machine.acceptedCAs and to your osconfig; then swap the two"
        .to_owned())
}

/// Refuses a change that a bootstrapped cluster would not survive.
pub fn check_cluster(old: &Config, new: &Config) -> Result<(), String> {
    let (Some(old_plane), Some(new_plane)) = (&old.control_plane, &new.control_plane) else { return Ok(()) };
    let (old, new) = (&old.cluster, &new.cluster);
    let dropped = |old: &Option<_>, new| old.is_some() && old != new;
    let unreadable = "the cluster's Secrets cannot be read without the current value; keep it";
    let in_use = "the cluster has handed out addresses from the current ranges; keep them, or reset the node";
    let faults = [
        ("secretboxEncryptionSecret", dropped(&old_plane.secretbox_secret, &new_plane.secretbox_secret), unreadable),
        ("aescbcEncryptionSecret", dropped(&old_plane.aescbc_secret, &new_plane.aescbc_secret), unreadable),
        (
            "etcd.ca",
            old_plane.etcd.ca.certificate() != new_plane.etcd.ca.certificate(),
            "the members of etcd know each other by the current CA; keep it",
        ),
        ("network.podSubnets", old.pod_subnets != new.pod_subnets, in_use),
        ("network.serviceSubnets", old.service_subnets != new.service_subnets, in_use),
        (
            "ca",
            old.ca != new.ca && !new.accepted_cas.contains(&old.ca),
            "pods and kubeconfigs hold the current CA; list that one in cluster.acceptedCAs",
        ),
    ];
    faults.iter().find(|(_, is_so, _)| *is_so).map_or(Ok(()), |(key, _, why)| Err(format!("cluster.{key}: {why}")))
}

/// For a control plane that is one of several. A new secretbox key would encrypt at once.
pub fn check_shared_keys(old: &Config, new: &Config) -> Result<(), String> {
    let has_key = |config: &Config| config.control_plane.as_ref().is_some_and(|it| it.secretbox_secret.is_some());
    if has_key(old) || !has_key(new) {
        return Ok(());
    }
    Err("cluster.secretboxEncryptionSecret: the other control planes could not read what this one writes with it; \
         use `osctl rotate-encryption-key`"
        .to_owned())
}

fn minor_version(image: &ImageRef) -> Option<u32> {
    image.tag.as_ref()?.strip_prefix("v1.")?.split('.').next()?.parse().ok()
}

/// For an API server that runs `old`: an outdated copy of the config must not take it back, nor a new one too far.
pub fn check_api_server(old: &Config, new: &Config, defaults: &DefaultVersions) -> Result<(), String> {
    let minor = |config: &Config| minor_version(&Component::ApiServer.image(config, defaults));
    match minor(old).zip(minor(new)) {
        Some((old, new)) if new < old => Err(format!(
            "cluster.apiServer.image: Kubernetes cannot go back from 1.{old} to 1.{new}; \
             `osctl get machineconfig -o yaml` shows the images in use"
        )),
        Some((old, new)) if new - old > 1 => Err(format!(
            "cluster.apiServer.image: Kubernetes cannot skip from 1.{old} to 1.{new}; use `osctl upgrade-k8s` for each step"
        )),
        _ => Ok(()),
    }
}

/// Changes to a bootstrapped node that are allowed, but leave the user something to do.
pub fn warnings(old: &Config, new: &Config, node_name: Option<&str>) -> Vec<String> {
    let mut warnings = Vec::new();
    if let (Hostname::Explicit(name), Some(current)) = (&new.network.hostname, node_name)
        && new.kubernetes_enabled
        && name.split('.').next() != Some(current)
    {
        warnings.push(format!(
            "the new hostname makes this a new Node, and pods and local volumes stay bound to the old one; \
             afterwards run `kubectl delete node {current}`"
        ));
    }
    if old.kubernetes_enabled && !new.kubernetes_enabled {
        warnings.push("Kubernetes is turned off, and its pods are stopped without a drain".to_owned());
    }
    warnings
}

#[cfg(test)]
mod tests {
    use corten_config::StockImage;

    use super::*;
    use crate::machine_config::tests::new_config;

    #[test]
    fn a_ca_changes_only_once_both_configs_trust_both() {
        let [mut ours, mut theirs] = [new_config(), new_config()].map(|config| ApiTrust::of(&config).unwrap());
        assert_eq!(check_trust(&ours, &ours), Ok(()));
        assert!(check_trust(&ours, &theirs).unwrap_err().starts_with("machine.ca: "));
        theirs.accepted.push(ours.ca.certificate().clone());
        assert!(check_trust(&ours, &theirs).is_err());
        ours.accepted.push(theirs.ca.certificate().clone());
        assert_eq!(check_trust(&ours, &theirs), Ok(()));
    }

    #[test]
    fn a_cluster_keeps_its_keys_and_ranges() {
        let (old, other) = (new_config(), new_config());
        let refused = |change: &dyn Fn(&mut Config)| {
            let mut new = old.clone();
            change(&mut new);
            check_cluster(&old, &new).err().map(|error| error.split(':').next().unwrap().to_owned())
        };
        assert_eq!(refused(&|new| new.cluster.name.push('2')), None);
        assert_eq!(
            refused(&|new| new.control_plane.clone_from(&other.control_plane)).unwrap(),
            "cluster.secretboxEncryptionSecret"
        );
        assert_eq!(refused(&|new| new.cluster.service_subnets.clear()).unwrap(), "cluster.network.serviceSubnets");
        assert_eq!(refused(&|new| new.cluster.ca = other.cluster.ca.clone()).unwrap(), "cluster.ca");
    }

    #[test]
    fn the_api_server_goes_back_a_patch_but_no_minor_version() {
        let config = new_config();
        let at = |version| {
            let mut config = config.clone();
            config.control_plane.as_mut().unwrap().api_server.image = Some(StockImage::ApiServer.at(version));
            config
        };
        let defaults = DefaultVersions { kubernetes: "1.33.4".to_owned(), core_dns_image: String::new() };
        let check = |new: &Config| check_api_server(&at("1.34.3"), new, &defaults);
        assert_eq!(check(&at("1.34.1")), Ok(()));
        assert_eq!(check(&at("1.35.0")), Ok(()));
        assert!(check(&at("1.36.0")).unwrap_err().contains("skip from 1.34 to 1.36"));
        let mut unnamed = config.clone();
        unnamed.control_plane.as_mut().unwrap().api_server.image = None;
        for older in [at("1.33.4"), unnamed] {
            assert!(check(&older).unwrap_err().contains("back from 1.34 to 1.33"));
        }
    }

    #[test]
    fn only_a_different_hostname_draws_a_warning() {
        let old = new_config();
        let mut new = old.clone();
        new.network.hostname = Hostname::Explicit("one.example.com".to_owned());
        assert_eq!(warnings(&old, &new, Some("one")), [""; 0]);
        assert!(warnings(&old, &new, Some("two"))[0].ends_with("`kubectl delete node two`"));
    }
}

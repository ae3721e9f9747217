//! Which names and addresses a worker may have. No I/O.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use corten_config::MachineType;
use corten_pki::{San, is_dns_name};
use ipnet::IpNet;

use super::Refused;
use super::member::{Member, Members};

const MAX_MEMBERS: usize = 1000;
/// Of a member's addresses, and of its aliases.
const MAX_NAMES: usize = 32;

/// What a worker asks for.
#[derive(Clone, Debug)]
pub struct Claim {
    /// The handshake has proved these two.
    pub key: String,
    pub source: IpAddr,
    pub hostname: String,
    pub addresses: Vec<IpAddr>,
    pub aliases: Vec<San>,
    pub operating_system: String,
}

/// What belongs to the cluster and to no node.
#[derive(Default)]
pub struct Reserved {
    pub names: Vec<San>,
    pub subnets: Vec<IpNet>,
}

impl Reserved {
    fn has(&self, name: &San, members: &Members) -> bool {
        self.names.contains(name)
            || match name {
                San::Ip(address) => {
                    self.subnets.iter().any(|subnet| subnet.contains(address))
                        || members.values().any(|member| member.virtual_addresses.contains(address))
                }
                // The names of Services, which the API server calls with the same CA.
                San::Dns(name) => {
                    ["localhost", "kubernetes", "*"].contains(&first_label(name))
                        || name.split('.').skip(2).any(|label| label == "svc")
                        || name == corten_api::JOIN_SERVER_NAME
                }
            }
    }
}

fn first_label(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

/// The names that every node answers to.
pub fn everyones() -> [San; 3] {
    [San::Dns("localhost".to_owned()), San::Ip(Ipv4Addr::LOCALHOST.into()), San::Ip(Ipv6Addr::LOCALHOST.into())]
}

fn check_name(members: &Members, claim: &Claim, reserved: &Reserved) -> Result<(), Refused> {
    let (name, another) = (&claim.hostname, "give this node another hostname");
    if !is_dns_name(name) || *name != name.to_ascii_lowercase() {
        return Err(Refused(format!("the hostname is no DNS name in lower case; {another}")));
    }
    let san = San::Dns(name.clone());
    if reserved.has(&san, members) {
        return Err(Refused(format!("the name {name} is reserved for the cluster; {another}")));
    }
    match members.values().find(|other| other.node_id != claim.key && other.owns(&san)) {
        Some(other) if other.hostname == *name => Err(Refused(format!(
            "the name {name} is bound to the key of another node, last at {}; {another}, or if that node is gone run \
             `osctl member remove {name}`",
            other.addresses.first().map_or("no address".to_owned(), ToString::to_string)
        ))),
        Some(other) => Err(Refused(format!("the name {name} is in the certificate of {}; {another}", other.hostname))),
        None => Ok(()),
    }
}

/// Enters the worker with as much of its claim as is its own, and returns its entry. A refusal changes nothing.
pub fn bind(members: &mut Members, claim: &Claim, has_token: bool, reserved: &Reserved) -> Result<Member, Refused> {
    if !members.values().any(|member| member.node_id == claim.key) {
        if !has_token {
            return Err(Refused("machine.token is not this cluster's; apply a config with the right one".to_owned()));
        }
        if members.len() >= MAX_MEMBERS {
            return Err(Refused(format!("the cluster has {MAX_MEMBERS} members; see `osctl member remove`")));
        }
    }
    check_name(members, claim, reserved)?;
    members.retain(|_, member| member.node_id != claim.key);

    let is_open = |name: &San| !reserved.has(name, members) && !everyones().contains(name);
    let is_free = |name: &San| is_open(name) && !members.values().any(|other| other.owns(name));
    // Whoever calls from an address holds it now, as after DHCP has passed it on.
    let may_take = |address: IpAddr| {
        let on_control_plane = |other: &Member| other.is_control_plane() && other.addresses.contains(&address);
        address == claim.source && is_open(&address.into()) && !members.values().any(on_control_plane)
    };
    let mut seen = BTreeSet::from([San::Dns(claim.hostname.clone())]);
    let addresses = claim.addresses.iter().copied().filter(|address| {
        let is_unicast = !address.is_loopback() && !address.is_unspecified() && !address.is_multicast();
        is_unicast && (is_free(&(*address).into()) || may_take(*address)) && seen.insert((*address).into())
    });
    let addresses: Vec<_> = addresses.take(MAX_NAMES).collect();
    // Configs share their certSANs, so being listed there does not make a name this node's.
    let aliases = claim.aliases.iter().filter(|alias| {
        let is_own = match alias {
            San::Dns(name) => first_label(name) == first_label(&claim.hostname),
            San::Ip(address) => *address == claim.source || address.is_loopback(),
        };
        is_own && is_free(alias) && seen.insert((*alias).clone())
    });
    let aliases = aliases.take(MAX_NAMES).map(ToString::to_string).collect();

    for other in members.values_mut().filter(|other| !other.is_control_plane()) {
        other.addresses.retain(|address| !addresses.contains(address));
        other.aliases.retain(|alias| !alias.parse().is_ok_and(|address| addresses.contains(&address)));
    }
    let member = Member {
        node_id: claim.key.clone(),
        hostname: claim.hostname.clone(),
        role: MachineType::Worker,
        operating_system: claim.operating_system.chars().filter(|c| !c.is_control()).take(64).collect(),
        addresses,
        aliases,
        virtual_addresses: Vec::new(),
        api_server_port: None,
    };
    members.insert(member.hostname.clone(), member.clone());
    Ok(member)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn claim(key: &str, hostname: &str, addresses: &[&str], aliases: &[&str]) -> Claim {
        Claim {
            key: key.to_owned(),
            source: addresses[0].parse().unwrap(),
            hostname: hostname.to_owned(),
            addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
            aliases: aliases.iter().map(|alias| alias.parse().unwrap()).collect(),
            operating_system: String::new(),
        }
    }

    /// A control plane at .1 with the virtual IP .9, and a worker at .2.
    fn cluster() -> (Members, Reserved) {
        let names = vec!["api.example".parse().unwrap()];
        let (mut members, reserved) =
            (Members::new(), Reserved { names, subnets: vec!["10.96.0.0/12".parse().unwrap()] });
        bind(&mut members, &claim("cp", "cp", &["10.0.0.1"], &[]), true, &reserved).unwrap();
        let control_plane = members.get_mut("cp").unwrap();
        (control_plane.role, control_plane.virtual_addresses) = (MachineType::ControlPlane, vec![[10, 0, 0, 9].into()]);
        bind(&mut members, &claim("a", "a", &["10.0.0.2"], &[]), true, &reserved).unwrap();
        (members, reserved)
    }

    fn granted(claim: &Claim) -> Vec<String> {
        let (mut members, reserved) = cluster();
        bind(&mut members, claim, true, &reserved).unwrap().sans().map(|name| name.to_string()).collect()
    }

    #[test]
    fn a_worker_gets_only_what_is_its_own() {
        let addresses = ["10.0.0.3", "10.0.0.1", "10.0.0.2", "10.0.0.9", "10.96.0.1", "127.0.0.1", "fd00::3"];
        let aliases = ["api.lan", "api.example", "api.default.svc", "cp", "*.example", "other.lan", "10.0.0.4"];
        assert_eq!(granted(&claim("b", "api", &addresses, &aliases)), ["api", "api.lan", "10.0.0.3", "fd00::3"]);
    }

    #[test]
    fn calling_from_an_address_takes_it_from_a_worker_only() {
        assert_eq!(granted(&claim("b", "b", &["10.0.0.2"], &[])), ["b", "10.0.0.2"]);
        assert_eq!(granted(&claim("b", "b", &["10.0.0.1"], &[])), ["b"]);
        assert_eq!(granted(&claim("b", "b", &["10.0.0.9"], &[])), ["b"]);
    }

    #[test]
    fn a_name_stays_with_its_key_and_only_a_new_key_needs_the_token() {
        let (mut members, reserved) = cluster();
        let before = members.clone();
        for (name, has_token, cause) in [
            ("b", false, "machine.token"),
            ("a", true, "`osctl member remove a`"),
            ("cp", true, "bound to the key of another node"),
            ("kubernetes", true, "reserved"),
            ("api.example", true, "reserved"),
            (corten_api::JOIN_SERVER_NAME, true, "reserved"),
            ("10.0.0.1", true, "no DNS name"),
            ("A", true, "no DNS name"),
            ("../tokens", true, "no DNS name"),
        ] {
            let refusal = bind(&mut members, &claim("b", name, &["10.0.0.2"], &[]), has_token, &reserved).unwrap_err();
            assert!(refusal.0.contains(cause), "{name}: {refusal}");
            assert_eq!(members, before);
        }
        bind(&mut members, &claim("a", "renamed", &["10.0.0.5"], &[]), false, &reserved).unwrap();
        assert_eq!(Vec::from_iter(members.keys()), ["cp", "renamed"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_name_ever_has_two_owners_and_a_repeat_changes_nothing(claims in prop::collection::vec((
            "[abc]",
            "(a|b|c|cp)(\\.x)?",
            prop::collection::vec("10\\.0\\.0\\.[12349]", 1..4),
            prop::collection::vec("[abc](\\.x)?|10\\.0\\.0\\.[12349]", 0..3),
        ), 1..12)) {
            let (mut members, reserved) = cluster();
            let control_plane = members["cp"].clone();
            for (key, name, addresses, aliases) in claims {
                let [addresses, aliases] = [&addresses, &aliases].map(|all| Vec::from_iter(all.iter().map(String::as_str)));
                let claim = claim(&key, &name, &addresses, &aliases);
                let first = bind(&mut members, &claim, true, &reserved).ok();
                prop_assert_eq!(bind(&mut members, &claim, true, &reserved).ok(), first);
                let all: Vec<_> = members.values().flat_map(Member::sans).chain([San::Ip([10, 0, 0, 9].into())]).collect();
                prop_assert_eq!(BTreeSet::from_iter(&all).len(), all.len());
                prop_assert_eq!(&members["cp"], &control_plane);
            }
        }
    }
}

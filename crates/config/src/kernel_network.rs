//! The network that kernel arguments describe: `ip=`, dracut's `bond=` and `vlan=`, and two of Talos's own.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::{BOND_OPTIONS, check_new_link_name};
use crate::{Bond, DEFAULT_ROUTE_METRIC, Dhcp, Interface, LinkMatch, MAIN_TABLE, Route, VirtualLink, Vlan, parse_mac};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KernelNetwork {
    pub interfaces: Vec<Interface>,
    pub hostname: Option<String>,
    pub nameservers: Vec<IpAddr>,
    pub time_servers: Vec<IpAddr>,
    /// One for each argument that was passed over.
    pub errors: Vec<String>,
}

impl KernelNetwork {
    pub fn parse(arguments: &str) -> Self {
        let mut network = Self::default();
        for (key, value) in arguments.split_whitespace().filter_map(|word| word.split_once('=')) {
            let read = match key {
                "ip" => network.ip(value),
                "bond" => bond(value).map(|bond| network.interfaces.push(bond)),
                "vlan" => vlan(value).map(|vlan| network.interfaces.push(vlan)),
                "talos.hostname" => hostname(value).map(|name| network.hostname = name),
                "talos.network.interface.ignore" => {
                    network.interfaces.push(Interface { ignore: true, ..Interface::named(value) });
                    Ok(())
                }
                _ => Ok(()),
            };
            network.errors.extend(read.err().map(|error| format!("{key}={}: {error}", value.escape_debug())));
        }
        network
    }

    /// `address:server:gateway:netmask:hostname:link:method:dns:dns:ntp`, or `link:method`, or `method`.
    fn ip(&mut self, value: &str) -> Result<(), String> {
        let fields = match fields(value)[..] {
            ["dhcp" | "on" | "any" | "off" | "none"] => return Ok(()),
            [link, method] if link.parse::<IpAddr>().is_err() => vec!["", "", "", "", "", link, method],
            ref all if all.len() <= 10 => all.to_vec(),
            _ => return Err("there are more than 10 fields; an IPv6 address needs square brackets".into()),
        };
        let field = |index: usize| fields.get(index).copied().unwrap_or_default();
        let address = |index| {
            let parsed = Some(field(index)).filter(|text| !text.is_empty()).map(str::parse::<IpAddr>).transpose();
            parsed.map_err(|_| format!("field {} is not an IP address", index + 1))
        };
        let link = if field(5).is_empty() { LinkMatch::First } else { LinkMatch::Name(field(5).to_owned()) };
        let mut interface = Interface::new(link);
        match field(6) {
            "dhcp" | "on" | "any" => interface.dhcp = Some(Dhcp::default()),
            "dhcp6" => interface.dhcp6 = Some(Dhcp::default()),
            "" if field(0).is_empty() => interface.dhcp = Some(Dhcp::default()),
            "" | "off" | "none" | "static" | "auto6" => {}
            _ => return Err("the method is not one of off, none, static, dhcp, on, any, dhcp6 and auto6".into()),
        }
        if let Some(own) = address(0)? {
            interface.addresses.push(subnet(own, field(3)).ok_or("the netmask is not a mask or a prefix length")?);
        }
        if let Some(gateway) = address(2)?.filter(|gateway| !gateway.is_unspecified()) {
            let destination = IpNet::new_assert(gateway, 0).trunc();
            let (metric, table) = (DEFAULT_ROUTE_METRIC, MAIN_TABLE);
            let route = Route { destination, gateway: Some(gateway), source: None, metric, mtu: None, table };
            // A gateway outside the subnet, as hosting providers give, is still on the link.
            let is_link_local = matches!(gateway, IpAddr::V6(gateway) if gateway.is_unicast_link_local());
            if !is_link_local && !interface.addresses.iter().any(|subnet| subnet.contains(&gateway)) {
                interface.routes.push(Route { destination: gateway.into(), gateway: None, ..route.clone() });
            }
            interface.routes.push(route);
        }
        let (name, nameservers, time_server) = (hostname(field(4))?, [address(7)?, address(8)?], address(9)?);
        self.hostname = self.hostname.take().or(name);
        self.nameservers.extend(nameservers.into_iter().flatten());
        self.time_servers.extend(time_server);
        self.interfaces.push(interface);
        Ok(())
    }
}

/// Splits at the colons that are outside square brackets.
fn fields(value: &str) -> Vec<&str> {
    let mut bracketed = false;
    let separates = |letter: char| {
        bracketed = letter == '[' || bracketed && letter != ']';
        letter == ':' && !bracketed
    };
    value.split(separates).map(|field| field.trim_matches(['[', ']'])).collect()
}

fn subnet(address: IpAddr, mask: &str) -> Option<IpNet> {
    match (mask.parse::<IpAddr>(), mask.parse::<u8>()) {
        _ if mask.is_empty() => Some(address.into()),
        (Ok(mask), _) if mask.is_ipv4() == address.is_ipv4() => IpNet::with_netmask(address, mask).ok(),
        (_, length) => IpNet::new(address, length.ok()?).ok(),
    }
}

fn hostname(text: &str) -> Result<Option<String>, String> {
    match text {
        "" => Ok(None),
        _ if corten_pki::is_dns_name(text) && !text.contains('_') => Ok(Some(text.to_ascii_lowercase())),
        _ => Err("the hostname is not a DNS name".into()),
    }
}

/// `name:members:options:mtu`
fn bond(value: &str) -> Result<Interface, String> {
    let fields = fields(value);
    let field = |index: usize| fields.get(index).copied().filter(|field| !field.is_empty());
    let name = field(0).unwrap_or("bond0");
    check_new_link_name(name)?;
    let members = field(1).unwrap_or("eth0,eth1").split(',').map(|name| LinkMatch::Name(name.to_owned())).collect();
    let mut bond = Bond { members, ..Bond::default() };
    for option in field(2).into_iter().flat_map(|options| options.split(',')) {
        let (key, text) = option.split_once('=').unwrap_or((option, ""));
        match if key == "num_unsol_na" { "num_grat_arp" } else { key } {
            "primary" => bond.primary = Some(text.to_owned()),
            "ad_actor_system" => bond.actor_system = Some(parse_mac(text)?),
            "arp_ip_target" => {
                let targets: Result<_, _> = text.split(';').map(str::parse).collect();
                bond.targets = targets.map_err(|_| "arp_ip_target: expected addresses with semicolons between")?;
            }
            key => {
                let known = BOND_OPTIONS.iter().find(|(_, names, _)| names[0] == key);
                let (option, _, values) = known.ok_or_else(|| format!("{key:?} is not an option of bonds"))?;
                bond.options.insert(*option, values.parse(text).map_err(|error| format!("{key}: {error}"))?);
            }
        }
    }
    bond.settle()?;
    let mtu = field(3).map(str::parse).transpose().map_err(|_| "the MTU is not a number")?;
    Ok(Interface { mtu, made: Some(VirtualLink::Bond(bond)), ..Interface::named(name) })
}

/// `name:parent`, where the name ends in the VLAN's number, as in `eth0.5` or `vlan5`.
fn vlan(value: &str) -> Result<Interface, String> {
    let expected = "expected a name that ends in a number from 1 to 4094, and a parent, as in eth0.5:eth0";
    let (name, parent) = value.split_once(':').ok_or(expected)?;
    let number = name.rsplit_once('.').map(|parts| parts.1).or(name.strip_prefix("vlan"));
    let id = number.and_then(|number| number.parse().ok()).filter(|id| (1..=4094).contains(id)).ok_or(expected)?;
    let name = if name.contains('.') { crate::vlan_name(parent, id) } else { name.to_owned() };
    check_new_link_name(&name)?;
    let vlan = Vlan { parent: LinkMatch::Name(parent.to_owned()), id, service_tag: false };
    Ok(Interface { made: Some(VirtualLink::Vlan(vlan)), ..Interface::named(&name) })
}

//! The kinds of document that a config may hold.

use super::cluster::CLUSTER;
use super::machine::{MACHINE, NO_EXTENSIONS, REGISTRY_AUTH, REGISTRY_TLS};
use super::network::NO_MESH;
use super::network::{BOND_SHARED, CLOUD_VIP, DHCP, LINK, WIREGUARD_PEER};
use super::storage::{NO_VOLUME, VOLUME};
use super::{Field, Kind, Shape, choice, flag, key, number, port, record, records, text, texts};
use crate::model::{BOND_MODES, MAC_FAILOVERS};

/// Of the documents that Talos does not know.
pub const CORTEN_API_VERSION: &str = "corten/v1";

/// The `v1alpha1` document, which alone has no `kind`.
pub static MAIN: Kind = talos(record!(
    "",
    choice("version", &["v1alpha1"]),
    flag("debug").note("Copies the services' logs to the console."),
    flag("persist").quiet("true").never("a node always stores its config"),
    MACHINE,
    CLUSTER,
));

const fn talos(root: Field) -> Kind {
    Kind { api_version: "v1alpha1", root }
}

/// A document with these groups of keys.
macro_rules! document {
    ($kind:literal, $($group:expr),+ $(,)?) => {
        key($kind, Shape::Record(&[&[text("apiVersion"), text("kind")], $($group),+]))
    };
}

pub static KINDS: &[Kind] = &[
    Kind { api_version: CORTEN_API_VERSION, root: document!("KubernetesConfig", &[flag("enabled")]) },
    talos(document!("HostnameConfig", &[choice("auto", &["stable", "off"]), text("hostname")])),
    talos(document!("LinkConfig", LINK)),
    talos(document!("DHCPv4Config", DHCP)),
    talos(document!("ResolverConfig", RESOLVER)),
    talos(document!("StaticHostConfig", &[text("name"), texts("hostnames")])),
    talos(document!("DHCPv6Config", DHCP)),
    talos(document!("TimeSyncConfig", TIME_SYNC)),
    talos(document!(
        "LinkAliasConfig",
        &[
            text("name"),
            record!("selector", text("match").note("A part of CEL, which the page on the network describes."))
        ]
    )),
    talos(document!("DummyLinkConfig", LINK, &[text("hardwareAddr")])),
    talos(document!("BondConfig", LINK, BOND_SHARED, BOND)),
    talos(document!("BridgeConfig", LINK, BRIDGE)),
    talos(document!("VLANConfig", LINK, VLAN)),
    talos(document!("WireguardConfig", LINK, WIREGUARD)),
    talos(document!("EthernetConfig", ETHERNET)),
    talos(document!("Layer2VIPConfig", &[text("name"), text("link")]).on_control_planes()),
    talos(document!("HCloudVIPConfig", &[text("name"), text("link"), text("apiToken").secret()]).refused(CLOUD_VIP)),
    talos(document!("NetworkDefaultActionConfig", &[DEFAULT_ACTION])),
    talos(document!("NetworkRuleConfig", NETWORK_RULE)),
    talos(document!("KubeSpanEndpointsConfig", &[texts("extraAnnouncedEndpoints")]).refused(NO_MESH)),
    talos(document!("VolumeConfig", VOLUME).refused("the volume would have its default size and no encryption")),
    talos(document!("UserVolumeConfig", VOLUME, USER_VOLUME).refused(NO_VOLUME)),
    talos(document!("RawVolumeConfig", VOLUME).refused(NO_VOLUME)),
    talos(document!("SwapVolumeConfig", VOLUME).refused(NO_VOLUME)),
    talos(document!("ExistingVolumeConfig", EXISTING_VOLUME).refused(NO_VOLUME)),
    talos(
        document!("ZswapConfig", &[key("maxPoolPercent", Shape::Integer(100)), flag("shrinkerEnabled")])
            .refused("there would be no swap"),
    ),
    talos(document!("RegistryMirrorConfig", REGISTRY_MIRROR)),
    talos(document!("RegistryAuthConfig", &[text("name")], REGISTRY_AUTH)),
    talos(document!("RegistryTLSConfig", &[text("name")], REGISTRY_TLS)),
    talos(document!("EventSinkConfig", &[text("endpoint")])),
    talos(document!("KmsgLogConfig", &[text("name"), text("url")])),
    talos(document!("WatchdogTimerConfig", &[text("device"), text("timeout")])),
    talos(document!("TrustedRootsConfig", &[text("name"), text("certificates")])),
    talos(
        document!("PCIDriverRebindConfig", &[text("name"), text("targetDriver")])
            .later_so("the device keeps its driver"),
    ),
    talos(document!("OOMConfig", OOM).never("only the kernel ends processes for lack of memory")),
    talos(document!("ExtensionServiceConfig", EXTENSION_SERVICE).refused(NO_EXTENSIONS)),
    talos(
        document!("SideroLinkConfig", &[text("apiUrl").secret(), text("uniqueToken").secret()])
            .refused("Corten has no SideroLink, so the node would not be reached through it"),
    ),
];

const RESOLVER: &[Field] =
    &[records!("nameservers", text("address")), record!("searchDomains", texts("domains"), flag("disableDefault"))];

const TIME_SYNC: &[Field] =
    &[flag("enabled"), text("bootTimeout"), record!("ntp", texts("servers")), record!("ptp", texts("devices"))];

const BOND: &[Field] = &[
    text("hardwareAddr"),
    texts("links"),
    choice("bondMode", BOND_MODES),
    texts("arpIpTargets"),
    texts("nsIp6Targets"),
    choice("failOverMac", MAC_FAILOVERS),
    choice("adLACPActive", &["on", "off"]),
    number("resendIGMP"),
    number("tlbLogicalLb"),
    number("peerNotifDelay"),
    number("missedMax"),
];

const BRIDGE: &[Field] =
    &[text("hardwareAddr"), texts("links"), record!("stp", flag("enabled")), record!("vlan", flag("filtering"))];

const VLAN: &[Field] =
    &[key("vlanID", Shape::Integer(4094)), choice("vlanMode", &["802.1q", "802.1ad"]), text("parent")];

const WIREGUARD: &[Field] = &[
    text("privateKey").secret(),
    port("listenPort"),
    number("firewallMark"),
    key("peers", Shape::List(&Shape::Record(&[WIREGUARD_PEER, &[text("presharedKey").secret()]]))),
];

const ETHERNET: &[Field] = &[
    text("name"),
    key("features", Shape::Map(&Shape::Bool)),
    record!(
        "rings",
        number("rx"),
        number("tx"),
        number("rx-mini"),
        number("rx-jumbo"),
        number("rx-buf-len"),
        number("cqe-size"),
        flag("tx-push"),
        flag("rx-push"),
        number("tx-push-buf-len"),
        flag("tcp-data-split"),
    ),
    record!("channels", number("rx"), number("tx"), number("other"), number("combined")),
    texts("wakeOnLan"),
];

const DEFAULT_ACTION: Field = choice("ingress", &["accept", "block"]);

const NETWORK_RULE: &[Field] = &[
    text("name"),
    record!("portSelector", texts("ports").replaced(), choice("protocol", &["tcp", "udp", "icmp", "icmpv6"])),
    records!("ingress", text("subnet"), text("except")).replaced(),
];

const USER_VOLUME: &[Field] = &[
    choice("volumeType", &["directory", "disk", "partition"]),
    record!("filesystem", choice("type", &["ext4", "xfs"]), flag("projectQuotaSupport")),
];

const EXISTING_VOLUME: &[Field] =
    &[text("name"), record!("discovery", record!("volumeSelector", text("match"))), record!("mount", flag("readOnly"))];

const REGISTRY_MIRROR: &[Field] =
    &[text("name"), records!("endpoints", text("url"), flag("overridePath")), flag("skipFallback")];

const OOM: &[Field] = &[text("triggerExpression"), text("cgroupRankingExpression"), text("sampleInterval")];

const EXTENSION_SERVICE: &[Field] = &[
    text("name"),
    records!("configFiles", text("content").secret(), text("mountPath")).merged_by(&["mountPath"]),
    texts("environment").secret(),
];

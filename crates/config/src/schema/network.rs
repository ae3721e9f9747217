//! The keys under `machine.network`, and the groups that network documents share.

use super::{Field, Shape, choice, flag, key, number, port, record, records, text, texts};
use crate::model::{
    AGGREGATOR_CHOICES, ARP_QUORUMS, ARP_VALIDATIONS, BOND_MODES, HASH_POLICIES, LACP_RATES, RESELECTIONS,
};

pub(super) const NO_MESH: &str = "traffic between nodes would not be tunnelled";

pub(super) const NETWORK: Field = record!(
    "network",
    text("hostname"),
    INTERFACES,
    texts("nameservers"),
    texts("searchDomains"),
    records!("extraHostEntries", text("ip"), texts("aliases")),
    record!(
        "kubespan",
        flag("enabled"),
        flag("advertiseKubernetesNetworks"),
        flag("allowDownPeerBypass"),
        flag("harvestExtraEndpoints"),
        number("mtu"),
        record!("filters", texts("endpoints"), texts("excludeAdvertisedNetworks")),
    )
    .refused(NO_MESH),
    flag("disableSearchDomain"),
);

pub(super) const CLOUD_VIP: &str = "no node calls a cloud's API to move an address; use its load balancer";

const INTERFACES: Field = records!(
    "interfaces",
    text("interface"),
    key("deviceSelector", SELECTOR),
    texts("addresses"),
    text("cidr"),
    ROUTES,
    BOND,
    record!("bridge", texts("interfaces"), record!("stp", flag("enabled")), record!("vlan", flag("vlanFiltering"))),
    record!("bridgePort", text("master")),
    records!(
        "vlans",
        texts("addresses"),
        text("cidr"),
        ROUTES,
        flag("dhcp"),
        VLAN_ID,
        number("mtu"),
        VIP,
        DHCP_OPTIONS
    )
    .merged_by(&["vlanId"]),
    number("mtu"),
    flag("dhcp"),
    flag("ignore"),
    flag("dummy"),
    DHCP_OPTIONS,
    record!(
        "wireguard",
        text("privateKey").secret(),
        port("listenPort"),
        number("firewallMark"),
        key("peers", Shape::List(&Shape::Record(&[WIREGUARD_PEER]))),
    ),
    VIP,
)
.merged_by(&["interface", "deviceSelector"]);

const VLAN_ID: Field = key("vlanId", Shape::Integer(4094));

const SELECTOR: Shape = Shape::Record(&[&[
    text("busPath"),
    text("hardwareAddr"),
    text("permanentAddr"),
    text("pciID"),
    text("driver"),
    flag("physical"),
]]);

const ROUTES: Field =
    records!("routes", text("network"), text("gateway"), text("source"), number("metric"), number("mtu"));

const DHCP_OPTIONS: Field = record!("dhcpOptions", number("routeMetric"), flag("ipv4"), flag("ipv6"), text("duidv6"));

const VIP: Field = record!(
    "vip",
    text("ip"),
    record!("equinixMetal", text("apiToken").secret()).refused(CLOUD_VIP),
    record!("hcloud", text("apiToken").secret()).refused(CLOUD_VIP)
)
.on_control_planes();

pub(super) const WIREGUARD_PEER: &[Field] =
    &[text("publicKey"), text("endpoint"), text("persistentKeepaliveInterval"), texts("allowedIPs")];

/// The bond settings that both forms spell alike.
pub(super) const BOND_SHARED: &[Field] = &[
    choice("xmitHashPolicy", HASH_POLICIES),
    choice("lacpRate", LACP_RATES),
    choice("arpValidate", ARP_VALIDATIONS),
    choice("arpAllTargets", ARP_QUORUMS),
    choice("primaryReselect", RESELECTIONS),
    choice("adSelect", AGGREGATOR_CHOICES),
    flag("useCarrier"),
    number("miimon").note("100 unless the ARP monitor is on."),
    number("updelay"),
    number("downdelay"),
    number("arpInterval"),
    number("minLinks"),
    number("lpInterval"),
    number("packetsPerSlave"),
    number("numPeerNotif"),
    number("allSlavesActive"),
    number("adActorSysPrio"),
    number("adUserPortKey"),
];

const BOND: Field = key(
    "bond",
    Shape::Record(&[
        BOND_SHARED,
        &[
            texts("interfaces"),
            key("deviceSelectors", Shape::List(&SELECTOR)),
            texts("arpIPTarget"),
            choice("mode", BOND_MODES),
            text("adActorSystem"),
            text("primary"),
            text("failOverMac"),
            number("resendIgmp"),
            number("tlbDynamicLb"),
            number("peerNotifyDelay"),
        ],
    ]),
);

/// What every document that describes a link has.
pub(super) const LINK: &[Field] = &[
    text("name"),
    flag("up"),
    number("mtu"),
    records!("addresses", text("address"), number("routePriority")),
    records!(
        "routes",
        text("destination"),
        text("gateway"),
        text("source"),
        number("metric"),
        number("mtu"),
        text("table"),
    ),
    flag("multicast"),
];

pub(super) const DHCP: &[Field] = &[
    text("name"),
    number("routeMetric"),
    flag("ignoreHostname"),
    choice("clientIdentifier", &["none", "mac", "duid"]).note("DHCPv6 must send one, so there `none` means `mac`."),
    text("duidRaw"),
];

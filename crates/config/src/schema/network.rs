//! The keys under `machine.network`, and the groups that network documents share.

use super::{Field, Shape, choice, flag, key, number, port, record, records, text, texts};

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

pub(super) const NO_LINK: &str = "the link is not created";
pub(super) const CLOUD_VIP: &str = "no node calls a cloud's API to move an address; use its load balancer";

const INTERFACES: Field = records!(
    "interfaces",
    text("interface"),
    key("deviceSelector", SELECTOR),
    texts("addresses"),
    text("cidr"),
    ROUTES,
    BOND.later_so(NO_LINK),
    record!("bridge", texts("interfaces"), record!("stp", flag("enabled")), record!("vlan", flag("vlanFiltering")))
        .later_so(NO_LINK),
    record!("bridgePort", text("master")).later(),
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
    .merged_by(&["vlanId"])
    .later_so(NO_LINK),
    number("mtu"),
    flag("dhcp"),
    flag("ignore"),
    flag("dummy").later_so(NO_LINK),
    DHCP_OPTIONS,
    record!(
        "wireguard",
        text("privateKey").secret(),
        port("listenPort"),
        number("firewallMark"),
        key("peers", Shape::List(&Shape::Record(&[WIREGUARD_PEER]))),
    )
    .later_so(NO_LINK),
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

const DHCP_OPTIONS: Field =
    record!("dhcpOptions", number("routeMetric"), flag("ipv4"), flag("ipv6").later(), text("duidv6").later());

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
    choice("xmitHashPolicy", &["layer2", "layer3+4", "layer2+3", "encap2+3", "encap3+4"]),
    choice("lacpRate", &["slow", "fast"]),
    choice("arpValidate", &["none", "active", "backup", "all", "filter", "filter-active", "filter-backup"]),
    choice("arpAllTargets", &["any", "all"]),
    choice("primaryReselect", &["always", "better", "failure"]),
    choice("adSelect", &["stable", "bandwidth", "count"]),
    flag("useCarrier"),
    number("miimon"),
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

pub(super) const BOND_MODES: &[&str] =
    &["balance-rr", "active-backup", "balance-xor", "broadcast", "802.3ad", "balance-tlb", "balance-alb"];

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
    flag("up").quiet("true").later_so("the link is brought up"),
    number("mtu"),
    records!("addresses", text("address"), number("routePriority").quiet("0").later()),
    records!(
        "routes",
        text("destination"),
        text("gateway"),
        text("source"),
        number("metric"),
        number("mtu"),
        text("table").quiet("main").later_so("the route is not added"),
    ),
    flag("multicast").quiet("true").later(),
];

pub(super) const DHCP: &[Field] = &[
    text("name"),
    number("routeMetric"),
    flag("ignoreHostname"),
    choice("clientIdentifier", &["none", "mac", "duid"]).quiet("mac").later_so("the MAC address identifies the client"),
    text("duidRaw").later(),
];

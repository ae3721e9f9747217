//! The keys under `cluster`.

use super::{Field, choice, flag, key_pair, object, port, record, records, text, text_map, texts};

pub(super) const CLUSTER: Field = record!(
    "cluster",
    text("id"),
    text("secret").secret(),
    record!("controlPlane", text("endpoint"), port("localAPIServerPort")),
    text("clusterName"),
    NETWORK,
    text("token").secret(),
    text("aescbcEncryptionSecret").secret().on_control_planes(),
    text("secretboxEncryptionSecret").secret().on_control_planes(),
    key_pair("ca"),
    records!("acceptedCAs", text("crt")),
    key_pair("aggregatorCA").on_control_planes(),
    record!("serviceAccount", text("key").secret()).on_control_planes(),
    API_SERVER,
    record!(
        "controllerManager",
        text("image"),
        text_map("extraArgs"),
        EXTRA_VOLUMES,
        text_map("env").secret(),
        RESOURCES
    )
    .on_control_planes(),
    record!(
        "proxy",
        flag("disabled"),
        text("image"),
        text("mode").quiet("nftables").never("kube-proxy runs in nftables mode"),
        text_map("extraArgs"),
    ),
    record!(
        "scheduler",
        text("image"),
        text_map("extraArgs"),
        EXTRA_VOLUMES,
        text_map("env").secret(),
        RESOURCES,
        object("config"),
    )
    .on_control_planes(),
    DISCOVERY,
    record!(
        "etcd",
        text("image").never("the bundled etcd always runs"),
        key_pair("ca"),
        text_map("extraArgs"),
        text("subnet"),
        texts("advertisedSubnets"),
        texts("listenSubnets"),
    )
    .on_control_planes(),
    record!("coreDNS", flag("disabled"), text("image")),
    record!("externalCloudProvider", flag("enabled"), texts("manifests").on_control_planes()),
    texts("extraManifests").on_control_planes().note(NEVER_DELETED),
    text_map("extraManifestHeaders").secret().on_control_planes(),
    records!("inlineManifests", text("name"), text("contents").secret()).on_control_planes().note(NEVER_DELETED),
    record!("adminKubeconfig", text("certLifetime")).on_control_planes(),
    flag("allowSchedulingOnMasters").on_control_planes(),
    flag("allowSchedulingOnControlPlanes").on_control_planes(),
);

const NEVER_DELETED: &str = "Objects are created and updated, and never deleted.";
const EXTRA_VOLUMES: Field = records!("extraVolumes", text("hostPath"), text("mountPath"), flag("readonly"));
const RESOURCES: Field =
    record!("resources", object("requests"), object("limits")).note("They set the service's cgroup.");

const NETWORK: Field = record!(
    "network",
    record!(
        "cni",
        choice("name", &["flannel", "custom", "none"]),
        texts("urls").note("Control planes apply them when `name` is `custom`."),
        record!("flannel", texts("extraArgs")).never("the pod network is built in, and flannel does not run"),
    ),
    text("dnsDomain"),
    texts("podSubnets").replaced(),
    texts("serviceSubnets").replaced(),
);

const API_SERVER: Field = record!(
    "apiServer",
    text("image"),
    text_map("extraArgs"),
    EXTRA_VOLUMES,
    text_map("env").secret(),
    texts("certSANs"),
    flag("disablePodSecurityPolicy").quiet("true").never("Kubernetes no longer has PodSecurityPolicy"),
    records!("admissionControl", text("name"), object("configuration")).merged_by(&["name"]),
    object("auditPolicy").replaced(),
    RESOURCES,
    records!("authorizationConfig", text("type"), text("name"), object("webhook"))
        .note("Node and RBAC go first unless the list names them."),
)
.on_control_planes();

const DISCOVERY: Field = record!(
    "discovery",
    flag("enabled"),
    record!(
        "registries",
        record!("kubernetes", flag("disabled").quiet("true")),
        record!("service", flag("disabled").quiet("true"), text("endpoint")),
    ),
)
.never("no discovery service is ever contacted");

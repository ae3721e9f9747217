//! The keys under `machine`.

use super::network::NETWORK;
use super::storage::{DISKS, SYSTEM_DISK_ENCRYPTION};
use super::{Field, Shape, choice, flag, key, key_pair, number, object, port, record, records, text, text_map, texts};

pub(super) const NO_EXTENSIONS: &str = "Talos system extensions do not run on Corten";
const UEFI_ONLY: &str = "Corten boots through UEFI and systemd-boot only";

pub(super) const MACHINE: Field = record!(
    "machine",
    choice("type", &["controlplane", "worker", "init", "join"]),
    text("token").secret(),
    key_pair("ca").note("It changes only to a CA that `acceptedCAs` already lists."),
    records!("acceptedCAs", text("crt")),
    texts("certSANs"),
    record!("controlPlane", record!("controllerManager", flag("disabled")), record!("scheduler", flag("disabled")))
        .on_control_planes(),
    KUBELET,
    key("pods", Shape::List(&Shape::Object)).secret(),
    NETWORK,
    DISKS,
    INSTALL,
    records!(
        "files",
        text("content").secret(),
        number("permissions"),
        text("path"),
        choice("op", &["create", "append", "overwrite"])
    )
    .note("Only in `/var`, `/etc`, `/opt` and `/usr/libexec/kubernetes`. `create` and `overwrite` do the same."),
    text_map("env").secret().note("For containerd and Kubernetes. Proxies apply to what the node downloads."),
    record!("time", flag("disabled"), texts("servers"), text("bootTimeout")),
    text_map("sysctls"),
    text_map("sysfs"),
    REGISTRIES,
    SYSTEM_DISK_ENCRYPTION,
    FEATURES,
    record!("udev", texts("rules")),
    record!(
        "logging",
        records!("destinations", text("endpoint"), choice("format", &["json_lines"]), text_map("extraTags"))
    ),
    record!("kernel", records!("modules", text("name"), texts("parameters")))
        .note("Only modules that the image holds."),
    records!("seccompProfiles", text("name"), object("value")),
    object("baseRuntimeSpecOverrides"),
    text_map("nodeLabels").note("A worker cannot give itself most labels under `kubernetes.io` and `k8s.io`."),
    text_map("nodeAnnotations"),
    text_map("nodeTaints").note("A worker sets them only when it registers."),
);

const fn id_mappings(name: &'static str) -> Field {
    records!(name, number("containerID"), number("hostID"), number("size")).never("the kubelet runs as root")
}

const KUBELET: Field = record!(
    "kubelet",
    text("image"),
    texts("clusterDNS"),
    text_map("extraArgs"),
    records!(
        "extraMounts",
        text("destination"),
        text("type"),
        text("source"),
        texts("options"),
        id_mappings("uidMappings"),
        id_mappings("gidMappings"),
    )
    .note("The kubelet sees the whole host, so a mount of a path onto itself only makes the folder."),
    object("extraConfig"),
    object("credentialProviderConfig").secret().note("The programs go in `/opt/kubelet/credentialproviders`."),
    flag("defaultRuntimeSeccompProfileEnabled"),
    flag("registerWithFQDN").note("A change makes a new Node."),
    record!("nodeIP", texts("validSubnets")),
    flag("skipNodeRegistration"),
    flag("disableManifestsDirectory"),
);

const INSTALL: Field = record!(
    "install",
    text("disk"),
    record!(
        "diskSelector",
        text("size"),
        text("name"),
        text("model"),
        text("serial"),
        text("modalias"),
        text("uuid"),
        text("wwid"),
        choice("type", &["ssd", "hdd", "nvme", "sd"]),
        text("busPath"),
    ),
    texts("extraKernelArgs").note("They get one try at the next boot, and stay if the API comes up."),
    text("image").never("a node installs the image that it booted"),
    records!("extensions", text("image")).refused(NO_EXTENSIONS),
    flag("bootloader").quiet("true").never("the boot loader is always installed"),
    flag("wipe"),
    flag("legacyBIOSSupport").never(UEFI_ONLY),
    flag("grubUseUKICmdline").quiet("true").never(UEFI_ONLY),
);

const MIRROR: Field = record!("", texts("endpoints"), flag("overridePath"), flag("skipFallback"));

pub(super) const REGISTRY_TLS: &[Field] = &[
    record!("clientIdentity", text("cert"), text("crt"), text("key").secret())
        .replaced()
        .note("talosctl takes only `cert` in a document, and only `crt` under `machine.registries`."),
    text("ca"),
    flag("insecureSkipVerify"),
];
pub(super) const REGISTRY_AUTH: &[Field] =
    &[text("username"), text("password").secret(), text("auth").secret(), text("identityToken").secret()];
const REGISTRY: Field =
    record!("", key("tls", Shape::Record(&[REGISTRY_TLS])), key("auth", Shape::Record(&[REGISTRY_AUTH])));

const REGISTRIES: Field =
    record!("registries", key("mirrors", Shape::Map(&MIRROR.shape)), key("config", Shape::Map(&REGISTRY.shape)));

const FEATURES: Field = record!(
    "features",
    flag("rbac").quiet("true").never("roles are always checked"),
    flag("stableHostname"),
    record!("kubernetesTalosAPIAccess", flag("enabled"), texts("allowedRoles"), texts("allowedKubernetesNamespaces"))
        .later(),
    flag("apidCheckExtKeyUsage").quiet("true").never("a client certificate's usage is always checked"),
    flag("diskQuotaSupport").later(),
    record!("kubePrism", flag("enabled"), port("port"))
        .note("It is on unless `enabled` is false, on port 7445 by default."),
    record!("hostDNS", flag("enabled"), flag("forwardKubeDNSToHost"), flag("resolveMemberNames")),
    record!("imageCache", flag("localEnabled")).later(),
    text("nodeAddressSortAlgorithm")
        .note("`v1` or `v2`. It orders the addresses of one link; links rank by their default routes."),
);

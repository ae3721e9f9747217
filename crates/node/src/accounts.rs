//! The users that services run as. They own files in `/var`, so an id never changes.

/// A user and the group of the same name and id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account {
    pub name: &'static str,
    pub id: u32,
}

const fn account(name: &'static str, id: u32) -> Account {
    Account { name, id }
}

pub const ROOT: Account = account("root", 0);
pub const APID: Account = account("apid", 50);
pub const DNS: Account = account("dns", 53);
pub const ETCD: Account = account("etcd", 60);
pub const API_SERVER: Account = account("kube-apiserver", 61);
pub const CONTROLLER_MANAGER: Account = account("kube-controller-manager", 62);
pub const SCHEDULER: Account = account("kube-scheduler", 63);
pub const KUBE_PROXY: Account = account("kube-proxy", 64);
pub const KUBE_PRISM: Account = account("kube-prism", 69);

/// The rows of `/etc/passwd` and `/etc/group`.
pub const ALL: [Account; 9] =
    [ROOT, APID, DNS, ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER, KUBE_PROXY, KUBE_PRISM];

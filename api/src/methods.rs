//! The role table. A method that is not here is served to nobody.

use tonic::Status;

use crate::caller::{Access, Role};

/// How a method's replies are laid out, which is all that apid needs to label them with a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replies {
    /// One reply, whose field 1 is a list of messages that each have `common.Metadata` as field 1.
    Envelope,
    /// A stream of messages that each have `common.Metadata` as field 1.
    Stream,
    /// One reply with no place for a node's name.
    Bare,
    /// A stream of replies with no place for a node's name.
    BareStream,
}

impl Replies {
    pub fn streams(self) -> bool {
        matches!(self, Replies::Stream | Replies::BareStream)
    }
}

#[derive(Debug)]
pub struct Method {
    pub path: &'static str,
    /// A caller needs one of these.
    pub roles: &'static [Role],
    pub replies: Replies,
    /// Whether a node with no config serves it, to anyone.
    pub in_maintenance: bool,
}

const ADMIN: &[Role] = &[Role::Admin];
const OPERATOR: &[Role] = &[Role::Admin, Role::Operator];
const BACKUP: &[Role] = &[Role::Admin, Role::Operator, Role::EtcdBackup];
const ANY: &[Role] = &[Role::Admin, Role::Operator, Role::Reader, Role::EtcdBackup];
const READER: &[Role] = &[Role::Admin, Role::Operator, Role::Reader];
/// No role: these are served on the port for joining, and only there.
const JOINING: &[Role] = &[];

const fn method(path: &'static str, roles: &'static [Role], replies: Replies) -> Method {
    Method { path, roles, replies, in_maintenance: false }
}

/// machined itself keeps sensitive resources from all but admins.
pub const METHODS: &[Method] = &[
    method("/cluster.ClusterService/HealthCheck", READER, Replies::Stream),
    method("/corten.v1.BackupService/GetBackup", BACKUP, Replies::Stream),
    method("/corten.v1.BackupService/ListBackups", ANY, Replies::Envelope),
    method("/corten.v1.BackupService/RecoverFromBackup", ADMIN, Replies::Envelope),
    method("/corten.v1.BackupService/TakeBackup", OPERATOR, Replies::Envelope),
    method("/corten.v1.CertificateService/IssueKubeconfig", ADMIN, Replies::Envelope),
    method("/corten.v1.CertificateService/ListCertificates", READER, Replies::Envelope),
    method("/corten.v1.CertificateService/RevokeCertificate", ADMIN, Replies::Envelope),
    method("/corten.v1.ConfigService/Confirm", ADMIN, Replies::Envelope),
    method("/corten.v1.ConfigService/GetConfig", ADMIN, Replies::Envelope),
    method("/corten.v1.ConfigService/ListRevisions", READER, Replies::Envelope),
    method("/corten.v1.EncryptionService/BeginKeyRotation", ADMIN, Replies::Envelope),
    method("/corten.v1.EncryptionService/GetKeyRotation", READER, Replies::Envelope),
    method("/corten.v1.EtcdService/Rejoin", ADMIN, Replies::Envelope),
    method("/corten.v1.EtcdService/SaveSnapshot", OPERATOR, Replies::Envelope),
    method("/corten.v1.ImageService/Import", ADMIN, Replies::Envelope),
    method("/corten.v1.JoinService/Leave", JOINING, Replies::Bare),
    method("/corten.v1.JoinService/ListMembers", JOINING, Replies::Bare),
    method("/corten.v1.JoinService/Redeem", JOINING, Replies::Bare),
    method("/corten.v1.JoinService/Sync", JOINING, Replies::Bare),
    method("/corten.v1.KubernetesService/UpgradeKubernetes", ADMIN, Replies::Stream),
    method("/corten.v1.MemberService/CreateToken", ADMIN, Replies::Envelope),
    method("/corten.v1.MemberService/Join", ADMIN, Replies::Envelope).also_in_maintenance(),
    method("/corten.v1.MemberService/ListTokens", ADMIN, Replies::Envelope),
    method("/corten.v1.MemberService/RemoveMember", ADMIN, Replies::Envelope),
    method("/corten.v1.MemberService/RevokeToken", ADMIN, Replies::Envelope),
    method("/corten.v1.PolicyService/ApplyPolicy", ADMIN, Replies::Envelope),
    method("/corten.v1.PolicyService/GetPolicy", READER, Replies::Envelope),
    method("/corten.v1.UpgradeService/AddKey", ADMIN, Replies::Envelope),
    method("/corten.v1.UpgradeService/Install", ADMIN, Replies::Stream),
    method("/corten.v1.UpgradeService/ListKeys", READER, Replies::Envelope),
    method("/corten.v1.UpgradeService/RemoveKey", ADMIN, Replies::Envelope),
    method("/cosi.resource.State/Get", READER, Replies::Bare).also_in_maintenance(),
    method("/cosi.resource.State/List", READER, Replies::BareStream).also_in_maintenance(),
    method("/cosi.resource.State/Watch", READER, Replies::BareStream).also_in_maintenance(),
    method("/machine.MachineService/ApplyConfiguration", ADMIN, Replies::Envelope).also_in_maintenance(),
    method("/machine.MachineService/Bootstrap", ADMIN, Replies::Envelope),
    method("/machine.MachineService/Dmesg", READER, Replies::Stream),
    method("/machine.MachineService/EtcdAlarmDisarm", OPERATOR, Replies::Envelope),
    method("/machine.MachineService/EtcdAlarmList", ANY, Replies::Envelope),
    method("/machine.MachineService/EtcdDefragment", OPERATOR, Replies::Envelope),
    method("/machine.MachineService/EtcdForfeitLeadership", ADMIN, Replies::Envelope),
    method("/machine.MachineService/EtcdLeaveCluster", ADMIN, Replies::Envelope),
    method("/machine.MachineService/EtcdMemberList", ANY, Replies::Envelope),
    method("/machine.MachineService/EtcdRecover", ADMIN, Replies::Envelope),
    method("/machine.MachineService/EtcdRemoveMemberByID", ADMIN, Replies::Envelope),
    method("/machine.MachineService/EtcdSnapshot", BACKUP, Replies::Stream),
    method("/machine.MachineService/EtcdStatus", ANY, Replies::Envelope),
    method("/machine.MachineService/Events", READER, Replies::Stream),
    method("/machine.MachineService/GenerateClientConfiguration", ADMIN, Replies::Envelope),
    method("/machine.MachineService/Hostname", READER, Replies::Envelope).also_in_maintenance(),
    method("/machine.MachineService/ImageList", READER, Replies::Stream),
    method("/machine.MachineService/ImagePull", OPERATOR, Replies::Envelope),
    method("/machine.MachineService/Kubeconfig", ADMIN, Replies::Stream),
    method("/machine.MachineService/Logs", READER, Replies::Stream),
    method("/machine.MachineService/LogsContainers", READER, Replies::Envelope),
    method("/machine.MachineService/Memory", READER, Replies::Envelope).also_in_maintenance(),
    method("/machine.MachineService/Read", ADMIN, Replies::Stream),
    method("/machine.MachineService/Reboot", OPERATOR, Replies::Envelope),
    method("/machine.MachineService/Reset", ADMIN, Replies::Envelope),
    method("/machine.MachineService/Rollback", ADMIN, Replies::Envelope),
    method("/machine.MachineService/ServiceList", READER, Replies::Envelope),
    method("/machine.MachineService/ServiceRestart", OPERATOR, Replies::Envelope),
    method("/machine.MachineService/ServiceStart", OPERATOR, Replies::Envelope),
    method("/machine.MachineService/ServiceStop", OPERATOR, Replies::Envelope),
    method("/machine.MachineService/Shutdown", OPERATOR, Replies::Envelope),
    method("/machine.MachineService/Upgrade", ADMIN, Replies::Envelope),
    method("/machine.MachineService/Version", READER, Replies::Envelope).also_in_maintenance(),
    method("/storage.StorageService/Disks", READER, Replies::Envelope).also_in_maintenance(),
    method("/time.TimeService/Time", READER, Replies::Envelope),
    method("/time.TimeService/TimeCheck", READER, Replies::Envelope),
];

impl Method {
    const fn also_in_maintenance(self) -> Method {
        Method { in_maintenance: true, ..self }
    }

    /// The method at `path`, if a caller with this access may call it.
    pub fn authorize(path: &str, access: &Access) -> Result<&'static Method, Status> {
        let Some(method) = METHODS.iter().find(|method| method.path == path) else {
            return Err(Status::unimplemented(format!("Corten does not serve {path}")));
        };
        match access {
            Access::Joining if method.roles == JOINING => Ok(method),
            Access::Joining => Err(Status::permission_denied(format!("{path} is served on port {}", crate::PORT))),
            Access::Maintenance if method.in_maintenance => Ok(method),
            Access::Maintenance => Err(Status::permission_denied(format!(
                "the node is in maintenance mode, which does not serve {path}: apply a config first"
            ))),
            Access::Roles(roles) if roles.iter().any(|role| method.roles.contains(role)) => Ok(method),
            Access::Roles(roles) => Err(Status::permission_denied(format!(
                "{path} needs one of the roles [{}], and the client certificate has [{}]",
                Role::list(method.roles),
                Role::list(roles)
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use prost::Message;
    use prost_types::FileDescriptorSet;

    use super::*;

    #[test]
    fn the_table_and_the_protos_have_the_same_methods_and_reply_layouts() {
        let files =
            FileDescriptorSet::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"))[..]).unwrap();
        let mut first_field = BTreeMap::new();
        for file in &files.file {
            for message in &file.message_type {
                let field = message.field.iter().find(|field| field.number() == 1);
                first_field
                    .insert(format!(".{}.{}", file.package(), message.name()), field.map_or("", |f| f.type_name()));
            }
        }
        let labelled = |message: &str| first_field.get(message) == Some(&".common.Metadata");
        let mut in_protos = BTreeMap::new();
        for file in &files.file {
            for (service, rpc) in file.service.iter().flat_map(|s| s.method.iter().map(move |rpc| (s, rpc))) {
                let replies = match rpc.server_streaming() {
                    true if labelled(rpc.output_type()) => Replies::Stream,
                    true => Replies::BareStream,
                    false if labelled(first_field[rpc.output_type()]) => Replies::Envelope,
                    false => Replies::Bare,
                };
                in_protos.insert(format!("/{}.{}/{}", file.package(), service.name(), rpc.name()), replies);
            }
        }
        let in_table: Vec<_> = METHODS.iter().map(|method| (method.path.to_owned(), method.replies)).collect();
        assert_eq!(in_table, Vec::from_iter(in_protos));
    }

    fn allowed(access: Access) -> Vec<&'static str> {
        let methods = METHODS.iter().filter(|method| Method::authorize(method.path, &access).is_ok());
        methods.map(|method| method.path.rsplit('/').next().unwrap()).collect()
    }

    #[test]
    fn maintenance_mode_serves_only_inspection_and_the_first_config() {
        let expected = ["Join", "Get", "List", "Watch", "ApplyConfiguration", "Hostname", "Memory", "Version", "Disks"];
        assert_eq!(allowed(Access::Maintenance), expected);
    }

    #[test]
    fn only_an_admin_reaches_secrets_or_changes_what_runs() {
        let others = allowed(Access::Roles(vec![Role::Operator, Role::Reader, Role::EtcdBackup]));
        let mut admin_only = allowed(Access::Roles(vec![Role::Admin]));
        admin_only.retain(|method| !others.contains(method));
        assert_eq!(
            admin_only,
            [
                "RecoverFromBackup",
                "IssueKubeconfig",
                "RevokeCertificate",
                "Confirm",
                "GetConfig",
                "BeginKeyRotation",
                "Rejoin",
                "Import",
                "UpgradeKubernetes",
                "CreateToken",
                "Join",
                "ListTokens",
                "RemoveMember",
                "RevokeToken",
                "ApplyPolicy",
                "AddKey",
                "Install",
                "RemoveKey",
                "ApplyConfiguration",
                "Bootstrap",
                "EtcdForfeitLeadership",
                "EtcdLeaveCluster",
                "EtcdRecover",
                "EtcdRemoveMemberByID",
                "GenerateClientConfiguration",
                "Kubeconfig",
                "Read",
                "Reset",
                "Rollback",
                "Upgrade"
            ]
        );
    }

    #[test]
    fn the_port_for_joining_serves_nothing_else() {
        assert_eq!(allowed(Access::Joining), ["Leave", "ListMembers", "Redeem", "Sync"]);
        assert!(!allowed(Access::Roles(Role::ALL.into())).contains(&"Sync"));
    }

    #[test]
    fn no_role_or_no_row_means_no_access() {
        assert!(allowed(Access::Roles(vec![])).is_empty());
        assert!(Method::authorize("/machine.MachineService/Copy", &Access::Roles(vec![Role::Admin])).is_err());
    }
}

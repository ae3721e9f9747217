//! Who makes a call. apid finds out from TLS and tells machined in request headers.

use std::fmt;
use std::net::SocketAddr;

use tonic::Status;
use tonic::metadata::{KeyRef, MetadataMap, MetadataValue};

/// Clients cannot send a header that starts with this: apid drops it.
const HEADER_PREFIX: &str = "corten-caller-";
const ACCESS_HEADER: &str = "corten-caller-access";
/// Binary, because a certificate can hold any name.
const NAME_HEADER: &str = "corten-caller-name-bin";
const PEER_HEADER: &str = "corten-caller-peer";
const MAINTENANCE: &str = "maintenance";
const JOINING: &str = "joining";

/// A role, which a client certificate holds as an organisation of its subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    Operator,
    Reader,
    EtcdBackup,
}

impl Role {
    pub const ALL: [Role; 4] = [Role::Admin, Role::Operator, Role::Reader, Role::EtcdBackup];

    pub fn name(self) -> &'static str {
        match self {
            Role::Admin => "os:admin",
            Role::Operator => "os:operator",
            Role::Reader => "os:reader",
            Role::EtcdBackup => "os:etcd:backup",
        }
    }

    pub fn from_name(name: &str) -> Option<Role> {
        Role::ALL.into_iter().find(|role| role.name() == name)
    }

    /// The roles' names, with commas between them.
    pub fn list(roles: &[Role]) -> String {
        roles.iter().map(|role| role.name()).collect::<Vec<_>>().join(", ")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// Anyone who could reach the node while it had no config.
    Maintenance,
    /// Anyone on the port for joining. The caller's name is the fingerprint of a key that it holds.
    Joining,
    /// The holder of a certificate from the node's CA.
    Roles(Vec<Role>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub access: Access,
    /// The certificate's subject. Empty in maintenance mode.
    pub name: String,
    pub peer: SocketAddr,
}

impl Caller {
    /// Whether the caller may see secrets, such as sensitive resources.
    pub fn is_admin(&self) -> bool {
        matches!(&self.access, Access::Roles(roles) if roles.contains(&Role::Admin))
    }

    /// Whether the caller showed no certificate. A node that has a config must not take another from them.
    pub fn is_anonymous(&self) -> bool {
        self.access == Access::Maintenance
    }

    /// Makes the headers name this caller, dropping whatever they claimed before.
    pub fn write_metadata(&self, metadata: &mut MetadataMap) -> Result<(), Status> {
        let names = metadata.keys().map(|key| match key {
            KeyRef::Ascii(key) => key.as_str(),
            KeyRef::Binary(key) => key.as_str(),
        });
        let claimed: Vec<_> = names.filter(|name| name.starts_with(HEADER_PREFIX)).map(str::to_owned).collect();
        for name in claimed {
            metadata.as_mut().remove(name);
        }
        let access = match &self.access {
            Access::Maintenance => MAINTENANCE.to_owned(),
            Access::Joining => JOINING.to_owned(),
            Access::Roles(roles) => Role::list(roles),
        };
        for (name, text) in [(ACCESS_HEADER, access), (PEER_HEADER, self.peer.to_string())] {
            metadata.insert(name, text.parse().map_err(|_| Status::internal("the caller does not fit a header"))?);
        }
        metadata.insert_bin(NAME_HEADER, MetadataValue::from_bytes(self.name.as_bytes()));
        Ok(())
    }

    /// Fails for a call that did not come through apid.
    pub fn from_metadata(metadata: &MetadataMap) -> Result<Caller, Status> {
        let read = || {
            let text = |name| metadata.get(name)?.to_str().ok();
            let access = match text(ACCESS_HEADER)? {
                MAINTENANCE => Access::Maintenance,
                JOINING => Access::Joining,
                roles => Access::Roles(roles.split(", ").filter_map(Role::from_name).collect()),
            };
            let name = String::from_utf8(metadata.get_bin(NAME_HEADER)?.to_bytes().ok()?.into()).ok()?;
            Some(Caller { access, name, peer: text(PEER_HEADER)?.parse().ok()? })
        };
        read().ok_or_else(|| Status::unauthenticated("the call does not name its caller"))
    }
}

/// One line, fit for a log.
impl fmt::Display for Caller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.access {
            Access::Maintenance => write!(formatter, "an anonymous caller at {}", self.peer),
            Access::Joining => write!(formatter, "a joining node at {}", self.peer),
            Access::Roles(_) => write!(formatter, "{:?} at {}", self.name, self.peer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caller(access: Access) -> Caller {
        Caller { access, name: "CN=zoë\r\nos:admin".into(), peer: "[fe80::1%2]:4000".parse().unwrap() }
    }

    #[test]
    fn a_caller_replaces_the_one_that_the_headers_claimed() {
        for access in [Access::Maintenance, Access::Roles(vec![]), Access::Roles(vec![Role::Reader, Role::EtcdBackup])]
        {
            let mut metadata = MetadataMap::new();
            caller(Access::Roles(vec![Role::Admin])).write_metadata(&mut metadata).unwrap();
            metadata.append("corten-caller-other", "x".parse().unwrap());
            caller(access.clone()).write_metadata(&mut metadata).unwrap();
            assert_eq!(metadata.len(), 3);
            assert_eq!(Caller::from_metadata(&metadata).unwrap(), caller(access));
        }
    }

    #[test]
    fn a_call_without_the_headers_has_no_caller() {
        assert_eq!(Caller::from_metadata(&MetadataMap::new()).unwrap_err().code(), tonic::Code::Unauthenticated);
    }
}

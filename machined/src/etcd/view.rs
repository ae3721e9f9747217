//! What a cluster looks like from one member that has its quorum.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// Of a member or a cluster. etcd's tools write it in hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(pub u64);

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for Id {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Asked directly, it serves a read that needs the quorum.
    InSync,
    /// Its process is there.
    Running,
    Down,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub id: Id,
    /// Empty until it has started.
    pub name: String,
    pub peer_url: String,
    pub is_learner: bool,
    /// `Down` until it has been asked.
    pub health: Health,
}

impl Member {
    pub fn address(&self) -> Option<IpAddr> {
        let socket = self.peer_url.strip_prefix("https://")?.parse::<std::net::SocketAddr>();
        socket.ok().map(|socket| socket.ip())
    }
}

impl fmt::Display for Member {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", if self.name.is_empty() { &self.peer_url } else { &self.name }, self.id)
    }
}

/// What a cluster says of itself, to nodes that are not yet its members.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Announcement {
    /// The cluster whose founder no longer runs Kubernetes' controllers unelected. A snapshot carries it into others.
    pub elections_in: Option<Id>,
    /// When its data was last restored from a snapshot, in seconds since 1970.
    pub restored_at: Option<i64>,
}

impl Announcement {
    pub const KEY: &str = "etcd/cluster";
}

#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub cluster: Id,
    pub seen_by: Id,
    pub members: Vec<Member>,
    pub announcement: Announcement,
}

impl View {
    pub fn member(&self, id: Id) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.iter().filter(|member| !member.is_learner)
    }

    /// Refuses a removal after which the others would have no quorum.
    pub fn check_removal(&self, member: &Member) -> Result<(), String> {
        let staying = self.voters().filter(|voter| voter.id != member.id);
        let ailing: Vec<_> = staying.clone().filter(|it| it.health != Health::InSync).map(Member::to_string).collect();
        match staying.count() {
            _ if member.is_learner => Ok(()),
            0 => Err(format!("{member} is the last voting member, and the cluster's data would go with it")),
            count if count - ailing.len() > count / 2 => Ok(()),
            _ => Err(format!(
                "without {member} etcd would lose its quorum: first repair or remove {}, which is not healthy",
                ailing.join(", ")
            )),
        }
    }

    /// Whether the member can be restarted. A cluster of one or two has no member to spare, and never will.
    pub fn can_spare(&self, id: Id) -> bool {
        let voters = self.voters().count();
        let others = self.voters().filter(|voter| voter.id != id && voter.health == Health::InSync).count();
        others >= (voters / 2 + 1).min(voters.saturating_sub(1))
    }
}

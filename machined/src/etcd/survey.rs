//! Finding the cluster, and asking its members how they are.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::Context;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use rustls::CertificateError;

use super::CLIENT_PORT;
use super::client::{Client, call, within};
use super::membership::Acquaintances;
use super::service::own_files;
use super::view::{Announcement, Health, Id, Member, View};
use crate::cluster::control_plane_addresses;
use crate::facts::ControlPlaneFacts;
use crate::http::{ClientFiles, dial};
use crate::runtime::Store;

const CONNECT_WITHIN: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// Why an address gave no [`View`].
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Silence {
    #[error("cannot be reached")]
    Unreachable,
    #[error("runs no etcd")]
    Closed,
    #[error("runs an etcd that has no quorum")]
    NoQuorum,
    #[error("belongs to another cluster: its etcd has no certificate from this config's cluster.etcd.ca")]
    Foreign,
}

pub struct Sighting {
    pub client: Client,
    pub view: View,
}

/// The addresses that were asked in vain.
#[derive(Default)]
pub struct Misses(pub Vec<(IpAddr, Silence)>);

impl std::fmt::Display for Misses {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let each: Vec<_> = self.0.iter().map(|(address, silence)| format!("{address} {silence}")).collect();
        formatter.write_str(&if each.is_empty() {
            "no other control plane is known".to_owned()
        } else {
            each.join(", ")
        })
    }
}

fn is_from_another_ca(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
    matches!(
        cause,
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature))
    )
}

async fn read_view(client: &Client) -> anyhow::Result<View> {
    // First, as it needs the quorum: the list that follows then has every change made before the call.
    let announcement = client.get::<Announcement>(Announcement::KEY).await?.map(|it| it.value).unwrap_or_default();
    let list = call(client.raw().member_list()).await?;
    let header = list.header().context("etcd sent no header")?;
    let members = list.members().iter().map(|member| Member {
        id: Id(member.id()),
        name: member.name().to_owned(),
        peer_url: member.peer_urls().first().cloned().unwrap_or_default(),
        is_learner: member.is_learner(),
        health: Health::Down,
    });
    let (cluster, seen_by) = (Id(header.cluster_id()), Id(header.member_id()));
    Ok(View { cluster, seen_by, members: members.collect(), announcement })
}

pub struct Survey {
    files: ClientFiles,
    own_addresses: Vec<IpAddr>,
}

impl Survey {
    pub fn new(node: &ControlPlaneFacts) -> anyhow::Result<Self> {
        Ok(Self { files: own_files(&node.control_plane.etcd)?, own_addresses: node.addresses.all.clone() })
    }

    pub async fn ask(&self, address: IpAddr) -> Result<Sighting, Silence> {
        let stream = match tokio::time::timeout(CONNECT_WITHIN, dial((address, CLIENT_PORT))).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) if error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::ConnectionRefused) => {
                return Err(Silence::Closed);
            }
            _ => return Err(Silence::Unreachable),
        };
        // A member that has had no quorum since its start takes the connection, and then says nothing.
        let sighting = within(ANSWER_WITHIN, async {
            let client = Client::over(stream, &self.files).await?;
            Ok(Sighting { view: read_view(&client).await?, client })
        });
        sighting.await.map_err(|error| if is_from_another_ca(&error) { Silence::Foreign } else { Silence::NoQuorum })
    }

    pub async fn ask_local(&self) -> Result<Sighting, Silence> {
        self.ask(Ipv4Addr::LOCALHOST.into()).await
    }

    /// The first that has a quorum, so that a dead node delays nothing.
    async fn ask_any(&self, addresses: Vec<IpAddr>, misses: &mut Misses) -> Option<Sighting> {
        let is_new = |address: &IpAddr| {
            !address.is_loopback()
                && !self.own_addresses.contains(address)
                && !misses.0.iter().any(|(asked, _)| asked == address)
        };
        let addresses: BTreeSet<_> = addresses.into_iter().filter(is_new).collect();
        let mut answers: FuturesUnordered<_> =
            addresses.into_iter().map(async |address| (address, self.ask(address).await)).collect();
        while let Some((address, answer)) = answers.next().await {
            match answer {
                Ok(sighting) => return Some(sighting),
                Err(silence) => misses.0.push((address, silence)),
            }
        }
        misses.0.sort_by_key(|(address, _)| *address);
        None
    }

    /// Asks the members that this node remembers, and then whoever the cluster's endpoint leads to.
    pub async fn find_elsewhere(&self, store: &Store, known: &Acquaintances) -> Result<Sighting, Misses> {
        let mut misses = Misses::default();
        if let Some(sighting) = self.ask_any(known.peers.clone(), &mut misses).await {
            return Ok(sighting);
        }
        self.ask_any(control_plane_addresses(store).await, &mut misses).await.ok_or(misses)
    }

    /// Through this node's member if that has its quorum.
    pub async fn find(&self, store: &Store, known: &Acquaintances) -> Result<Sighting, Misses> {
        match self.ask_local().await {
            Ok(sighting) => Ok(sighting),
            Err(_) => self.find_elsewhere(store, known).await,
        }
    }

    pub async fn ask_member(&self, member: &Member) -> Result<Sighting, Silence> {
        let sighting = self.ask(member.address().ok_or(Silence::Unreachable)?).await?;
        // Its address may have passed to another.
        if sighting.view.seen_by == member.id { Ok(sighting) } else { Err(Silence::Closed) }
    }

    /// Fills in each member's health.
    pub async fn examine(&self, view: &mut View) {
        let answers = join_all(view.members.iter().map(|member| self.ask_member(member))).await;
        for (member, answer) in view.members.iter_mut().zip(answers) {
            member.health = match answer {
                Ok(_) => Health::InSync,
                Err(Silence::NoQuorum) => Health::Running,
                Err(_) => Health::Down,
            };
        }
    }
}

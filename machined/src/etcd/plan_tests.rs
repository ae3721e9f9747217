//! The planner against a model of etcd, in which nodes take their steps in any order and fail at any time.

use std::net::IpAddr;
use std::time::Duration;

use super::membership::Membership;
use super::plan::{Own, Step, next};
use super::service::peer_url;
use super::view::{Announcement, Health, Id, Member, View};

const NODES: u8 = 5;

#[derive(Clone)]
struct Node {
    name: String,
    address: IpAddr,
    is_on: bool,
    membership: Option<Membership>,
    former_id: Option<Id>,
    has_log: bool,
    stays_out: bool,
}

struct World {
    view: View,
    nodes: Vec<Node>,
    last_id: u64,
}

impl World {
    /// Node 0 has the record of the first release.
    fn bootstrapped() -> Self {
        let node = |index| Node {
            name: format!("cp-{index}"),
            address: [10, 0, 0, index].into(),
            is_on: true,
            membership: None,
            former_id: None,
            has_log: false,
            stays_out: false,
        };
        let mut nodes: Vec<_> = (0..NODES).map(node).collect();
        let first = &mut nodes[0];
        (first.membership, first.has_log) = (Some(Membership::new(&first.name, first.address)), true);
        let (name, peer_url) = (first.name.clone(), peer_url(first.address));
        let members = vec![Member { id: Id(1), name, peer_url, is_learner: false, health: Health::InSync }];
        let view = View { cluster: Id(100), seen_by: Id(1), members, announcement: Announcement::default() };
        let mut world = Self { view, nodes, last_id: 1 };
        world.step(0, Duration::ZERO);
        world
    }

    fn grown() -> Self {
        let mut world = Self::bootstrapped();
        world.settle();
        world
    }

    fn runner_of(&self, id: Id) -> Option<usize> {
        self.nodes
            .iter()
            .position(|node| node.membership.as_ref().is_some_and(|it| it.ids.is_none_or(|ids| ids.member == id)))
    }

    /// Starts the etcds that can start, and tells whether there is a quorum.
    fn observe(&mut self) -> bool {
        for index in 0..self.view.members.len() {
            let runner = self.runner_of(self.view.members[index].id).filter(|runner| self.nodes[*runner].is_on);
            let member = &mut self.view.members[index];
            member.health = Health::Down;
            if let Some(node) = runner.map(|runner| &mut self.nodes[runner]) {
                (node.has_log, member.name) = (true, node.name.clone());
                member.health = if member.is_learner { Health::Running } else { Health::InSync };
            }
        }
        self.view.voters().filter(|voter| voter.health == Health::InSync).count() > self.view.voters().count() / 2
    }

    fn plan(&self, index: usize, learner_seen_for: Duration) -> Step {
        let node = &self.nodes[index];
        let own = Own {
            name: &node.name,
            addresses: &[node.address],
            membership: node.membership.as_ref(),
            former_id: node.former_id,
            has_log: node.has_log,
            acts_alone: node.membership.as_ref().is_some_and(|membership| !membership.elects),
            learner_seen_for,
        };
        next(&own, &self.view)
    }

    fn step(&mut self, index: usize, waited: Duration) -> Step {
        if !self.observe() || !self.nodes[index].is_on || self.nodes[index].stays_out {
            return Step::Nothing;
        }
        let step = self.plan(index, waited);
        let position = |id| self.view.members.iter().position(|member| member.id == id).unwrap();
        match step.clone() {
            Step::Nothing | Step::Wait(_) => {}
            Step::Report(why) => panic!("{why}"),
            Step::Remove(id) => {
                let at = position(id);
                assert!(self.view.members[at].is_learner || self.runner_of(id).is_none(), "a voter with data went");
                self.view.members.remove(at);
            }
            Step::AddLearner(address) => {
                assert!(self.view.members.iter().all(|member| member.health == Health::InSync));
                self.last_id += 1;
                let (id, peer_url) = (Id(self.last_id), peer_url(address));
                self.view.members.push(Member {
                    id,
                    name: String::new(),
                    peer_url,
                    is_learner: true,
                    health: Health::Down,
                });
            }
            Step::Promote(id) => {
                let at = position(id);
                let mut memberships = self.nodes.iter().filter_map(|node| node.membership.as_ref());
                assert!(memberships.all(|it| it.elects), "two sets of controllers would act at once");
                self.view.members[at].is_learner = false;
            }
            Step::Move(id, address) => {
                let at = position(id);
                self.view.members[at].peer_url = peer_url(address);
            }
            Step::Record(membership) => {
                self.nodes[index].former_id = membership.ids.map(|ids| ids.member);
                self.nodes[index].membership = Some(membership);
            }
            Step::Announce(announcement) => self.view.announcement = announcement,
            Step::StartOver | Step::StayOut => {
                self.lose_data(index);
                self.nodes[index].stays_out = step == Step::StayOut;
            }
        }
        assert!(self.observe(), "{step:?} cost the quorum");
        step
    }

    fn lose_data(&mut self, index: usize) {
        (self.nodes[index].membership, self.nodes[index].has_log) = (None, false);
    }

    fn settle(&mut self) {
        let (mut newest, mut added_at) = (self.last_id, 0);
        for second in 0..300 {
            if self.last_id != newest {
                (newest, added_at) = (self.last_id, second);
            }
            self.step(second % self.nodes.len(), Duration::from_secs((second - added_at) as u64));
        }
    }

    fn voters(&self) -> Vec<(String, Option<IpAddr>)> {
        let mut voters: Vec<_> = self.view.voters().map(|voter| (voter.name.clone(), voter.address())).collect();
        voters.sort();
        voters
    }
}

#[test]
fn no_step_costs_the_quorum_and_every_node_ends_as_a_voter() {
    for seed in 0..300 {
        let (mut random, mut world) = (fastrand::Rng::with_seed(seed), World::bootstrapped());
        for turn in 0..120 {
            let (index, nodes_before) = (random.usize(..world.nodes.len()), world.nodes.clone());
            match random.u8(..16) {
                0 => world.nodes[index].is_on ^= true,
                1 => world.lose_data(index),
                2 => world.nodes[index].address = [10, 1, index.try_into().unwrap(), turn].into(),
                _ => drop(world.step(index, Duration::from_secs(random.u64(..1000)))),
            }
            // Past this there is only a restore.
            if !world.observe() {
                world.nodes = nodes_before;
            }
        }
        world.nodes.iter_mut().for_each(|node| node.is_on = true);
        world.settle();
        let all: Vec<_> = world.nodes.iter().map(|node| (node.name.clone(), Some(node.address))).collect();
        assert_eq!(world.voters(), all, "seed {seed}");
        assert!((0..all.len()).all(|index| world.plan(index, Duration::ZERO) == Step::Nothing), "seed {seed}");
    }
}

#[test]
fn a_removed_voter_stays_out() {
    let mut world = World::grown();
    world.view.members.retain(|member| member.name != "cp-2");
    world.settle();
    assert!(world.nodes[2].stays_out && world.view.members.len() == 4);
}

#[test]
fn data_is_given_up_only_for_a_later_restore() {
    let mut world = World::grown();
    world.view.cluster = Id(200);
    assert!(matches!(world.plan(1, Duration::ZERO), Step::Report(_)));
    world.view.announcement.restored_at = Some(7);
    assert_eq!(world.plan(1, Duration::ZERO), Step::StartOver);
    world.nodes[1].membership.as_mut().unwrap().restored_at = Some(8);
    assert!(matches!(world.plan(1, Duration::ZERO), Step::Report(_)));
}

#[test]
fn a_running_member_is_never_taken_for_a_stale_one() {
    let mut world = World::grown();
    let twin = Node { address: [10, 9, 9, 9].into(), membership: None, former_id: None, ..world.nodes[1].clone() };
    world.nodes.push(twin);
    assert!(matches!(world.plan(NODES.into(), Duration::MAX), Step::Report(why) if why.contains("cp-1")));
}

#[test]
fn removals_and_restarts_need_a_quorum_of_the_others() {
    let view = |healths: &[Health]| {
        let mut view = World::grown().view;
        view.members.truncate(healths.len());
        view.members.iter_mut().zip(healths).for_each(|(member, health)| member.health = *health);
        view
    };
    let (up, down) = (Health::InSync, Health::Down);
    for (healths, may_go, may_restart) in [
        (&[up][..], false, true),
        (&[up, up], true, true),
        (&[up, up, up], true, true),
        (&[down, up, up], true, true),
        (&[up, up, down], false, false),
        (&[up, up, up, Health::Running], true, false),
        (&[up, up, up, up, down], true, true),
        (&[up, up, up, down, down], false, false),
    ] {
        let view = view(healths);
        assert_eq!(view.check_removal(&view.members[0]).is_ok(), may_go, "{healths:?}");
        assert_eq!(view.can_spare(view.members[0].id), may_restart, "{healths:?}");
    }
}

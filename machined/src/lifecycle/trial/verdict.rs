//! Whether a config that is on trial stays. Nothing here does I/O, and times are since the boot.

use std::net::IpAddr;
use std::time::Duration;

use corten_api::Arrival;
use serde::{Deserialize, Serialize};

/// A node that goes down this often before it can look for evidence is taken to crash from the config.
const MAX_BOOTS: u32 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Judge {
    /// The client has promised to confirm.
    Client,
    /// It cannot confirm, so silence alone proves nothing.
    Evidence(Baseline),
    /// The mode `try`.
    Timer,
}

/// How the node was reached before the change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub applier: Option<IpAddr>,
    pub witnesses: Vec<(IpAddr, Answer)>,
}

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer {
    None,
    /// The neighbour that packets for the address go to, which on the same link is the host itself.
    NextHop,
    Host,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Evidence {
    NotGathered,
    AllIsWell,
    Against(String),
}

impl Baseline {
    /// `answers` are the witnesses', in order.
    pub fn weigh(&self, answers: &[Answer], firewall_drops: impl Fn(IpAddr) -> bool) -> Evidence {
        if let Some(applier) = self.applier.filter(|applier| firewall_drops(*applier)) {
            return Evidence::Against(format!("its firewall drops port 50000 from {applier}, which applied it"));
        }
        match self.witnesses.iter().zip(answers).find(|((_, before), now)| *now < before) {
            Some(((lost, _), _)) => Evidence::Against(format!("{lost} answered before it and no longer did")),
            None => Evidence::AllIsWell,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Wait,
    Keep(&'static str),
    Revert(String),
}

/// Whether a call shows that the API can be reached. An older connection can outlive the route or rule that let it in.
pub fn proves_access(arrival: Arrival, in_effect_since: Option<Duration>) -> bool {
    !arrival.from.is_loopback() && in_effect_since.is_some_and(|since| arrival.opened >= since)
}

impl Judge {
    pub fn verdict(&self, is_confirmed: bool, evidence: Evidence, now: Duration, deadline: Duration) -> Verdict {
        match (self, evidence) {
            _ if is_confirmed => Verdict::Keep("a client reached the node"),
            (Self::Evidence(_), Evidence::AllIsWell) => Verdict::Keep("all that answered before it still did"),
            _ if now < deadline => Verdict::Wait,
            (Self::Client, _) => Verdict::Revert("no client reached the node to confirm it in time".to_owned()),
            (Self::Timer, _) => Verdict::Revert("its time in the mode try ran out".to_owned()),
            (Self::Evidence(_), Evidence::Against(why)) => Verdict::Revert(format!("no client called, and {why}")),
            (Self::Evidence(_), Evidence::NotGathered) => Verdict::Wait,
        }
    }

    /// Why the config is not booted, after the node has gone down this many times while running it.
    pub fn objection_at_boot(&self, interruptions: u32) -> Option<&'static str> {
        match self {
            _ if interruptions == 0 => None,
            Self::Client | Self::Timer => Some("the node restarted before it was confirmed"),
            Self::Evidence(_) => (interruptions >= MAX_BOOTS).then_some("the node kept restarting with it"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEADLINE: Duration = Duration::from_secs(60);
    const EARLY: Duration = Duration::from_secs(59);

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn against() -> Evidence {
        Evidence::Against("why".to_owned())
    }

    #[test]
    fn a_client_that_can_confirm_must_whatever_the_evidence() {
        for judge in [Judge::Client, Judge::Timer] {
            assert_eq!(judge.verdict(false, Evidence::AllIsWell, EARLY, DEADLINE), Verdict::Wait);
            assert!(matches!(judge.verdict(false, Evidence::AllIsWell, DEADLINE, DEADLINE), Verdict::Revert(_)));
            assert!(matches!(judge.verdict(true, against(), DEADLINE, DEADLINE), Verdict::Keep(_)));
            assert_eq!([0, 1].map(|count| judge.objection_at_boot(count).is_some()), [false, true]);
        }
    }

    #[test]
    fn silence_reverts_only_on_evidence_that_lasts_until_the_deadline() {
        let judge = Judge::Evidence(Baseline::default());
        assert_eq!(judge.verdict(false, against(), EARLY, DEADLINE), Verdict::Wait);
        assert_eq!(judge.verdict(false, Evidence::NotGathered, DEADLINE, DEADLINE), Verdict::Wait);
        assert!(matches!(judge.verdict(false, against(), DEADLINE, DEADLINE), Verdict::Revert(_)));
        assert!(matches!(judge.verdict(true, against(), DEADLINE, DEADLINE), Verdict::Keep(_)));
        assert!(matches!(judge.verdict(false, Evidence::AllIsWell, EARLY, DEADLINE), Verdict::Keep(_)));
        assert_eq!([1, 2, 3].map(|count| judge.objection_at_boot(count).is_some()), [false, false, true]);
    }

    #[test]
    fn evidence_is_a_worse_answer_than_before_or_a_rule_against_the_applier() {
        use Answer::{Host, NextHop, None};
        let witnesses = vec![(ip("192.0.2.9"), Host), (ip("192.0.2.1"), NextHop), (ip("192.0.2.2"), None)];
        let baseline = Baseline { applier: Some(ip("192.0.2.9")), witnesses };
        let blames = |answers: [Answer; 3], dropped: &str, whom: &str| matches!(baseline.weigh(&answers, |from| from == ip(dropped)), Evidence::Against(why) if why.contains(whom));
        assert_eq!(baseline.weigh(&[Host, Host, None], |from| from == ip("192.0.2.1")), Evidence::AllIsWell);
        assert!(blames([NextHop, NextHop, Host], "::1", "192.0.2.9 answered"));
        assert!(blames([Host, None, None], "::1", "192.0.2.1 answered"));
        assert!(blames([Host, Host, Host], "192.0.2.9", "firewall"));
    }

    #[test]
    fn only_a_connection_from_outside_and_from_after_the_change_proves_access() {
        let arrival = |from, opened| Arrival { from: ip(from), opened };
        assert!(proves_access(arrival("192.0.2.9", DEADLINE), Some(EARLY)));
        assert!(!proves_access(arrival("192.0.2.9", EARLY), Some(DEADLINE)));
        assert!(!proves_access(arrival("192.0.2.9", DEADLINE), None));
        assert!(!proves_access(arrival("::1", DEADLINE), Some(EARLY)));
    }
}

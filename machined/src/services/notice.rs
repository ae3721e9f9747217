//! Warning other controllers before a service is stopped, so that they can turn its traffic away first.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::runtime::{Definition, Resource, Store};

/// No guard holds a stop for longer.
const LONGEST_NOTICE: Duration = Duration::from_secs(8);

/// The controller that the id names has something to undo before this service stops.
#[derive(PartialEq, Serialize)]
pub struct StopGuard {
    service: &'static str,
}

impl Resource for StopGuard {
    const DEFINITION: Definition =
        Definition::new("runtime", "StopGuards.runtime.corten.dev", "StopGuard").columns(&[("Service", "{.service}")]);
}

impl StopGuard {
    pub fn set(store: &Store, controller: &str, service: &'static str, is_needed: bool) {
        if is_needed { store.put(controller, Self { service }) } else { store.remove::<Self>(controller) }
    }
}

/// The service that the id names stops as soon as its guards are gone.
#[derive(PartialEq, Serialize)]
pub struct StopNotice {
    #[serde(skip)]
    deadline: Instant,
}

impl Resource for StopNotice {
    const DEFINITION: Definition = Definition::new("runtime", "StopNotices.runtime.corten.dev", "StopNotice");
}

/// Gives notice, and returns how much longer the stop may have to wait.
pub(super) fn give(store: &Store, service: &str, now: Instant) -> Option<Duration> {
    store.list::<StopGuard>().iter().find(|(_, guard)| guard.service == service)?;
    let deadline = store.get::<StopNotice>(service).map_or(now + LONGEST_NOTICE, |notice| notice.deadline);
    store.put(service, StopNotice { deadline });
    (now < deadline).then(|| deadline - now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_waits_for_its_own_guards_but_not_for_ever() {
        let (store, now) = (Store::default(), Instant::now());
        StopGuard::set(&store, "guard", "a", true);
        assert_eq!(give(&store, "b", now), None);
        assert_eq!(give(&store, "a", now), Some(LONGEST_NOTICE));
        assert_eq!(give(&store, "a", now + LONGEST_NOTICE), None);
        StopGuard::set(&store, "guard", "a", false);
        assert_eq!(give(&store, "a", now), None);
    }
}

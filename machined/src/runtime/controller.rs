use std::fmt::Display;
use std::ops::Deref;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde::Serialize;
use tokio::sync::Notify;

use super::settle::PassCount;
use super::{Definition, Gatekeepers, Resource, Store, backoff};

/// Every controller runs at least this often, to undo drift that no event reports.
const RESYNC: Duration = Duration::from_secs(60);

/// Makes one part of the node match its inputs: observe, plan, apply.
pub trait Controller: Send + 'static {
    /// The id of its [`Condition`].
    const NAME: &'static str;
    /// Whether what it does decides if a client reaches the API.
    const IS_GATEKEEPER: bool = false;

    fn wire(wiring: &Wiring);

    /// One pass. It runs at the start, after a change to an input, on a wake and at each resync,
    /// and again with back-off after a failure. It must not block the thread.
    fn reconcile(&mut self, pass: &mut Pass) -> impl Future<Output = anyhow::Result<()>> + Send;
}

/// Where a controller declares what it reads and writes.
pub struct Wiring<'a> {
    store: &'a Store,
    waker: &'a Waker,
}

impl Wiring<'_> {
    pub fn input<R: Resource>(&self) -> &Self {
        self.store.wake_on_change(R::DEFINITION, self.waker);
        self
    }

    pub fn output<R: Resource>(&self) -> &Self {
        self.store.register::<R>();
        self
    }
}

/// Asks for another pass of one controller. Wakes that come close together make one pass.
#[derive(Clone, Default)]
pub struct Waker(Arc<Notify>);

impl Waker {
    pub fn wake(&self) {
        self.0.notify_one();
    }

    pub(super) async fn woken(&self) {
        self.0.notified().await;
    }

    pub(super) fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(super) fn wake_if_awaited(&self) -> bool {
        self.wake();
        self.is_awaited()
    }
}

/// The store, and what one pass has to report.
pub struct Pass {
    store: Store,
    waker: Waker,
    waiting: Vec<String>,
    failures: Vec<String>,
    recheck: Duration,
}

impl Deref for Pass {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Pass {
    /// Says what the controller waits for, such as "an address". This is no failure.
    pub fn waiting(&mut self, reason: impl Into<String>) {
        self.waiting.push(reason.into());
    }

    /// Records that one item failed while the pass goes on with the others.
    pub fn failed(&mut self, item: impl Display, error: impl Into<anyhow::Error>) {
        self.failures.push(format!("{item}: {:#}", error.into()));
    }

    /// Asks for the next pass no later than this.
    pub fn recheck_in(&mut self, delay: Duration) {
        self.recheck = self.recheck.min(delay);
    }

    /// For tasks that hear of events outside the store.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    fn condition(&self) -> Condition {
        let (state, reasons) = match (self.failures.is_empty(), self.waiting.is_empty()) {
            (false, _) => (ConditionState::Failing, &self.failures),
            (true, false) => (ConditionState::Waiting, &self.waiting),
            (true, true) => (ConditionState::Ready, &self.waiting),
        };
        Condition { state, reason: reasons.join("; ") }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum ConditionState {
    Ready,
    Waiting,
    Failing,
}

/// How a controller's last pass ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Condition {
    pub state: ConditionState,
    pub reason: String,
}

impl Resource for Condition {
    const DEFINITION: Definition = Definition::new("runtime", "Conditions.runtime.corten.dev", "Condition")
        .columns(&[("State", "{.state}"), ("Reason", "{.reason}")]);
}

#[derive(Clone, Default)]
pub struct Runtime {
    store: Store,
    pub gatekeepers: Gatekeepers,
}

impl Runtime {
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Runs the controller for as long as machined lives.
    pub fn spawn<C: Controller>(&self, mut controller: C) -> Waker {
        let (store, waker) = (self.store.clone(), Waker::default());
        C::wire(&Wiring { store: &store, waker: &waker });
        let (handle, count) = (waker.clone(), PassCount::default());
        if C::IS_GATEKEEPER {
            self.gatekeepers.add(waker.clone(), count.clone());
        }
        tokio::spawn(async move {
            let mut failed_passes = 0u32;
            loop {
                let (waiting, failures) = (Vec::new(), Vec::new());
                let mut pass = Pass { store: store.clone(), waker: waker.clone(), waiting, failures, recheck: RESYNC };
                count.send_modify(|count| *count += 1);
                // A bug in one controller must not take the API down with it.
                match AssertUnwindSafe(controller.reconcile(&mut pass)).catch_unwind().await {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => pass.failures.push(format!("{error:#}")),
                    Err(_) => pass.failures.push("it panicked; see `osctl logs machined`".to_owned()),
                }
                let delay = finish(C::NAME, &mut pass, &mut failed_passes);
                count.send_modify(|count| *count += 1);
                // Cancel safety: a wake that races with the timeout is followed by a pass either way.
                let _ = tokio::time::timeout(delay, waker.woken()).await;
                // A controller that wakes itself must not starve the one thread.
                tokio::task::yield_now().await;
            }
        });
        handle
    }
}

/// Publishes how the pass went and returns the time until the next.
fn finish(name: &str, pass: &mut Pass, failed_passes: &mut u32) -> Duration {
    let condition = pass.condition();
    if condition.state == ConditionState::Failing {
        *failed_passes = failed_passes.saturating_add(1);
        pass.recheck_in(backoff(*failed_passes, fastrand::f64()));
        if pass.get::<Condition>(name).is_none_or(|last| *last != condition) {
            tracing::warn!("{name}: {}", condition.reason);
        }
    } else {
        *failed_passes = 0;
    }
    pass.put(name, condition);
    pass.recheck
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(PartialEq, Serialize)]
    struct Input(u32);
    #[derive(PartialEq, Serialize)]
    struct Output(u32);

    impl Resource for Input {
        const DEFINITION: Definition = Definition::new("test", "Inputs.test", "Input");
    }
    impl Resource for Output {
        const DEFINITION: Definition = Definition::new("test", "Outputs.test", "Output");
    }

    /// Doubles each input, refuses 0 and panics on 13.
    struct Doubler;

    impl Controller for Doubler {
        const NAME: &'static str = "doubler";

        fn wire(wiring: &Wiring) {
            wiring.input::<Input>().output::<Output>();
        }

        async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
            for (id, input) in pass.list::<Input>() {
                match input.0 {
                    0 => pass.failed(id, anyhow::anyhow!("zero")),
                    13 => panic!("unlucky"),
                    value => pass.put(&id, Output(value * 2)),
                }
            }
            Ok(())
        }
    }

    async fn reaches(store: &Store, state: ConditionState) -> Arc<Condition> {
        let found = |store: &Store| store.get::<Condition>("doubler").filter(|condition| condition.state == state);
        tokio::time::timeout(Duration::from_secs(30), store.wait_for::<Condition, _>(found)).await.unwrap()
    }

    #[tokio::test]
    async fn a_bad_item_or_a_panic_is_reported_and_stops_nothing_else() {
        let runtime = Runtime::default();
        let store = runtime.store();
        runtime.spawn(Doubler);
        store.put("a", Input(0));
        store.put("b", Input(2));
        assert_eq!(reaches(store, ConditionState::Failing).await.reason, "a: zero");
        assert_eq!(store.get::<Output>("b").unwrap().0, 4);

        store.put("a", Input(1));
        reaches(store, ConditionState::Ready).await;
        store.put("a", Input(13));
        assert!(reaches(store, ConditionState::Failing).await.reason.contains("panicked"));
        store.put("a", Input(5));
        reaches(store, ConditionState::Ready).await;
        assert_eq!(store.get::<Output>("a").unwrap().0, 10);
    }
}

//! Waiting until the controllers that stand between a client and the API have acted on a change.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::watch;

use super::Waker;

/// A controller that is stuck must not hold up a revert.
const PATIENCE: Duration = Duration::from_secs(20);

/// Counts the starts and the ends of a controller's passes, so it is odd during one.
pub(super) type PassCount = watch::Sender<u64>;

#[derive(Clone, Default)]
pub struct Gatekeepers(Arc<Mutex<Vec<(Waker, PassCount)>>>);

impl Gatekeepers {
    pub(super) fn add(&self, waker: Waker, count: PassCount) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push((waker, count));
    }

    /// Tells whether each made two whole passes in time: the second acts on what the others did in the first.
    pub async fn settle(&self) -> bool {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let one_pass = |(waker, count): (Waker, PassCount)| async move {
            let wanted = count.borrow().next_multiple_of(2) + 2;
            waker.wake();
            let _ = count.subscribe().wait_for(|count| *count >= wanted).await;
        };
        let passes = async {
            for _ in 0..2 {
                futures_util::future::join_all(all.clone().into_iter().map(one_pass)).await;
            }
        };
        tokio::time::timeout(PATIENCE, passes).await.is_ok()
    }
}

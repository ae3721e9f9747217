//! A task that competes for a key in etcd, and does something for as long as it holds it.

use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::etcd::Term;
use crate::runtime::Store;

/// Renewals ride out an election in etcd, which takes up to 2 s. Each further second is one more of a failover.
const LEASE_SECONDS: u16 = 3;

pub trait Duty: Send + 'static {
    /// Returns when the term is lost or should be given up. It may be cancelled.
    fn perform(&mut self, term: &mut Term) -> impl Future<Output = ()> + Send;

    /// Runs before another node can have the key.
    fn lay_down(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

pub struct Claim {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Claim {
    pub fn start(store: &Store, key: String, mut duty: impl Duty) -> Self {
        let (store, (stop, mut stopped)) = (store.clone(), oneshot::channel());
        let task = tokio::spawn(async move {
            let mut is_over = false;
            while !is_over {
                // Cancel safety: a key that was won just now goes with its lease.
                let mut term = tokio::select! {
                    biased;
                    _ = &mut stopped => return,
                    term = Term::win(&store, &key, LEASE_SECONDS) => term,
                };
                tokio::select! {
                    biased;
                    _ = &mut stopped => is_over = true,
                    () = duty.perform(&mut term) => {}
                }
                duty.lay_down().await;
                term.resign().await;
            }
        });
        Self { stop, task }
    }

    /// Returns when the key is given up.
    pub async fn end(self) {
        drop(self.stop);
        // A panic in the task is in the log already.
        let _ = self.task.await;
    }
}

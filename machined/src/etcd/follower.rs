//! For a controller that acts on keys in etcd.

use super::Client;
use crate::runtime::Pass;
use crate::task::OwnedTask;

#[derive(Default)]
pub struct Follower(Option<(Client, OwnedTask)>);

impl Follower {
    /// A connection to the local member. The controller is woken when a key under `prefix` changes, or it breaks.
    pub async fn client(&mut self, pass: &mut Pass, prefix: &str) -> anyhow::Result<Client> {
        if let Some((client, _)) = self.0.as_ref().filter(|(_, watch)| !watch.is_finished()) {
            return Ok(client.clone());
        }
        let (client, waker) = (Client::local(pass).await?, pass.waker());
        let mut watch = client.watch(prefix).await?;
        let watch = OwnedTask::spawn(async move {
            while watch.changed().await.is_ok() {
                waker.wake();
            }
            waker.wake();
        });
        self.0 = Some((client.clone(), watch));
        Ok(client)
    }
}

use anyhow::Context;
use rtnetlink::Handle;

use crate::task::OwnedTask;

/// A netlink socket for requests, which closes with its owner.
pub struct Session {
    handle: Handle,
    _driver: OwnedTask,
}

impl Session {
    pub fn open() -> anyhow::Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("opening a netlink socket")?;
        Ok(Self { handle, _driver: OwnedTask::spawn(connection) })
    }
}

impl std::ops::Deref for Session {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

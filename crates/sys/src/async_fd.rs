//! Waiting in tokio on descriptors that are not sockets.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A descriptor that is registered with the current runtime.
pub struct Readable(AsyncFd<OwnedFd>);

impl Readable {
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        // SAFETY: the `AsyncFd` owns the descriptor, and only shared references to it are handed out,
        // so nothing can close or replace it.
        Ok(Self(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?))
    }
}

impl std::ops::Deref for Readable {
    type Target = AsyncFd<OwnedFd>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

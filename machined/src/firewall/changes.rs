//! Hearing at once of a change to our table, such as an add-on's `nft flush ruleset`.

use std::io;
use std::os::fd::AsRawFd;

use corten_sys::async_fd::Readable;
use nix::libc::NFNLGRP_NFTABLES;
use nix::sys::socket::{AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket};
use tokio::io::Interest;

use crate::runtime::Waker;
use crate::task::OwnedTask;

/// The kernel sends notices in batches of at most this.
const BATCH_BYTES: usize = 8192;

pub fn watch(table: &'static str, waker: Waker) -> io::Result<OwnedTask> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkNetFilter)?;
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, 1 << (NFNLGRP_NFTABLES - 1)))?;
    let socket = Readable::new(socket)?;
    Ok(OwnedTask::spawn(async move {
        let mut batch = vec![0; BATCH_BYTES];
        loop {
            let received =
                socket.async_io(Interest::READABLE, |it| Ok(recv(it.as_raw_fd(), &mut batch, MsgFlags::empty())?));
            // Each notice names its table, and a needless pass does no harm, so nothing is parsed.
            match received.await {
                Ok(length) if !batch[..length].windows(table.len()).any(|text| text == table.as_bytes()) => {}
                Ok(_) => waker.wake(),
                // Notices were lost. The pass compares the table, and watches anew.
                Err(_) => return waker.wake(),
            }
        }
    }))
}

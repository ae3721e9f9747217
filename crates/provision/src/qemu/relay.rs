//! A virtual machine's way to single ports of the host's loopback, also in an isolated cluster.
//!
//! QEMU starts `PROGRAM cluster relay PORT` for each connection, which is its standard input and output.

use std::fs::File;
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::{io, thread};

use anyhow::Result;

use crate::files;

/// Where a node finds the ports. It is on the network of the second NIC.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 100);
/// A link in the node's folder, which keeps the program's path out of QEMU's option syntax.
const PROGRAM: &str = "./relay";

/// The options of QEMU's user-mode network for these ports. Runs in the node's folder.
pub(super) fn options(ports: &[u16]) -> Result<Vec<String>> {
    files::remove_if_present(PROGRAM.as_ref())?;
    std::os::unix::fs::symlink(std::env::current_exe()?, PROGRAM)?;
    Ok(ports.iter().map(|port| format!("guestfwd=tcp:{ADDRESS}:{port}-cmd:{PROGRAM} cluster relay {port}")).collect())
}

/// Carries one connection. A failure only closes it: a message would reach the node as the server's answer.
pub fn relay(port: u16) {
    let _ = carry(port);
}

fn carry(port: u16) -> io::Result<u64> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    let mut requests = server.try_clone()?;
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut requests);
        requests.shutdown(Shutdown::Write)
    });
    // `Stdout` would hold back whatever follows the last newline.
    io::copy(&mut server, &mut File::from(io::stdout().as_fd().try_clone_to_owned()?))
}

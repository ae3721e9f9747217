//! The Ethernet switch between a cluster's virtual machines, with its DHCP server.
//!
//! Each port is a Unix socket that speaks QEMU's `stream` protocol: a frame follows its length.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::Result;

use super::{SWITCH, dhcp};
use crate::{Cluster, addresses, files};

/// In each node's folder, and in the cluster's for the gateway.
pub(super) const SOCKET: &str = "switch.sock";

const MAX_FRAME: usize = 128 << 10;
/// A machine that reads no frames loses those past this many, and holds up no other.
const QUEUED_FRAMES: usize = 1024;
const MAX_LEARNT_ADDRESSES: usize = 4096;

/// A node's position in the cluster's record. The gateway comes after the last node.
type Port = usize;

#[derive(Default)]
struct Table {
    plugged: HashMap<Port, SyncSender<Vec<u8>>>,
    learnt: HashMap<[u8; 6], Port>,
}

impl Table {
    fn forward(&mut self, from: Port, frame: &[u8], may_talk: impl Fn(Port) -> bool) {
        let Some((destination, rest)) = frame.split_first_chunk::<6>() else { return };
        let Some(source) = rest.first_chunk::<6>() else { return };
        if self.learnt.len() >= MAX_LEARNT_ADDRESSES {
            self.learnt.clear();
        }
        self.learnt.insert(*source, from);
        let is_group = destination[0] & 1 == 1;
        let known = self.learnt.get(destination).filter(|_| !is_group);
        for (&port, queue) in &self.plugged {
            if port != from && known.is_none_or(|&known| known == port) && may_talk(port) {
                let _ = queue.try_send(frame.to_vec());
            }
        }
    }
}

struct Switch<'a> {
    cluster: &'a Cluster,
    table: Mutex<Table>,
}

/// Runs in the cluster's folder.
pub(crate) fn run(cluster: &Cluster) -> Result<()> {
    let _claims = addresses::claim_all(&cluster.record)?;
    let folders = cluster.record.nodes.iter().map(|node| node.name.as_str()).chain(["."]);
    let listen = |folder| {
        let path = Path::new(folder).join(SOCKET);
        files::remove_if_present(&path)?;
        Ok(UnixListener::bind(path)?)
    };
    let listeners: Vec<_> = folders.map(listen).collect::<Result<_>>()?;
    cluster.keeper(SWITCH).announce_ready()?;
    let switch = &Switch { cluster, table: Mutex::default() };
    thread::scope(|scope| {
        for (port, listener) in listeners.iter().enumerate() {
            // A connection ends when its machine is powered off.
            scope.spawn(move || listener.incoming().flatten().for_each(|stream| drop(switch.serve(port, stream))));
        }
    });
    Ok(())
}

impl Switch<'_> {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, port: Port, stream: UnixStream) -> io::Result<()> {
        let (queue, queued) = sync_channel::<Vec<u8>>(QUEUED_FRAMES);
        let mut writer = stream.try_clone()?;
        thread::spawn(move || queued.iter().try_for_each(|frame| write_frame(&mut writer, &frame)));
        self.table().plugged.insert(port, queue.clone());
        let mut reader = BufReader::new(stream);
        let nodes = &self.cluster.record.nodes;
        while let Ok(frame) = read_frame(&mut reader) {
            // DHCP stops here, so the gateway's own server never hears it.
            if let (Some(node), Some(request)) = (nodes.get(port), dhcp::request_in(&frame)) {
                dhcp::answer(&self.cluster.record, node, request).map(|reply| queue.try_send(reply));
                continue;
            }
            self.table().forward(port, &frame, |other| match (nodes.get(port), nodes.get(other)) {
                (Some(one), Some(other)) => !self.cluster.is_cut_off(one) && !self.cluster.is_cut_off(other),
                _ => true,
            });
        }
        self.table().plugged.remove(&port);
        Ok(())
    }
}

fn read_frame(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_FRAME {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = vec![0; length];
    reader.read_exact(&mut frame).map(|()| frame)
}

fn write_frame(writer: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    let length = u32::try_from(frame.len()).map_err(io::Error::other)?;
    writer.write_all(&[&length.to_be_bytes(), frame].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_flooded_until_their_destination_is_learnt_and_never_cross_a_partition() {
        let mut table = Table::default();
        let ports = [0, 1, 2].map(|port| {
            let (queue, queued) = sync_channel(8);
            table.plugged.insert(port, queue);
            queued
        });
        let mut send = |from: u8, to: [u8; 6], cut_off: Option<Port>| {
            table.forward(from.into(), &[to, [2, 0, 0, 0, 0, from]].concat(), |port| Some(port) != cut_off);
            ports.each_ref().map(|port| port.try_iter().count())
        };
        assert_eq!(send(0, [2, 0, 0, 0, 0, 1], None), [0, 1, 1]);
        assert_eq!(send(1, [2, 0, 0, 0, 0, 0], None), [1, 0, 0]);
        assert_eq!(send(1, [2, 0, 0, 0, 0, 0], Some(0)), [0, 0, 0]);
        assert_eq!(send(2, [0xff; 6], Some(0)), [0, 1, 0]);
    }

    #[test]
    fn an_oversized_frame_is_refused_unread() {
        assert_eq!(read_frame(&mut &[0xff; 4][..]).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}

//! Relays the nodes' DNS queries to the host's name server, which is often on the host's loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::Result;

const PORT: u16 = 53;
const PATIENCE: Duration = Duration::from_secs(5);
/// The queries that can be under way at once, by each of UDP and TCP.
const WORKERS: usize = 8;

pub(super) struct Forwarder {
    udp: UdpSocket,
    tcp: TcpListener,
}

impl Forwarder {
    pub fn bind(address: Ipv4Addr) -> Result<Self> {
        Ok(Self { udp: UdpSocket::bind((address, PORT))?, tcp: TcpListener::bind((address, PORT))? })
    }

    /// A query that fails gets no answer, and its sender asks again.
    pub fn start(self) -> Result<()> {
        for _ in 0..WORKERS {
            let (udp, tcp) = (self.udp.try_clone()?, self.tcp.try_clone()?);
            thread::spawn(move || {
                loop {
                    let _ = relay_datagram(&udp, host_server);
                }
            });
            thread::spawn(move || tcp.incoming().flatten().for_each(|client| drop(relay_stream(&client, host_server))));
        }
        Ok(())
    }
}

/// Read for each query, because a laptop changes networks.
fn host_server() -> io::Result<SocketAddr> {
    Ok((first_server(&std::fs::read_to_string("/etc/resolv.conf")?), PORT).into())
}

fn first_server(resolv_conf: &str) -> IpAddr {
    let servers = resolv_conf.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next());
    servers.filter_map(|server| server.parse().ok()).next().unwrap_or(Ipv4Addr::LOCALHOST.into())
}

fn relay_datagram(listener: &UdpSocket, upstream: impl Fn() -> io::Result<SocketAddr>) -> io::Result<()> {
    let mut message = [0; 4096];
    let (length, client) = listener.recv_from(&mut message)?;
    let server = upstream()?;
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(server)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.send(&message[..length])?;
    let length = socket.recv(&mut message)?;
    listener.send_to(&message[..length], client).map(drop)
}

fn relay_stream(client: &TcpStream, upstream: impl Fn() -> io::Result<SocketAddr>) -> io::Result<()> {
    let server = TcpStream::connect_timeout(&upstream()?, PATIENCE)?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = from.set_read_timeout(Some(PATIENCE)).and_then(|()| io::copy(&mut from, &mut to));
        to.shutdown(Shutdown::Write)
    };
    thread::scope(|scope| {
        scope.spawn(|| pump(client, &server));
        pump(&server, client)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_usable_server_is_taken() {
        let conf = "# nameserver 10.0.0.1\nsearch lan\nnameserver fe80::1%eth0\nnameserver\t127.0.0.53 # stub\r\n";
        assert_eq!(first_server(conf), Ipv4Addr::new(127, 0, 0, 53));
    }

    #[test]
    fn the_answer_returns_to_whoever_asked() {
        let [client, listener, server] = [(); 3].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        client.send_to(b"query", listener.local_addr().unwrap()).unwrap();
        let mut message = [0; 16];
        thread::scope(|scope| {
            scope.spawn(|| relay_datagram(&listener, || server.local_addr()).unwrap());
            let (length, relay) = server.recv_from(&mut message).unwrap();
            assert_eq!(&message[..length], b"query");
            server.send_to(b"answer", relay).unwrap();
        });
        let length = client.recv(&mut message).unwrap();
        assert_eq!(&message[..length], b"answer");
    }
}

//! Sends logs to the collectors that the config names, and to the console.
//!
//! The store is the only buffer. A slow collector falls behind in it, and holds up nothing but its own readers.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use corten_config::{LogDestination, Transport};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UdpSocket, lookup_host};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use super::{KernelLog, LogReader, Logs, records};
use crate::machine_config::MachineConfig;
use crate::runtime::{Controller, Pass, Waker, Wiring, backoff};
use crate::services::ServiceStatus;
use crate::task::OwnedTask;

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_DATAGRAM_BYTES: usize = 65_000;

enum Connection {
    Tcp(TcpStream),
    Udp(UdpSocket),
}

impl Connection {
    async fn open(destination: &LogDestination) -> Result<Self> {
        if destination.transport == Transport::Tcp {
            return Ok(Self::Tcp(TcpStream::connect(&destination.address).await?));
        }
        let address = lookup_host(&destination.address).await?.next().context("the name has no address")?;
        let socket = match address.is_ipv4() {
            true => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
            false => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).await?,
        };
        socket.connect(address).await?;
        Ok(Self::Udp(socket))
    }

    async fn send(&mut self, line: &[u8]) -> io::Result<()> {
        match self {
            // A write to a collector that has hung up would succeed once, and lose the line.
            Self::Tcp(stream) if matches!(stream.try_read(&mut [0; 64]), Ok(0)) => {
                Err(io::ErrorKind::BrokenPipe.into())
            }
            Self::Tcp(stream) => stream.write_all(line).await,
            Self::Udp(_) if line.len() > MAX_DATAGRAM_BYTES => Ok(()),
            Self::Udp(socket) => socket.send(line).await.map(drop),
        }
    }
}

/// One connection, which the logs take turns on.
struct Collector {
    destination: LogDestination,
    connection: Mutex<Option<Connection>>,
    fault: watch::Sender<Option<String>>,
    waker: Waker,
}

impl Collector {
    /// Returns once the record is sent. A fault is not logged, since that would be one more line to send.
    async fn send(&self, record: &serde_json::Value) {
        let (line, mut connection) = (format!("{record}\n"), self.connection.lock().await);
        for failures in 1.. {
            let attempt = async {
                let mut open = match connection.take() {
                    Some(open) => open,
                    None => Connection::open(&self.destination).await?,
                };
                open.send(line.as_bytes()).await?;
                anyhow::Ok(open)
            };
            let outcome = timeout(PATIENCE, attempt).await.unwrap_or_else(|late| Err(late.into()));
            let fault = outcome.as_ref().err().map(|error| format!("{error:#}"));
            if self.fault.send_replace(fault.clone()) != fault {
                self.waker.wake();
            }
            *connection = outcome.ok();
            if connection.is_some() {
                return;
            }
            sleep(backoff(failures, fastrand::f64())).await;
        }
    }

    async fn follow_service(self: Arc<Self>, service: String, mut reader: LogReader) {
        while let Ok(Some(lines)) = reader.next_stamped().await {
            for line in lines.split(|byte| *byte == b'\n') {
                if let Some(record) =
                    records::of_service(&service, &String::from_utf8_lossy(line), &self.destination.tags)
                {
                    self.send(&record).await;
                }
            }
        }
    }

    async fn follow_kernel(self: Arc<Self>, mut log: KernelLog) {
        while let Ok(Some(record)) = log.next_record().await {
            self.send(&records::of_kernel(&record)).await;
        }
    }
}

async fn copy_to_console(service: String, mut reader: LogReader) {
    // A serial line is slow, and the lines from before `debug` was set would hold it for minutes.
    let _ = reader.skip_to_last(20).await;
    while let Ok(Some(text)) = reader.next().await {
        let lines = String::from_utf8_lossy(&text);
        let lines: String =
            lines.lines().map(|line| format!("[{service}] {}\n", line.replace(char::is_control, " "))).collect();
        let open = || std::fs::File::options().append(true).custom_flags(nix::libc::O_NOCTTY).open("/dev/console");
        let _ = tokio::task::spawn_blocking(move || open()?.write_all(lines.as_bytes())).await;
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Route {
    Service(LogDestination, String),
    Kernel(LogDestination),
    Console(String),
}

pub struct Shipping {
    logs: Logs,
    collectors: BTreeMap<LogDestination, Arc<Collector>>,
    routes: BTreeMap<Route, OwnedTask>,
}

impl Shipping {
    pub fn new(logs: Logs) -> Self {
        Self { logs, collectors: BTreeMap::new(), routes: BTreeMap::new() }
    }

    fn start(&mut self, route: Route, waker: Waker) -> Result<OwnedTask> {
        let mut collector = |destination: LogDestination| {
            let (connection, fault) = Default::default();
            let new = Collector { destination: destination.clone(), connection, fault, waker: waker.clone() };
            self.collectors.entry(destination).or_insert(Arc::new(new)).clone()
        };
        let follower = |name: &str| self.logs.follower(name).context("there is no such log");
        Ok(match route {
            Route::Service(to, name) => OwnedTask::spawn(collector(to).follow_service(name.clone(), follower(&name)?)),
            Route::Kernel(to) => OwnedTask::spawn(collector(to).follow_kernel(KernelLog::open(true, false)?)),
            Route::Console(name) => OwnedTask::spawn(copy_to_console(name.clone(), follower(&name)?)),
        })
    }
}

impl Controller for Shipping {
    const NAME: &'static str = "log-shipping";

    fn wire(wiring: &Wiring) {
        // A service that starts may bring a new log.
        wiring.input::<MachineConfig>().input::<ServiceStatus>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> Result<()> {
        let logging = MachineConfig::active(pass).map(|active| active.config.logging.clone()).unwrap_or_default();
        let mut wanted = Vec::new();
        for name in self.logs.names() {
            wanted.extend(logging.services.iter().map(|to| Route::Service(to.clone(), name.clone())));
            wanted.extend(logging.debug.then_some(Route::Console(name)));
        }
        match corten_node::in_sandbox() && !logging.kernel.is_empty() {
            true => pass.waiting("a kernel of its own: a sandbox has no kernel log"),
            false => wanted.extend(logging.kernel.iter().cloned().map(Route::Kernel)),
        }
        self.routes.retain(|route, task| wanted.contains(route) && !task.is_finished());
        self.collectors.retain(|to, _| logging.services.contains(to) || logging.kernel.contains(to));
        wanted.retain(|route| !self.routes.contains_key(route));
        for route in wanted {
            let task = self.start(route.clone(), pass.waker())?;
            self.routes.insert(route, task);
        }
        for (destination, collector) in &self.collectors {
            if let Some(fault) = &*collector.fault.borrow() {
                pass.waiting(format!("the collector {} ({fault})", destination.address));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::io::{AsyncBufReadExt, BufReader};
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn a_record_waits_for_a_collector_that_is_down() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let destination = LogDestination { transport: Transport::Tcp, address, tags: BTreeMap::new() };
        let (connection, fault, waker) = Default::default();
        let collector = Collector { destination, connection, fault, waker };
        let receive = async {
            collector.fault.subscribe().wait_for(Option::is_some).await.unwrap();
            let (stream, _) = socket.listen(1).unwrap().accept().await.unwrap();
            BufReader::new(stream).lines().next_line().await.unwrap()
        };
        let record = json!({ "msg": "a\nb" });
        let ((), line) = tokio::join!(collector.send(&record), receive);
        assert_eq!(line.unwrap(), r#"{"msg":"a\nb"}"#);
        assert_eq!(*collector.fault.borrow(), None);
    }
}

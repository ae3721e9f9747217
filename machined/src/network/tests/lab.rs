//! A node and its switch, in namespaces of one test's own that have no way out.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use corten_config::{GenerateOptions, MachineType, Network, SecretsBundle};
use tempfile::TempDir;

use crate::machine_config::MachineConfig;
use crate::network::{Host, HostnameStatus, NodeAddress, spawn_on};
use crate::runtime::{Condition, Runtime, Store};

const INSIDE: &str = "CORTEN_TEST_IN_NAMESPACES";
const DEADLINE: Duration = Duration::from_secs(90);
/// Runs what follows at the far end of the cables.
pub const SWITCH: &str = "nsenter --net=/run/netns/switch";

/// Runs the calling test again as PID 1 of new namespaces, so that whatever it starts ends with it.
/// It takes a new process because one with threads cannot enter a user namespace, and that spares us root.
pub fn isolated(body: impl FnOnce(Lab)) {
    if std::process::id() == 1 && std::env::var_os(INSIDE).is_some() {
        return body(Lab::new());
    }
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net", "--uts", "--mount", "--pid", "--kill-child"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
}

fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Runs a command that must succeed, and gives its output.
pub fn run(line: &str) -> String {
    let output = command(line).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Every address and main-table route, as iproute2 sees them.
pub fn kernel() -> String {
    ["ip -oneline address", "ip route", "ip -6 route"].map(run).concat()
}

/// Connects `eth<number>` to `port<number>` of the switch, which is 10.0.<number>.1/24.
pub fn plug(number: u8) {
    run(&format!(
        "ip link add eth{number} address 02:00:00:00:00:{number:02x} type veth peer port{number} netns switch"
    ));
    run(&format!("{SWITCH} ip address add 10.0.{number}.1/24 dev port{number}"));
    run(&format!("{SWITCH} ip link set port{number} up"));
}

/// Ended when dropped.
pub struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

pub struct Lab {
    folder: TempDir,
    pub(super) host: Host,
    runtime: Runtime,
    /// The controllers run only inside [`Self::until`].
    executor: tokio::runtime::Runtime,
}

impl Lab {
    fn new() -> Self {
        run("mount -t tmpfs none /run");
        run("ip netns add switch");
        for scope in ["all", "default"] {
            fs::write(format!("/proc/sys/net/ipv4/conf/{scope}/rp_filter"), "1").unwrap();
        }
        let folder = tempfile::tempdir_in("/run").unwrap();
        let [run, etc, state] = ["run", "etc", "state"].map(|name| folder.path().join(name));
        [&run, &etc, &state].iter().for_each(|path| fs::create_dir(path).unwrap());
        let host = Host {
            run,
            etc,
            state,
            veth_uplinks: true,
            default_dhcp: true,
            given_hostname: None,
            arguments: Default::default(),
        };
        Self { folder, host, runtime: Runtime::default(), executor: executor() }
    }

    /// Starts the controllers, after dropping any earlier ones as a kill would. `None` is maintenance mode.
    pub fn start(&mut self, network: Option<Network>) {
        (self.executor, self.runtime) = (executor(), Runtime::default());
        if let Some(network) = network {
            self.configure(network);
        }
        self.within(|| spawn_on(&self.runtime, self.host.clone()));
    }

    /// Loses everything but STATE.
    pub fn reboot(&mut self, network: Option<Network>) {
        for folder in [&self.host.run, &self.host.etc] {
            fs::remove_dir_all(folder).unwrap();
            fs::create_dir(folder).unwrap();
        }
        self.start(network);
    }

    pub fn configure(&self, network: Network) {
        let config = corten_config::Config { network, ..corten_config::parse(base_text().as_bytes()).unwrap().config };
        self.store().put(MachineConfig::ID, MachineConfig { config, documents: Default::default() });
    }

    /// Takes the network from documents, each given as its kind and keys on one line.
    pub fn configure_with(&self, documents: &[&str]) {
        let patch: String =
            documents.iter().map(|keys| format!("---\n{{apiVersion: v1alpha1, kind: {keys}}}\n")).collect();
        self.configure(corten_config::parse((base_text() + &patch).as_bytes()).unwrap().config.network);
    }

    /// Restarts the controllers on the same config.
    pub fn restart(&mut self) {
        self.start(MachineConfig::active(self.store()).map(|active| active.config.network.clone()));
    }

    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        let _context = self.executor.enter();
        work()
    }

    pub fn store(&self) -> &Store {
        self.runtime.store()
    }

    /// Its output goes to the file `name`.
    pub fn background(&self, name: &str, line: &str) -> Background {
        let log = File::create(self.folder.path().join(name)).unwrap();
        Background(command(line).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
    }

    /// Serves one port of the switch, with DNS off. It logs to the file `port<number>`.
    pub fn dnsmasq(&self, number: u8, options: &str) -> Background {
        let fixed =
            "--no-daemon --conf-file=/dev/null --port=0 --no-resolv --no-hosts --no-ping --leasefile-ro --log-dhcp";
        let port = format!("port{number}");
        self.background(&port, &format!("{SWITCH} dnsmasq {fixed} --bind-interfaces --interface={port} {options}"))
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.path().join(file)).unwrap_or_default()
    }

    pub fn address(&self) -> Arc<NodeAddress> {
        self.store().get(NodeAddress::ID).unwrap_or_default()
    }

    pub fn condition(&self, controller: &str) -> String {
        self.store()
            .get::<Condition>(controller)
            .map(|last| format!("{:?}: {}", last.state, last.reason))
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn until(&self, mut holds: impl FnMut() -> bool) {
        let started = Instant::now();
        loop {
            self.executor.block_on(async { tokio::time::sleep(Duration::from_millis(20)).await });
            if holds() {
                return;
            }
            let state =
                || [kernel(), self.condition("network"), self.condition("hostname"), self.read("port0")].join("\n");
            assert!(started.elapsed() < DEADLINE, "the condition never held:\n{}", state());
        }
    }

    #[track_caller]
    pub fn until_primary(&self, address: &str) {
        self.until(|| self.address().primary == Some(super::ip(address)));
    }

    #[track_caller]
    pub fn until_hostname(&self, holds: impl Fn(&HostnameStatus) -> bool) -> Arc<HostnameStatus> {
        let status = || self.store().get::<HostnameStatus>(HostnameStatus::ID);
        self.until(|| status().is_some_and(|status| holds(&status)));
        status().unwrap()
    }
}

fn executor() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn base_text() -> String {
    let options = GenerateOptions::new("lab", "https://10.0.0.2:6443".parse().unwrap());
    let secrets = SecretsBundle::generate(SystemTime::now()).unwrap();
    corten_config::generate(&options, &secrets, MachineType::Worker)
}

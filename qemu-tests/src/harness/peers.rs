//! dnsmasq and chrony, on the loopback of the network namespace that starts them.

use std::fs::File;
use std::process::{Child, Stdio};

use anyhow::Result;

use super::{Env, Program};

/// Ended when dropped.
pub struct Peer(Child);

impl Peer {
    pub const TIME_PORT: u16 = 1123;

    /// Gives `time.test` the loopback address, and every other name under `test` 192.0.2.7. It forwards nothing.
    pub fn name_server() -> Result<Self> {
        let options = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces --local-ttl=3600 \
            --listen-address=127.0.0.1 --local=/#/ --address=/test/192.0.2.7 --address=/time.test/127.0.0.1";
        Program::new("dnsmasq").words(options).spawn(Stdio::null()).map(Self)
    }

    /// Serves this machine's time. `-x` keeps it from touching the clock.
    pub fn time_server(env: &Env) -> Result<Self> {
        let folder = env.home().join("chrony");
        tar::Archive::new(File::open(env.tools.join("chrony.tar"))?).unpack(&folder)?;
        let settings = "local stratum 3\nbindaddress 127.0.0.1\nallow\ncmdport 0\nbindcmdaddress /\npidfile /\n";
        env.write("chrony/chrony.conf", format!("{settings}port {}\n", Self::TIME_PORT))?;
        let loader = Program::new(folder.join("ld-linux-x86-64.so.2")).at_home(&folder);
        loader.words("--library-path . ./chronyd -x -d -4 -u root -f chrony.conf").spawn(Stdio::null()).map(Self)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

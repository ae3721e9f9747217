//! The pause program, run as an ordinary child.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

#[test]
fn pause_outlives_sigchld_and_exits_cleanly_when_told() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut pause = Command::new(env!("CARGO_BIN_EXE_pause")).spawn().unwrap();
        let pid = Pid::from_raw(pause.id().cast_signed());
        let wait_until_asleep = || {
            let deadline = Instant::now() + Duration::from_secs(60);
            while !fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains("(pause) S") {
                assert!(Instant::now() < deadline, "pause is not waiting");
                thread::yield_now();
            }
        };
        wait_until_asleep();
        kill(pid, Signal::SIGCHLD).unwrap();
        wait_until_asleep();
        kill(pid, signal).unwrap();
        assert!(pause.wait().unwrap().success());
    }
}

//! What init does for as long as the node runs.

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use anyhow::Result;
use corten_disk::slots::Cause;
use corten_node::init_request::{InitRequest, PowerAction};
use corten_node::{in_sandbox, paths};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::console;
use crate::machined::{self, Launcher};
use crate::power_button::PowerButtons;
use crate::reaper::{Reaped, reap_one};
use crate::schedule::{Schedule, Step};
use crate::trial::Trial;
use crate::watchdog::Watchdog;

/// How often to feed the watchdog and to look for new devices.
const TICK: Duration = Duration::from_secs(5);
/// What machined gets to stop the node after the power button.
const BUTTON_DEADLINE: Duration = Duration::from_secs(120);

/// machined falls back by itself at the health timeout, and knows better why.
const TRIAL_GRACE: Duration = Duration::from_secs(30);

/// Called first: the kernel drops a signal that PID 1 neither handles nor blocks.
pub fn capture_signals() -> Result<SignalFd> {
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

pub struct EventLoop<'a> {
    signals: SignalFd,
    requests: UnixDatagram,
    buttons: PowerButtons,
    launcher: Launcher,
    machined: Option<Pid>,
    schedule: Schedule,
    trial: &'a mut Trial,
    /// How machined last ended.
    last_end: String,
}

impl<'a> EventLoop<'a> {
    pub fn new(signals: SignalFd, trial: &'a mut Trial) -> Result<Self> {
        let launcher = Launcher::new()?;
        let requests = machined::bind(paths::INIT_SOCKET, 0o600)?;
        requests.set_nonblocking(true)?;
        let mut schedule = Schedule::new(Instant::now());
        if let Some(timeout) = trial.health_timeout() {
            schedule.begin_trial(Instant::now() + timeout + TRIAL_GRACE);
        }
        Ok(Self {
            signals,
            requests,
            buttons: PowerButtons::default(),
            launcher,
            machined: None,
            schedule,
            trial,
            last_end: String::new(),
        })
    }

    /// Returns when it is time to shut down.
    pub fn run(mut self, watchdog: &mut Watchdog) -> PowerAction {
        let mut tick = Instant::now();
        loop {
            let now = Instant::now();
            if now >= tick {
                watchdog.feed();
                if !in_sandbox() {
                    self.buttons.discover();
                }
                tick = now + TICK;
            }
            match self.schedule.next(now) {
                Step::StartMachined => self.start_machined(),
                Step::Shutdown(action) => return self.leave(action, Cause::Requested),
                Step::FallBack(cause) => return self.leave(PowerAction::Reboot, cause),
                Step::Wait(until) => self.wait(until.map_or(tick, |until| until.min(tick)) - now),
            }
            // Reaping comes first, so that the last request of a dead machined is read before a restart.
            self.handle_signals();
            self.handle_requests(watchdog);
            if self.buttons.was_pressed() {
                self.power_off("the power button was pressed");
            }
        }
    }

    fn leave(self, action: PowerAction, cause: Cause) -> PowerAction {
        // It has finished or run out of time. It would outlast SIGTERM, and restart services.
        self.signal_machined(Signal::SIGKILL);
        let reason = match cause {
            Cause::MachinedCrashed => &format!("machined kept crashing, last with {}", self.last_end),
            Cause::MachinedHung => "machined hung: it gave no verdict on the node's health by the deadline",
            _ => "the node was told to reboot or shut down before the trial was decided",
        };
        self.trial.fail(cause, reason);
        action
    }

    fn wait(&self, longest: Duration) {
        let sources = [self.signals.as_fd(), self.requests.as_fd()].into_iter().chain(self.buttons.descriptors());
        let mut sources: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        // poll rounds down to milliseconds, and would spin through the last one.
        let timeout = PollTimeout::try_from(longest + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
        let _ = poll(&mut sources, timeout);
    }

    fn start_machined(&mut self) {
        match self.launcher.start() {
            Ok(pid) => {
                console::info(format_args!("started machined"));
                self.machined = Some(pid);
                self.schedule.machined_started(Instant::now());
            }
            Err(error) => {
                console::error(format_args!("cannot start machined: {error:#}"));
                self.last_end = format!("{error:#}");
                self.schedule.machined_ended(Instant::now());
            }
        }
    }

    fn handle_signals(&mut self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            match Signal::try_from(signal.ssi_signo.cast_signed()) {
                Ok(Signal::SIGTERM) if in_sandbox() => self.power_off("asked to stop"),
                Ok(Signal::SIGINT) => console::error(format_args!("Ctrl-Alt-Del is ignored; use `osctl reboot`")),
                _ => {}
            }
        }
        while let Reaped::Child(pid, status) = reap_one() {
            if self.machined.take_if(|machined| *machined == pid).is_some() {
                console::error(format_args!("machined ended with {status}"));
                self.last_end = status.to_string();
                self.schedule.machined_ended(Instant::now());
                if self.schedule.is_crash_looping() {
                    self.launcher.show_unread_output();
                }
            }
        }
    }

    fn handle_requests(&mut self, watchdog: &mut Watchdog) {
        let mut datagram = [0; 1024];
        while let Ok(length) = self.requests.recv(&mut datagram) {
            if let Err(error) = self.handle_request(&datagram[..length], watchdog) {
                console::error(format_args!("a request failed: {error:#}"));
            }
        }
    }

    fn handle_request(&mut self, datagram: &[u8], watchdog: &mut Watchdog) -> Result<()> {
        match InitRequest::decode(datagram)? {
            InitRequest::KeepPipe { name } => self.launcher.keep_pipe(name)?,
            InitRequest::Watchdog(setting) => watchdog.set(setting),
            InitRequest::EndTrial => {
                self.schedule.end_trial();
                self.trial.pass();
            }
            InitRequest::Power { action, within_seconds } => {
                self.schedule
                    .machined_requests_power(action, Instant::now() + Duration::from_secs(within_seconds.into()));
            }
        }
        Ok(())
    }

    fn power_off(&mut self, reason: &str) {
        console::info(format_args!("{reason}"));
        self.schedule.request_power(PowerAction::PowerOff, Instant::now() + BUTTON_DEADLINE);
        self.signal_machined(Signal::SIGPWR);
    }

    fn signal_machined(&self, signal: Signal) {
        if let Some(machined) = self.machined {
            let _ = kill(machined, signal);
        }
    }
}

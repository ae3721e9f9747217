//! Running a program, with a deadline.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags};
use serde_json::Value;

use super::{PATIENCE, expect_text};

pub struct Program {
    command: Command,
    input: String,
    limit: Duration,
}

pub struct Finished {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
    pub took: Duration,
}

impl Program {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        // Longer than the program's own deadlines, whose errors say more.
        Self { command: Command::new(program), input: String::new(), limit: PATIENCE * 2 }
    }

    /// Keeps the user's own configs and proxies out of the test.
    pub fn at_home(mut self, home: &Path) -> Self {
        self.command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        self.command.env("HOME", home).current_dir(home);
        self
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Adds each word as an argument.
    pub fn words(self, words: &str) -> Self {
        words.split_whitespace().fold(self, Self::arg)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(self, input: &Value) -> Self {
        Self { input: input.to_string(), ..self }
    }

    pub fn within(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    pub fn spawn(mut self, stdout: impl Into<Stdio>) -> Result<Child> {
        Ok(self.command.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::null()).spawn()?)
    }

    fn line(&self) -> String {
        let program = Path::new(self.command.get_program()).file_name().unwrap_or_default();
        let words: Vec<_> = [program].into_iter().chain(self.command.get_args()).map(OsStr::to_string_lossy).collect();
        format!("`{}`", words.join(" "))
    }

    /// Fails only if the program cannot start or does not end.
    pub fn finish(&mut self) -> Result<Finished> {
        let (mut stdin, stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?);
        stdin.write_all(self.input.as_bytes())?;
        stdin.rewind()?;
        self.command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let started = Instant::now();
        let mut child = self.command.spawn().with_context(|| format!("starting {}", self.line()))?;
        let exit = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let timed_out =
            rustix::event::poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&self.limit.try_into()?))? == 0;
        let took = started.elapsed();
        if timed_out {
            child.kill()?;
        }
        let succeeded = child.wait()?.success();
        let (stdout, stderr) = (read(stdout)?, read(stderr)?);
        if timed_out {
            bail!("{} did not end within {:?}:\n{stdout}{stderr}", self.line(), self.limit);
        }
        Ok(Finished { succeeded, stdout, stderr, took })
    }

    pub fn succeed(mut self) -> Result<Finished> {
        let finished = self.finish()?;
        ensure!(finished.succeeded, "{} failed:\n{}{}", self.line(), finished.stdout, finished.stderr);
        Ok(finished)
    }

    /// The standard output of a run that must succeed.
    pub fn run(self) -> Result<String> {
        Ok(self.succeed()?.stdout)
    }

    /// Must succeed and print each of `expected`.
    pub fn prints(self, expected: &[&str]) -> Result<()> {
        let line = self.line();
        expect_text(&self.run()?, expected).context(line)
    }

    /// Must fail and give each of `reasons`.
    pub fn fails_with(mut self, reasons: &[&str]) -> Result<Finished> {
        let finished = self.finish()?;
        ensure!(!finished.succeeded, "{} was not refused:\n{}{}", self.line(), finished.stdout, finished.stderr);
        expect_text(&finished.stderr, reasons).context(self.line())?;
        Ok(finished)
    }

    /// Runs with `-o json`, and gives each document.
    pub fn documents(self) -> Result<Vec<Value>> {
        let text = self.words("-o json").run()?;
        serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<_, _>>().context(text)
    }

    pub fn json(self) -> Result<Value> {
        self.documents()?.pop().context("the output is empty")
    }
}

fn read(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    std::io::copy(&mut file, &mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

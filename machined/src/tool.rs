//! Running one of the image's programs to its end.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::AsyncWriteExt;

const DEADLINE: Duration = Duration::from_secs(120);

pub async fn run(program: &str, args: &[&str], input: &str) -> anyhow::Result<()> {
    output(program, args, input).await.map(drop)
}

/// What the program prints.
pub async fn output(program: &str, args: &[&str], input: &str) -> anyhow::Result<String> {
    let mut command = tokio::process::Command::new(program);
    command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let work = async {
        let mut child = command.spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            stdin.write_all(input.as_bytes()).await?;
        }
        let output = child.wait_with_output().await?;
        ensure!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let result = tokio::time::timeout(DEADLINE, work).await.unwrap_or_else(|late| Err(late.into()));
    result.with_context(|| format!("running {program}"))
}

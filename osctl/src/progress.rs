//! Telling the user what long work waits for: a spinner on a terminal, plain lines anywhere else.

use std::io::{IsTerminal, Write};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};

use crate::connection::DialError;
use crate::error;
use crate::output::escape_line;

const SPINNER_TEMPLATE: &str = "{spinner} {elapsed:>3} {wide_msg}";
const BAR_TEMPLATE: &str = "{spinner} {elapsed:>3} {msg} {wide_bar} {bytes}/{total_bytes}";
const SPINNER_STEP: Duration = Duration::from_millis(100);

static SPINNERS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes to standard error, above any spinner.
pub fn note(text: &str) {
    // With standard error gone there is nobody to tell.
    let _ = SPINNERS.suspend(|| writeln!(std::io::stderr(), "{}", crate::output::escape(text.trim_end())));
}

fn style(template: &'static str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is a constant")
}

pub struct Progress {
    label: String,
    spinner: Option<ProgressBar>,
    current: Mutex<String>,
}

impl Progress {
    /// Every line starts with `label`: the name of a node or of a cluster.
    pub fn new(label: &str) -> Progress {
        let spinner = std::io::stderr().is_terminal().then(|| SPINNERS.add(ProgressBar::new_spinner()));
        Progress { label: label.to_owned(), spinner, current: Mutex::default() }
    }

    /// Names what the work waits for now. Saying the same again prints nothing.
    pub fn waiting(&self, what: &str) {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if *current == what {
            return;
        }
        what.clone_into(&mut current);
        match &self.spinner {
            Some(spinner) => {
                spinner.set_style(style(SPINNER_TEMPLATE));
                spinner.set_message(escape_line(&format!("{}: {what}", self.label)).into_owned());
                spinner.enable_steady_tick(SPINNER_STEP);
            }
            None => self.note(what),
        }
    }

    /// Shows how far a transfer is: a bar on a terminal, and elsewhere a line for each quarter.
    pub fn transferring(&self, what: &str, done: u64, total: u64) {
        let Some(bar) = &self.spinner else {
            let percent = done.saturating_mul(4).checked_div(total).unwrap_or(4).saturating_mul(25);
            return self.waiting(&format!("{what} {}: {percent}%", HumanBytes(total)));
        };
        self.waiting(what);
        bar.set_length(total);
        bar.set_position(done);
        bar.set_style(style(BAR_TEMPLATE));
    }

    pub fn waiting_for_api(&self, failure: &anyhow::Error) {
        let reason = match failure.downcast_ref() {
            // Their usual advice does not fit a wait.
            Some(DialError::Maintenance) => "the node is in maintenance mode".to_owned(),
            Some(DialError::Unreachable(endpoint, _)) => format!("{endpoint} does not answer yet"),
            _ => error::describe(failure),
        };
        self.waiting(&format!("waiting for the node's API: {reason}"));
    }

    /// Prints a line that stays.
    pub fn note(&self, text: &str) {
        note(&format!("{}: {text}", self.label));
    }

    /// Gives `work` this long, then fails naming what it last waited for.
    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        if let Ok(outcome) = tokio::time::timeout(limit, work).await {
            return outcome;
        }
        let current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let last = if current.is_empty() { "waiting for the node's API" } else { &current };
        bail!("timed out after {:#}: {last}", jiff::SignedDuration::try_from(limit)?)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(spinner) = &self.spinner {
            spinner.finish_and_clear();
        }
    }
}

//! Benchmarks. Each prints rows of a Markdown table; `docs/testing.md` gives the methods.

pub mod apply;
pub mod backup;
pub mod clients;
pub mod config_keys;
pub mod failover;
pub mod growth;
pub mod host_services;
pub mod image;
pub mod links;
pub mod node;
pub mod routing;
pub mod upgrade;

use std::time::Duration;

use anyhow::Result;

struct Samples(Vec<Duration>);

impl Samples {
    fn take(runs: usize, mut measure: impl FnMut() -> Result<Duration>) -> Result<Self> {
        (0..runs).map(|_| measure()).collect::<Result<_>>().map(Self)
    }

    fn median(&self) -> Duration {
        let mut sorted = self.0.clone();
        sorted.sort();
        sorted.get(sorted.len() / 2).copied().unwrap_or_default()
    }

    fn print(&self, subject: &str) {
        let (least, most) = (self.0.iter().min().copied(), self.0.iter().max().copied());
        let [least, most] = [least, most].map(Option::unwrap_or_default);
        let spread = format!("median of {}, {least:.2?} to {most:.2?}", self.0.len());
        row(subject, &format!("{:.2?}", self.median()), &spread);
    }
}

fn row(subject: &str, result: &str, remark: &str) {
    println!("| {subject} | {result} | {remark} |");
}

//! Long runs of seeded faults.

pub mod power_cuts;
pub mod processes;

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::harness::Env;

#[derive(clap::Args)]
pub struct Seeds {
    #[arg(long, value_name = "FROM..TO", value_parser = parse_range)]
    seeds: Range<u64>,
    /// Start no seed after this long
    #[arg(long)]
    minutes: u32,
    /// Run only if the soak's name contains this
    #[arg(default_value = "")]
    only: String,
}

fn parse_range(text: &str) -> Result<Range<u64>> {
    let (from, to) = text.split_once("..").context("expected a range such as 0..40")?;
    Some(from.parse()?..to.parse()?).filter(|seeds| !seeds.is_empty()).context("the range is empty")
}

impl Seeds {
    pub fn run(&self, env: &Env, name: &str, soak: fn(&Env, &Self) -> Result<()>) -> Result<()> {
        if name.contains(&self.only) { soak(env, self).and(env.clean_up()) } else { Ok(()) }
    }

    /// Says where to go on if a seed fails or the time is up.
    fn each(&self, name: &str, mut round: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let started = Instant::now();
        for seed in self.seeds.clone() {
            let resume = format!("`make soak ONLY={name} SEEDS={seed}..{}`", self.seeds.end);
            if started.elapsed() > Duration::from_mins(self.minutes.into()) {
                println!("the time is up; go on with {resume}");
                break;
            }
            round(seed).context(resume)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeds_are_a_range_that_holds_some() {
        assert_eq!(parse_range("3..7").unwrap(), 3..7);
        assert!(["", "3", "7..3", "3..3", "a..b"].iter().all(|text| parse_range(text).is_err()));
    }
}

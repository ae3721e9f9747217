//! Writing down a config that has passed its checks. Everything here blocks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::history::{History, Outcome};
use super::stored::{self, StoredConfig};
use super::trial::{Judge, Record};
use crate::runtime::Store;

pub struct Commit {
    pub config: Arc<StoredConfig>,
    /// The last config that the node ran and that is not on trial.
    pub good: Option<Arc<StoredConfig>>,
    pub trial: Option<(Judge, Duration)>,
    /// Otherwise it takes effect at the next boot.
    pub begins_now: bool,
    pub by: String,
}

impl Commit {
    pub fn write(self, store: &Store) -> Result<Option<Record>> {
        let Self { config, good, trial, begins_now, by } = self;
        let record = match trial {
            Some((judge, timeout)) => {
                // A revert must not lead to a staged config, which has never run.
                let saved = stored::good()?;
                if let Some(good) = good.filter(|good| saved.is_none_or(|it| it.documents() != good.documents())) {
                    good.save()?;
                }
                let record = Record::new(config.clone(), judge, timeout, begins_now)?;
                record.write()?;
                Some(record)
            }
            None => {
                config.save()?;
                Record::remove()?;
                None
            }
        };
        if begins_now {
            config.record_as_active();
        }
        let outcome = match (begins_now, &record) {
            (false, _) => Outcome::Staged,
            (true, Some(_)) => Outcome::OnTrial,
            (true, None) => Outcome::Applied,
        };
        let id = record.as_ref().map(|record| record.id.clone());
        History::update(store, |history| history.add(config.documents(), &by, outcome, id));
        if let Err(error) = stored::publish_next_boot(store) {
            tracing::warn!("showing the next boot's config: {error:#}");
        }
        Ok(record)
    }
}

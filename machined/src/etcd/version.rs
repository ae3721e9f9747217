//! Which etcd may open the data. etcd moves up one minor version at a time and never back.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Minor(pub u16, pub u16);

impl Minor {
    fn follows(self, other: Self) -> bool {
        self.0 == other.0 && self.1.checked_sub(other.1) == Some(1)
    }
}

impl FromStr for Minor {
    type Err = anyhow::Error;

    fn from_str(version: &str) -> anyhow::Result<Self> {
        let mut numbers = version.split('.').map(|number| number.parse().ok());
        let (major, minor) = (numbers.next().flatten(), numbers.next().flatten());
        major
            .zip(minor)
            .map(|(major, minor)| Self(major, minor))
            .with_context(|| format!("{version:?} is no version of etcd"))
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

/// Whether an image that bundles `new` can serve the data. One that is a step behind runs the kept binary, as
/// after a rollback.
pub fn check_upgrade(data: Minor, new: Minor) -> anyhow::Result<()> {
    let is_near = new == data || new.follows(data) || data.follows(new);
    ensure!(
        is_near || new < data,
        "the image has etcd {new}, and this node's data is of etcd {data}. etcd cannot skip a minor version: \
         upgrade first to a release with etcd {}",
        Minor(data.0, data.1.saturating_add(1))
    );
    ensure!(
        is_near,
        "the image has etcd {new}, too old for this node's data, which is of etcd {data}: choose a later release"
    );
    Ok(())
}

//! Where the running root came from. init records it for machined.

use std::fmt;

use crate::Role;

/// `disk` is a kernel name such as `sda`, which holds for one boot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RootSource {
    Slot { disk: String, slot: Role },
    Iso { disk: String },
}

impl RootSource {
    /// The reverse of `to_string`.
    pub fn parse(text: &str) -> Option<Self> {
        let (place, disk) = text.split_once(" on ")?;
        let disk = disk.to_owned();
        match Role::SLOTS.into_iter().find(|slot| slot.label() == place) {
            Some(slot) => Some(Self::Slot { disk, slot }),
            None => (place == "ISO").then_some(Self::Iso { disk }),
        }
    }
}

impl fmt::Display for RootSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slot { disk, slot } => write!(formatter, "{slot} on {disk}"),
            Self::Iso { disk } => write!(formatter, "ISO on {disk}"),
        }
    }
}

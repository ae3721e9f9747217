//! What gets a machine from its firmware to init.

pub mod initrd;
pub mod iso;
pub mod uki;

//! Tests of the disk formats, on image files and on a disk in memory.

#[cfg(test)]
mod boot_loader;
#[cfg(test)]
mod erasing;
mod model;
#[cfg(test)]
mod outside_tools;
#[cfg(test)]
mod power_cuts;
#[cfg(test)]
mod refusals;
#[cfg(test)]
mod slots;

//! The system calls that need unsafe code.

#![allow(unsafe_code)]

pub mod async_fd;
pub mod child;
pub mod clock;
pub mod device_filter;
pub mod device_mapper;
pub mod discard;
pub mod loop_device;
pub mod mount;
pub mod partition;
pub mod watchdog;

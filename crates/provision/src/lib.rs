//! Local clusters in QEMU or in a sandbox.

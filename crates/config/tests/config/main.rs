//! The crate as its callers use it.

#![cfg(test)]

mod files;
mod host_keys;
mod host_services;
mod images;
mod links;
mod meaning;
mod patches;
mod reference;
mod refusals;
mod review;
mod rotation;
mod traffic;

use std::sync::LazyLock;
use std::time::SystemTime;

use corten_config::{Errors, GenerateOptions, MachineType, Parsed, Patch, SecretsBundle};

static SECRETS: LazyLock<SecretsBundle> = LazyLock::new(|| SecretsBundle::generate(SystemTime::now()).unwrap());

fn generated(machine_type: MachineType) -> String {
    let options = GenerateOptions::new("demo", "https://192.168.1.10:6443".parse().unwrap());
    corten_config::generate(&options, &SECRETS, machine_type)
}

fn control_plane() -> String {
    generated(MachineType::ControlPlane)
}

/// The text of a control plane's config after the patch.
fn patched(patch: &str) -> Result<String, Errors> {
    corten_config::patch(control_plane().as_bytes(), &[Patch::parse(patch.as_bytes())?])
}

fn parse(text: &str) -> Result<Parsed, Errors> {
    corten_config::parse(text.as_bytes())
}

#[track_caller]
fn with(patch: &str) -> Parsed {
    parse(&patched(patch).unwrap()).unwrap()
}

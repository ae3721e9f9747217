//! The commands that need no node, run as a user runs them.

#![cfg(test)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

const GENERATE: &str = "gen config demo https://192.168.1.10:6443";

/// Standard output, or on failure standard error.
fn osctl(folder: &Path, arguments: &str) -> Result<String, String> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_osctl")).args(arguments.split(' ')).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn generated_files_are_private_valid_and_the_same_for_the_same_secrets() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    osctl(folder, "gen secrets").unwrap();
    osctl(folder, &format!("{GENERATE} --with-secrets secrets.yaml -o out")).unwrap();
    for name in ["secrets.yaml", "out/controlplane.yaml", "out/worker.yaml", "out/osconfig"] {
        assert_eq!(fs::metadata(folder.join(name)).unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert_eq!(
        osctl(folder, "validate -c out/worker.yaml -m metal --strict").unwrap(),
        "out/worker.yaml is a valid worker config\n"
    );
    let again = osctl(folder, &format!("{GENERATE} --with-secrets secrets.yaml -t controlplane -o -")).unwrap();
    assert_eq!(again, fs::read_to_string(folder.join("out/controlplane.yaml")).unwrap());
}

#[test]
fn nothing_is_written_when_a_file_is_in_the_way_or_an_option_is_bad() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("osconfig"), "mine").unwrap();
    assert!(osctl(folder, GENERATE).unwrap_err().contains("--force"));
    assert!(
        osctl(folder, &format!("{GENERATE} --force --install-disk sda")).unwrap_err().contains("machine.install.disk")
    );
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(folder.join("osconfig")).unwrap(), "mine");
    osctl(folder, &format!("{GENERATE} --force")).unwrap();
    assert!(fs::read_to_string(folder.join("osconfig")).unwrap().starts_with("context: demo\n"));
}

#[test]
fn patches_reach_their_machine_type_and_validate_weighs_the_result() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("unused.yaml"), "persist: false").unwrap();
    fs::write(folder.join("diskless.yaml"), "machine: {install: {$patch: delete}}").unwrap();
    osctl(folder, &format!("{GENERATE} --config-patch-worker @unused.yaml")).unwrap();
    osctl(folder, "validate -c controlplane.yaml --strict").unwrap();
    osctl(folder, "validate -c worker.yaml").unwrap();
    assert!(osctl(folder, "validate -c worker.yaml --strict").unwrap_err().contains("persist: has no effect"));
    assert!(osctl(folder, "machineconfig patch worker.yaml -p diskless.yaml").unwrap_err().contains("@diskless.yaml"));
    osctl(folder, "machineconfig patch worker.yaml -p @diskless.yaml -o worker.yaml").unwrap();
    osctl(folder, "validate -c worker.yaml -m cloud").unwrap();
    assert!(osctl(folder, "validate -c worker.yaml -m metal").unwrap_err().contains("names no disk"));
}

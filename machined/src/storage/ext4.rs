//! Formatting, repairing and mounting ext4.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::mount::MountFlags;

const MKE2FS: &str = "/usr/sbin/mke2fs";
const E2FSCK: &str = "/usr/sbin/e2fsck";
/// The superblock's `s_state`, and its flag for errors that the kernel has met.
const STATE_OFFSET: u64 = 1024 + 58;
const HAS_ERRORS: u16 = 2;

/// Takes about the same time on a disk of any size: the kernel clears the inode tables later.
pub fn format(device: &Path, label: &str) -> Result<()> {
    let quick = "lazy_itable_init=1,lazy_journal_init=1,nodiscard";
    run(MKE2FS, &["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "1", "-E", quick, "-L", label], device, 0)
}

/// A healthy filesystem is not checked: the kernel replays its journal after a power cut.
pub fn mount(device: &Path, target: &str, flags: MountFlags) -> Result<()> {
    let mount = || rustix::mount::mount(device, target, "ext4", flags | MountFlags::NOATIME, c"errors=remount-ro");
    let failed = || format!("mounting {} on {target}", device.display());
    if !has_errors(device).with_context(failed)? {
        match mount() {
            Err(error) if error != Errno::BUSY => tracing::warn!("{}: {error}", failed()),
            outcome => return outcome.with_context(failed),
        }
    }
    repair(device).context("the filesystem is damaged and was not reformatted")?;
    mount().with_context(failed)
}

fn has_errors(device: &Path) -> std::io::Result<bool> {
    let mut state = [0; 2];
    File::open(device)?.read_exact_at(&mut state, STATE_OFFSET)?;
    Ok(u16::from_le_bytes(state) & HAS_ERRORS != 0)
}

fn repair(device: &Path) -> Result<()> {
    tracing::warn!("repairing the filesystem on {}", device.display());
    // Statuses up to 3 mean that every error was corrected.
    run(E2FSCK, &["-f", "-y"], device, 3)
}

fn run(tool: &str, arguments: &[&str], device: &Path, highest_good_status: i32) -> Result<()> {
    // e2fsck can print a line for every block, so only its errors are kept.
    let output = Command::new(tool).args(arguments).arg(device).stdout(Stdio::null()).output();
    let output = output.with_context(|| format!("running {tool}"))?;
    let message = String::from_utf8_lossy(&output.stderr).split_whitespace().take(60).collect::<Vec<_>>().join(" ");
    let succeeded = output.status.code().is_some_and(|code| code <= highest_good_status);
    ensure!(succeeded, "{tool} {} ended with {}: {message}", device.display(), output.status);
    Ok(())
}

#[cfg(test)]
mod tests {
    use corten_disk::Role;
    use tempfile::NamedTempFile;

    use super::*;

    fn state_volume() -> NamedTempFile {
        let volume = NamedTempFile::new().unwrap();
        volume.as_file().set_len(Role::State.size()).unwrap();
        format(volume.path(), "STATE").unwrap();
        volume
    }

    fn debugfs(volume: &NamedTempFile, request: &str) -> String {
        let output = Command::new("/usr/sbin/debugfs").args(["-w", "-R", request]).arg(volume.path()).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn recorded_errors_are_seen_and_repaired() {
        let volume = state_volume();
        assert!(!has_errors(volume.path()).unwrap());
        debugfs(&volume, "set_super_value state 3");
        assert!(has_errors(volume.path()).unwrap());
        repair(volume.path()).unwrap();
        assert!(!has_errors(volume.path()).unwrap());
    }

    #[test]
    fn state_keeps_its_files_when_the_superblock_is_lost() {
        let volume = state_volume();
        debugfs(&volume, "mkdir kept");
        volume.as_file().write_all_at(&[0; 4096], 0).unwrap();
        repair(volume.path()).unwrap();
        assert!(debugfs(&volume, "ls").contains("kept"));
    }

    #[test]
    fn what_cannot_be_repaired_is_left_as_it_is() {
        let volume = NamedTempFile::new().unwrap();
        let content = vec![0x5a; 1 << 20];
        volume.as_file().write_all_at(&content, 0).unwrap();
        assert!(repair(volume.path()).unwrap_err().to_string().contains("e2fsck"));
        assert!(std::fs::read(volume.path()).unwrap() == content);
    }
}

//! What is mounted where.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// Beneath these, pods and their storage drivers mount.
pub const OF_PODS: [&str; 2] = [crate::paths::EPHEMERAL, "/run/containerd"];

/// The mount points beneath any of `folders`, and not on them, newest first.
pub fn beneath(folders: &[&str]) -> io::Result<Vec<PathBuf>> {
    Ok(select(&std::fs::read("/proc/self/mounts")?, folders))
}

fn select(table: &[u8], folders: &[&str]) -> Vec<PathBuf> {
    let targets = table.rsplit(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(1));
    let is_beneath = |target: &PathBuf| folders.iter().any(|top| target.starts_with(top) && target != Path::new(top));
    targets.map(unescape).filter(is_beneath).collect()
}

/// The kernel writes white space and the backslash in octal.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        field = match field {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                path.push((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mounts_of_pods_come_newest_first_with_their_exact_names() {
        let table = b"/dev/dm-0 / erofs ro 0 0\n/dev/sda6 /var ext4 rw 0 0\nx /variant tmpfs rw 0 0\n\
                      /dev/rbd0 /var/lib/a\\040\\134040\xff ext4 rw 0 0\noverlay /run/containerd/c overlay rw 0 0\n";
        let odd = OsString::from_vec(b"/var/lib/a \\040\xff".to_vec());
        assert_eq!(select(table, &OF_PODS), [PathBuf::from("/run/containerd/c"), odd.into()]);
    }
}

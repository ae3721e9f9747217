//! A reset in a sandbox, whose volumes are folders.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use corten_disk::Role;
use corten_node::{mounts, paths};

/// Lies in STATE from before the first deletion until after the last, and lists the labels. It ends with its format.
const MARK: &str = "erasing.v1";

pub fn erase(roles: &[Role]) -> Result<()> {
    let labels: Vec<_> = roles.iter().map(|role| role.label()).collect();
    corten_node::fs::replace(&Path::new(paths::STATE).join(MARK), labels.join("\n").as_bytes(), 0o600, None)?;
    finish_interrupted()
}

pub fn finish_interrupted() -> Result<()> {
    let mark = Path::new(paths::STATE).join(MARK);
    let labels = match fs::read_to_string(&mark) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        labels => labels?,
    };
    if let Some(mount) = mounts::beneath(&[paths::EPHEMERAL, paths::STATE])?.first() {
        bail!("{mount:?} is still mounted");
    }
    for (role, folder) in [(Role::Ephemeral, paths::EPHEMERAL), (Role::State, paths::STATE)] {
        if labels.lines().any(|label| label == role.label()) {
            empty(Path::new(folder), &mark, role == Role::State).with_context(|| format!("erasing {role}"))?;
        }
    }
    Ok(fs::remove_file(mark)?)
}

fn empty(folder: &Path, spared: &Path, overwrite: bool) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
        if kind.is_dir() {
            if overwrite {
                empty(&path, spared, overwrite)?;
            }
            fs::remove_dir_all(path)?;
        } else if path != spared {
            if overwrite && kind.is_file() {
                let mut file = File::options().write(true).open(&path)?;
                io::copy(&mut io::repeat(0).take(file.metadata()?.len()), &mut file)?;
                file.sync_all()?;
            }
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_overwritten_before_they_go_and_links_are_not_followed() {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().join(name);
        fs::create_dir_all(at("state/inner")).unwrap();
        for name in ["state/inner/key", "state/mark", "outside"] {
            fs::write(at(name), "secret").unwrap();
        }
        fs::hard_link(at("state/inner/key"), at("same blocks")).unwrap();
        std::os::unix::fs::symlink(at("outside"), at("state/file link")).unwrap();
        std::os::unix::fs::symlink(top.path(), at("state/folder link")).unwrap();

        empty(&at("state"), &at("state/mark"), true).unwrap();
        assert_eq!(fs::read_dir(at("state")).unwrap().count(), 1);
        assert_eq!(fs::read(at("same blocks")).unwrap(), [0; 6]);
        assert_eq!(fs::read(at("outside")).unwrap(), b"secret");
    }
}

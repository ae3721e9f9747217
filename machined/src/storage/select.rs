//! Choosing the disk to install to. No I/O.

use anyhow::{Result, bail, ensure};
use corten_config::{DiskKind, DiskSelector, Glob, InstallTarget};
use corten_disk::{Contents, MIN_DISK_SIZE};

use super::disks::pretty_size;
use super::{Disk, DiskType};

/// The index of the one disk that `target` means. `boot_medium` is the device path of the ISO.
pub fn select(disks: &[Disk], target: Option<&InstallTarget>, boot_medium: &str) -> Result<usize> {
    let all = || listing(disks.iter());
    let is_usable = |disk: &Disk| !disk.readonly && disk.dev_path != boot_medium;
    let index = match target {
        None => bail!("set machine.install.disk or machine.install.diskSelector; this machine has {}", all()),
        Some(InstallTarget::Disk(path)) => match disks.iter().position(|disk| disk.dev_path == *path) {
            Some(index) => index,
            None => bail!("machine.install.disk: there is no disk {path:?}; this machine has {}", all()),
        },
        Some(InstallTarget::Selector(selector)) => {
            let fits = |index: &usize| is_usable(&disks[*index]) && matches(selector, &disks[*index]);
            match (0..disks.len()).filter(fits).collect::<Vec<_>>()[..] {
                [index] => index,
                [] => bail!(
                    "machine.install.diskSelector matches no writable disk besides the boot medium; this machine has {}",
                    all()
                ),
                ref several => bail!(
                    "machine.install.diskSelector is ambiguous: it matches {}; add a serial or wwid",
                    listing(several.iter().map(|index| &disks[*index]))
                ),
            }
        }
    };
    let disk = &disks[index];
    ensure!(
        disk.dev_path != boot_medium,
        "cannot install to {disk}: it is the boot medium; this machine has {}",
        all()
    );
    ensure!(!disk.readonly, "cannot install to {disk}: it is read-only");
    ensure!(
        disk.size >= MIN_DISK_SIZE,
        "cannot install to {disk}: it is too small, the least is {} ({} GiB)",
        pretty_size(MIN_DISK_SIZE),
        MIN_DISK_SIZE >> 30
    );
    Ok(index)
}

pub fn permit_overwrite(disk: &Disk, contents: &Contents, wipe: bool) -> Result<()> {
    ensure!(
        wipe || contents.is_disposable(),
        "{disk} holds {contents}; choose another disk, or set machine.install.wipe: true to destroy what it holds"
    );
    Ok(())
}

fn matches(selector: &DiskSelector, disk: &Disk) -> bool {
    let DiskSelector { size, name, model, serial, modalias, uuid, wwid, kind, bus_path } = selector;
    let text = |glob: &Option<Glob>, value: &str| glob.as_ref().is_none_or(|glob| glob.matches(value));
    let kind = kind.map(|kind| match kind {
        DiskKind::Ssd => DiskType::Ssd,
        DiskKind::Hdd => DiskType::Hdd,
        DiskKind::Nvme => DiskType::Nvme,
        DiskKind::Sd => DiskType::Sd,
    });
    size.is_none_or(|size| size.matches(disk.size))
        && kind.is_none_or(|kind| kind == disk.kind)
        && text(name, &disk.name)
        && text(model, &disk.model)
        && text(serial, &disk.serial)
        && text(modalias, &disk.modalias)
        && text(uuid, &disk.uuid)
        && text(wwid, &disk.wwid)
        // Older Talos listings ended the path with a slash, and configs copied it.
        && (text(bus_path, &disk.bus_path) || text(bus_path, &format!("{}/", disk.bus_path)))
}

fn listing<'a>(disks: impl Iterator<Item = &'a Disk>) -> String {
    let described: Vec<_> = disks.map(Disk::to_string).collect();
    if described.is_empty() { "no disks".to_owned() } else { described.join(", ") }
}

#[cfg(test)]
mod tests {
    use corten_config::SizeMatcher;

    use super::*;

    fn machine() -> Vec<Disk> {
        let disk = |name: &str, kind, gigabytes: u64| Disk {
            dev_path: format!("/dev/{name}"),
            size: gigabytes * 1_000_000_000,
            kind,
            serial: format!("S-{name}"),
            bus_path: format!("/pci/{name}"),
            readonly: kind == DiskType::Cd,
            ..Disk::default()
        };
        vec![
            disk("nvme0n1", DiskType::Nvme, 2000),
            disk("sda", DiskType::Ssd, 240),
            disk("sdb", DiskType::Hdd, 4),
            disk("sdc", DiskType::Ssd, 16),
            disk("sr0", DiskType::Cd, 8),
        ]
    }

    fn choose(target: InstallTarget) -> Result<String, String> {
        let disks = machine();
        select(&disks, Some(&target), "/dev/sdc")
            .map(|index| disks[index].dev_path.clone())
            .map_err(|error| error.to_string())
    }

    fn by_selector(selector: DiskSelector) -> Result<String, String> {
        choose(InstallTarget::Selector(Box::new(selector)))
    }

    #[test]
    fn type_ssd_takes_neither_the_nvme_disk_nor_the_boot_stick() {
        assert_eq!(by_selector(DiskSelector { kind: Some(DiskKind::Ssd), ..Default::default() }).unwrap(), "/dev/sda");
    }

    #[test]
    fn every_field_must_match() {
        let serial = Some(Glob("S-sd*".into()));
        let selector = DiskSelector { serial, bus_path: Some(Glob("/pci/sda/".into())), ..Default::default() };
        assert_eq!(by_selector(selector.clone()).unwrap(), "/dev/sda");
        let error = by_selector(DiskSelector { kind: Some(DiskKind::Hdd), ..selector }).unwrap_err();
        assert!(error.contains("matches no") && error.contains("/dev/nvme0n1"), "{error}");
    }

    #[test]
    fn several_matches_are_refused_and_named() {
        let size = Some(SizeMatcher { min: 100_000_000_000, max: u64::MAX });
        let error = by_selector(DiskSelector { size, ..Default::default() }).unwrap_err();
        assert!(error.contains("ambiguous") && error.contains("/dev/nvme0n1") && error.contains("/dev/sda"), "{error}");
    }

    #[test]
    fn an_unfit_named_disk_is_refused_with_the_cause() {
        let causes = [
            ("vda", "/dev/nvme0n1"),
            ("sda1", "no disk"),
            ("sdb", "too small"),
            ("sdc", "boot medium"),
            ("sr0", "read-only"),
        ];
        for (name, cause) in causes {
            let error = choose(InstallTarget::Disk(format!("/dev/{name}"))).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn data_is_overwritten_only_with_wipe() {
        let disk = Disk::default();
        for contents in [Contents::Node, Contents::Unknown, Contents::Partitions(vec!["home".into()])] {
            assert!(permit_overwrite(&disk, &contents, false).unwrap_err().to_string().contains("wipe: true"));
            permit_overwrite(&disk, &contents, true).unwrap();
        }
        permit_overwrite(&disk, &Contents::Unconfigured, false).unwrap();
    }
}

//! The standard tools accept what we write.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, copy};
use std::path::Path;
use std::process::Command;

use corten_disk::slots::{Slot, Slots};
use corten_disk::{Contents, Ids, MIN_DISK_SIZE, Partition, Role, Table, esp, write_image};
use tempfile::NamedTempFile;

use crate::model::Sample;
use crate::slots::installed;

fn run(tool: &str, arguments: &[&str], file: &Path) -> String {
    let output = Command::new(Path::new("/usr/sbin").join(tool)).args(arguments).arg(file).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{tool}: {text}");
    text
}

/// A sparse copy of a partition, of which only the start holds anything.
fn extract(mut disk: &File, partition: &Partition) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    disk.seek(SeekFrom::Start(partition.offset)).unwrap();
    copy(&mut disk.take(4 << 20), &mut file).unwrap();
    file.as_file().set_len(partition.size).unwrap();
    file
}

fn check_fat(volume: &Path) -> String {
    let report = run("fsck.vfat", &["-n", "-v"], volume);
    assert!(!report.contains("Leaving filesystem unchanged"), "{report}");
    report
}

fn check_gpt(disk: &Path) -> String {
    let report = run("sgdisk", &["--verify", "--print"], disk);
    assert!(report.contains("No problems found") && !report.contains("Warning"), "{report}");
    report
}

#[test]
fn the_tree_is_the_one_that_veritysetup_builds() {
    for blocks in [1, 2, 128, 129, 257, 128 * 128 + 1] {
        let sample = Sample::new(blocks);
        let (data, tree) = sample.image.get_ref().split_at(blocks * 4096);
        let (data_file, tree_file) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        fs::write(&data_file, data).unwrap();
        let arguments = ["format", "--no-superblock", "--salt=-", data_file.path().to_str().unwrap()];
        assert!(run("veritysetup", &arguments, tree_file.path()).contains(&sample.root.hash()), "{blocks} blocks");
        assert!(fs::read(&tree_file).unwrap() == tree, "{blocks} blocks");
        assert_eq!(sample.root.image_size(), sample.image.get_ref().len() as u64);
        assert!(sample.root.is_at(&mut sample.image.clone(), 0));
    }
}

#[test]
fn the_image_is_valid_and_the_same_each_time() {
    let images = [(); 2].map(|()| NamedTempFile::new().unwrap());
    for image in &images {
        write_image(image.path(), Sample::new(200).system()).unwrap();
    }
    let table = Table::read(&mut images[0].as_file(), 512).unwrap();
    let report = check_gpt(images[0].path());
    for partition in table.partitions() {
        assert!(report.contains(&partition.label));
        let [first, second] = images.each_ref().map(|image| {
            let mut start = vec![0; 4 << 20];
            extract(image.as_file(), &partition).reopen().unwrap().read_exact(&mut start).unwrap();
            start
        });
        assert!(first == second, "{}", partition.label);
    }
    assert!(report.contains(&Ids::IMAGE.0.to_string().to_uppercase()));
}

#[test]
fn the_efi_partition_stays_valid_through_upgrades() {
    for sector_size in [512, 4096] {
        let mut disk = tempfile::tempfile().unwrap();
        disk.set_len(MIN_DISK_SIZE).unwrap();
        let efi = Sample::new(3).install(&mut disk, sector_size).unwrap().get(Role::Efi).unwrap();
        for (version, running) in [(4, Slot::A), (5, Slot::B), (6, Slot::A)] {
            let (table, release) = (Table::read(&mut disk, sector_size).unwrap(), Sample::new(version));
            let mut slots = Slots::new(&mut disk, table, running);
            slots.bless("").unwrap();
            slots.try_arguments("mark", "a=1").unwrap();
            slots.settle_arguments(&format!("a={version}")).unwrap();
            slots.write_idle(&installed(&release, version), &release.uki, &release.image.get_ref()[..]).unwrap();
            slots.switch().unwrap();
            check_fat(extract(&disk, &efi).path());
        }
    }
}

#[test]
fn the_efi_partition_is_fat32_at_both_sector_sizes() {
    for sector_size in [512, 4096] {
        let mut disk = tempfile::tempfile().unwrap();
        disk.set_len(MIN_DISK_SIZE).unwrap();
        Sample::new(3).install(&mut disk, sector_size).unwrap();
        let efi = Table::read(&mut disk, sector_size).unwrap().get(Role::Efi).unwrap();
        let report = check_fat(extract(&disk, &efi).path());
        assert!(
            report.contains("32 bit entries") && report.contains(&format!("{sector_size} bytes per logical sector"))
        );
    }
}

#[test]
fn the_iso_boot_image_is_valid_at_any_size() {
    for uki_size in [1, 15 << 20, 16 << 20, 40 << 20] {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, esp::boot_image(b"loader", &vec![7; uki_size]).unwrap()).unwrap();
        check_fat(file.path());
    }
}

#[test]
fn a_clone_on_a_larger_disk_gets_new_ids_and_all_the_room() {
    let image = NamedTempFile::new().unwrap();
    write_image(image.path(), Sample::new(3).system()).unwrap();
    let mut disk = image.reopen().unwrap();
    disk.set_len(20 << 30).unwrap();
    let before = Table::read(&mut disk, 512).unwrap();
    let mut table = before.clone();
    table.set_ids(Ids::random());
    table.add(Role::State).unwrap();
    let ephemeral = table.add(Role::Ephemeral).unwrap();
    table.write(&mut disk).unwrap();

    assert!(check_gpt(image.path()).contains("EPHEMERAL"));
    assert_eq!(ephemeral.offset + ephemeral.size, (20 << 30) - (1 << 20));
    let after = Table::read(&mut disk, 512).unwrap();
    assert!(before.partitions().zip(after.partitions()).all(|(old, new)| old.id != new.id && old.offset == new.offset));
    assert_eq!(Contents::of(&mut disk, 512).unwrap(), Contents::Node);
}

#[test]
fn other_systems_data_is_recognised() {
    let contents_after = |tool: &str, arguments: &[&str]| {
        let disk = NamedTempFile::new().unwrap();
        disk.as_file().set_len(64 << 20).unwrap();
        run(tool, arguments, disk.path());
        Contents::of(&mut disk.as_file(), 512).unwrap()
    };
    assert_eq!(contents_after("sgdisk", &["--clear"]), Contents::Blank);
    // The label alone does not make a partition ours.
    assert_eq!(contents_after("sgdisk", &["-n1", "-c1:STATE"]), Contents::Partitions(vec!["STATE".into()]));
    assert_eq!(contents_after("sgdisk", &["--resize-table=256", "-n1"]), Contents::Unknown);
    assert_eq!(contents_after("mkfs.vfat", &[]), Contents::Unknown);
    assert_eq!(contents_after("mke2fs", &["-q"]), Contents::Unknown);
}

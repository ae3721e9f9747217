//! Erasing, with the power cut at each write.

use std::io::{Read, Seek, SeekFrom, Write};

use corten_disk::{Contents, Device, Role, Table, erase};

use crate::model::ModelDisk;
use crate::power_cuts::{cut_everywhere, installed};

const SECRET: [u8; 6] = *b"secret";
const VOLUMES: [Role; 2] = [Role::State, Role::Ephemeral];

/// A configured node, and the places where its STATE holds a secret.
fn node() -> (ModelDisk, Table, [u64; 3]) {
    let (mut disk, mut table) = installed(512);
    let [state, ephemeral] = VOLUMES.map(|role| table.add(role).unwrap());
    let places = [0, state.size / 2, state.size - 6].map(|within| state.offset + within);
    for place in places.into_iter().chain([ephemeral.offset]) {
        disk.seek(SeekFrom::Start(place)).unwrap();
        disk.write_all(&SECRET).unwrap();
    }
    table.write(&mut disk).unwrap();
    (disk, table, places)
}

fn holds_secret(disk: &mut ModelDisk, place: u64) -> bool {
    let mut found = [0; 6];
    disk.seek(SeekFrom::Start(place)).unwrap();
    disk.read_exact(&mut found).unwrap();
    found == SECRET
}

/// What a node does before it mounts anything. Returns the volumes that it then has.
fn boot(disk: &mut ModelDisk) -> Option<Vec<Role>> {
    let table = Table::read(disk, 512).ok()?;
    if erase::is_unfinished(&table) {
        erase::finish(disk, table).unwrap();
    }
    Some(Table::read(disk, 512).unwrap().partitions().map(|found| found.role.unwrap()).collect())
}

#[test]
fn an_interrupted_erase_has_not_begun_or_ends_at_the_next_boot() {
    let (start, table, places) = node();
    let data = table.get(Role::Ephemeral).unwrap().offset;
    let mut outcomes = [0; 2];
    for mut disk in cut_everywhere(&start, |disk| erase::volumes(disk, 512, &VOLUMES).is_ok()) {
        let roles = boot(&mut disk).unwrap();
        let is_untouched = roles == Role::ALL;
        assert!(is_untouched || roles == Role::IN_IMAGE, "{roles:?}");
        assert!(places.into_iter().chain([data]).all(|place| holds_secret(&mut disk, place) == is_untouched));
        outcomes[usize::from(is_untouched)] += 1;
    }
    assert!(!outcomes.contains(&0));
}

#[test]
fn one_volume_goes_alone_and_is_made_again_in_its_place() {
    for [erased, kept] in [VOLUMES, [Role::Ephemeral, Role::State]] {
        let (mut disk, before, _) = node();
        erase::volumes(&mut disk, 512, &[erased]).unwrap();
        let mut table = Table::read(&mut disk, 512).unwrap();
        assert!(holds_secret(&mut disk, table.get(kept).unwrap().offset));
        assert!(!holds_secret(&mut disk, before.get(erased).unwrap().offset));
        assert_eq!(table.add(erased).unwrap(), before.get(erased).unwrap());
    }
}

#[test]
fn an_interrupted_erase_of_the_system_disk_leaves_it_bootable_or_free_to_install_to() {
    let (mut start, table, places) = node();
    let efi = table.get(Role::Efi).unwrap().offset;
    let mut disks = cut_everywhere(&start, |disk| erase::system_disk(disk, 512).is_ok());
    for disk in &mut disks {
        if boot(disk).is_some() {
            let mut boot_sector = [0; 512];
            disk.seek(SeekFrom::Start(efi)).unwrap();
            disk.read_exact(&mut boot_sector).unwrap();
            assert!(boot_sector.ends_with(&[0x55, 0xaa]));
        } else {
            assert!(Contents::of(disk, 512).unwrap().is_disposable());
            assert!(!places.iter().any(|place| holds_secret(disk, *place)));
        }
    }
    erase::system_disk(&mut start, 512).unwrap();
    assert_eq!(Contents::of(&mut start, 512).unwrap(), Contents::Blank);
}

#[test]
fn a_user_disk_loses_its_table_and_the_signatures_in_its_partitions() {
    let (mut disk, _, [signature, ..]) = node();
    erase::user_disk(&mut disk, 512).unwrap();
    disk.sync().unwrap();
    assert_eq!(Contents::of(&mut disk, 512).unwrap(), Contents::Blank);
    assert!(!holds_secret(&mut disk, signature));
    erase::user_disk(&mut ModelDisk::new(4096), 512).unwrap();
}

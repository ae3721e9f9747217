//! Bad input gives an error, and no disk that looks bootable.

use std::io::{Cursor, Seek, SeekFrom, Write};

use corten_disk::{Contents, Error, MIN_DISK_SIZE, Role, Root, RootSource, Table, verity};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::model::{ModelDisk, Sample};

#[test]
fn the_smallest_disk_has_room_for_both_volumes() {
    let mut table = Sample::new(2).install(&mut ModelDisk::new(MIN_DISK_SIZE), 512).unwrap();
    table.add(Role::State).unwrap();
    table.add(Role::Ephemeral).unwrap();
    assert!(matches!(table.add(Role::State), Err(Error::NoRoom { .. })));
}

#[test]
fn an_unfit_disk_or_root_is_refused_before_any_write() {
    let mut sample = Sample::new(2);
    let mut small = ModelDisk::new(MIN_DISK_SIZE - 512);
    assert!(matches!(sample.install(&mut small, 512), Err(Error::DiskTooSmall { .. })));
    let mut disk = ModelDisk::new(MIN_DISK_SIZE);
    assert!(matches!(sample.install(&mut disk, 2048), Err(Error::SectorSize(2048))));
    sample.root = format!("{}:{}", sample.root.hash(), Role::RootA.size()).parse().unwrap();
    assert!(matches!(sample.install(&mut disk, 512), Err(Error::RootTooLarge { .. })));
    for mut untouched in [small, disk] {
        assert_eq!(Contents::of(&mut untouched, 512).unwrap(), Contents::Blank);
    }
}

#[test]
fn a_filesystem_must_be_whole_blocks() {
    for size in [0, 4097] {
        assert!(matches!(verity::append_tree(&mut Cursor::new(vec![0; size])), Err(Error::RootSize(_))));
    }
}

#[test]
fn names_survive_as_text() {
    let root = Sample::new(2).root;
    assert_eq!(root.kernel_argument().strip_prefix("corten.root=").unwrap().parse::<Root>().unwrap(), root);
    for source in
        [RootSource::Slot { disk: "nvme0n1".into(), slot: Role::RootB }, RootSource::Iso { disk: "sr0".into() }]
    {
        assert_eq!(RootSource::parse(&source.to_string()), Some(source));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_flipped_bit_in_the_source_stops_the_install(place in any::<prop::sample::Index>(), bit in 0..8) {
        let mut sample = Sample::new(3);
        *place.get_mut(sample.image.get_mut()) ^= 1_u8 << bit;
        let mut disk = ModelDisk::new(MIN_DISK_SIZE);
        prop_assert!(matches!(sample.install(&mut disk, 512), Err(Error::Mismatch(_))));
        prop_assert!(matches!(Table::read(&mut disk, 512), Err(Error::NoTable)));
    }

    #[test]
    fn damage_to_the_primary_table_is_made_good_by_the_backup(offset in 512..2048_u64, junk in any::<[u8; 24]>()) {
        let mut disk = ModelDisk::new(MIN_DISK_SIZE);
        let table = Sample::new(2).install(&mut disk, 512).unwrap();
        disk.seek(SeekFrom::Start(offset)).unwrap();
        disk.write_all(&junk).unwrap();
        prop_assert!(Table::read(&mut disk, 512).unwrap().partitions().eq(table.partitions()));
    }

    #[test]
    fn any_size_in_a_root_name_is_refused_or_usable(size in prop_oneof![any::<u64>(), (0..64).prop_map(|bits| 1_u64 << bits)]) {
        if let Ok(root) = format!("{}:{size}", "ab".repeat(32)).parse::<Root>() {
            prop_assert!(root.image_size() >= size && size.is_multiple_of(4096));
        }
    }
}

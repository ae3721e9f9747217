//! Every write of several steps, cut at each of them.

use corten_disk::{Contents, Ids, MIN_DISK_SIZE, Role, Table, meta};

use crate::model::{ModelDisk, Sample};

/// Every disk that a power cut during `work` could leave.
pub fn cut_everywhere(start: &ModelDisk, mut work: impl FnMut(&mut ModelDisk) -> bool) -> Vec<ModelDisk> {
    let mut outcomes = Vec::new();
    for syncs in 0.. {
        let mut disk = start.clone();
        disk.syncs_left = Some(syncs);
        let finished = work(&mut disk);
        outcomes.extend(disk.after_power_cut());
        if finished {
            break;
        }
        assert!(syncs < 20, "the work fails even with power");
    }
    outcomes
}

pub fn installed(sector_size: u64) -> (ModelDisk, Table) {
    let mut disk = ModelDisk::new(MIN_DISK_SIZE);
    let table = Sample::new(3).install(&mut disk, sector_size).unwrap();
    (disk, table)
}

#[test]
fn an_interrupted_install_is_whole_or_absent_and_needs_no_wipe() {
    let mut sample = Sample::new(5);
    for sector_size in [512, 4096] {
        let blank = ModelDisk::new(MIN_DISK_SIZE);
        for mut disk in cut_everywhere(&blank, |disk| sample.install(disk, sector_size).is_ok()) {
            if let Ok(table) = Table::read(&mut disk, sector_size) {
                sample.root.verify(&mut disk, table.get(Role::RootA).unwrap().offset).unwrap();
                meta::read(&mut disk, &table.get(Role::Meta).unwrap()).unwrap();
            }
            assert!(Contents::of(&mut disk, sector_size).unwrap().is_disposable());
            sample.install(&mut disk, sector_size).unwrap();
        }
    }
}

#[test]
fn an_interrupted_reinstall_never_shows_the_old_table_over_new_content() {
    let (start, old) = installed(512);
    let (old_root, mut sample) = (Sample::new(3).root, Sample::new(5));
    for mut disk in cut_everywhere(&start, |disk| sample.install(disk, 512).is_ok()) {
        if let Ok(table) = Table::read(&mut disk, 512) {
            let root = if table.ids() == old.ids() { old_root } else { sample.root };
            root.verify(&mut disk, table.get(Role::RootA).unwrap().offset).unwrap();
        }
    }
}

#[test]
fn the_table_survives_two_cuts_in_a_row() {
    let add_state = |disk: &mut ModelDisk| {
        let mut table = Table::read(disk, 512).unwrap();
        table.set_ids(Ids::random());
        if table.get(Role::State).is_err() {
            table.add(Role::State).unwrap();
        }
        table.write(disk).is_ok()
    };
    for growth in [0, 1 << 30] {
        let (mut start, _) = installed(512);
        start.size += growth;
        for once in cut_everywhere(&start, add_state) {
            for mut twice in cut_everywhere(&once, add_state) {
                let roles: Vec<_> =
                    Table::read(&mut twice, 512).unwrap().partitions().flat_map(|found| found.role).collect();
                assert!(roles == Role::ALL[..4] || roles == Role::ALL[..5], "{roles:?}");
            }
        }
    }
}

#[test]
fn meta_holds_the_old_record_or_the_new() {
    let (mut start, table) = installed(512);
    let partition = table.get(Role::Meta).unwrap();
    let mut old = Vec::new();
    for byte in 1..4 {
        let new = vec![byte; 3000];
        for mut disk in cut_everywhere(&start, |disk| meta::write(disk, &partition, &new).is_ok()) {
            assert!([&old, &new].contains(&&meta::read(&mut disk, &partition).unwrap()));
        }
        meta::write(&mut start, &partition, &new).unwrap();
        assert_eq!(meta::read(&mut start, &partition).unwrap(), new);
        old = new;
    }
}

//! Upgrades, trials and rollbacks on a disk that can lose power at any write.

use std::sync::LazyLock;

use corten_disk::slots::{Boot, Cause, Installed, Next, Slot, Slots, State, Upgrade};
use corten_disk::{Error, MIN_DISK_SIZE, Result, Table};
use sha2::{Digest, Sha256};

use crate::boot_loader;
use crate::model::{ModelDisk, Sample};

/// A release's version is its index. Their kernels differ in size.
static RELEASES: LazyLock<Vec<Sample>> = LazyLock::new(|| {
    let release = |(blocks, uki_size)| {
        let mut sample = Sample::new(blocks);
        sample.uki.truncate(uki_size);
        sample
    };
    [(3, 4200), (1, 8300), (2, 900)].map(release).into()
});

pub fn installed(release: &Sample, version: usize) -> Installed {
    let (version, root) = (version.to_string(), release.root.to_string());
    Installed { version, etcd_version: String::new(), root, uki_sha256: hex::encode(Sha256::digest(&release.uki)) }
}

#[derive(Clone)]
struct Node {
    disk: ModelDisk,
    slot: Slot,
    version: usize,
    boots: u32,
}

impl Node {
    fn new() -> Self {
        let (mut disk, mut first) = (ModelDisk::new(MIN_DISK_SIZE), RELEASES[0].clone());
        first.install(&mut disk, 512).unwrap();
        let mut node = Self { disk, slot: Slot::A, version: 0, boots: 0 };
        node.slots().record(|ledger| ledger.slots.insert(Slot::A, installed(&first, 0))).unwrap();
        node
    }

    fn slots(&mut self) -> Slots<&mut ModelDisk> {
        let table = Table::read(&mut self.disk, 512).unwrap();
        Slots::new(&mut self.disk, table, self.slot)
    }

    fn latest(&mut self) -> Upgrade {
        self.slots().ledger().unwrap().upgrades.pop().unwrap_or_default()
    }

    /// Firmware and boot loader. Panics unless they start a whole release.
    fn start_kernel(&mut self) -> Result<()> {
        let (entry, uki) = boot_loader::boot(&mut self.disk)?;
        self.version = RELEASES.iter().position(|release| release.uki == uki).expect("a whole kernel");
        (self.slot, self.boots) = (Slot::of_entry(&entry).unwrap(), self.boots + 1);
        let offset = Table::read(&mut self.disk, 512)?.get(self.slot.role())?.offset;
        RELEASES[self.version].root.verify(&mut self.disk, offset).expect("the kernel's own root");
        Ok(())
    }

    fn start_machined(&mut self, after_watchdog_reset: bool) -> Result<Next> {
        let (slot, id) = (self.slot, &self.boots.to_string());
        self.slots().settle(&Boot { slot, id, after_watchdog_reset, now: "now" })
    }

    fn boot(&mut self) -> Result<Next> {
        self.start_kernel()?;
        self.slots().begin_trial()?;
        self.start_machined(false)
    }

    fn boot_and_bless(&mut self) -> Result<()> {
        if self.boot()? == Next::Judge { self.slots().bless("now") } else { Ok(()) }
    }

    fn record(&self, to: usize) -> Upgrade {
        let (from, to, boot_id) = (self.version.to_string(), to.to_string(), self.boots.to_string());
        Upgrade { from, to, boot_id, slot: self.slot.other(), ..Upgrade::default() }
    }

    fn write(&mut self, to: usize) -> Result<bool> {
        let (record, release) = (self.record(to), &RELEASES[to]);
        self.slots().record(|ledger| ledger.add(record))?;
        self.slots().write_idle(&installed(release, to), &release.uki, &release.image.get_ref()[..])
    }

    fn switch(&mut self, to: usize) -> Result<()> {
        self.write(to)?;
        self.slots().switch()
    }

    fn upgrade(&mut self, to: usize) -> Result<()> {
        self.switch(to)?;
        self.boot_and_bless()
    }

    fn fall_back(&mut self, from: usize) -> Result<()> {
        self.switch(from)?;
        self.boot()?;
        self.slots().amend(|upgrade| upgrade.blame(Cause::Unhealthy, "ill"))?;
        self.boot().map(drop)
    }

    fn roll_back(&mut self, to: usize) -> Result<()> {
        let record = self.record(to);
        self.slots().roll_back(record)?;
        self.boot().map(drop)
    }
}

/// After a cut in `work`, the node boots, tells the truth, stays put and can still be upgraded both ways.
fn survives_every_cut(start: &Node, work: impl Fn(&mut Node) -> Result<()>) -> Node {
    let earlier = start.clone().latest().number;
    for writes in 0.. {
        let mut cut = start.clone();
        cut.disk.writes_left = Some(writes);
        if work(&mut cut).is_ok() {
            assert!(writes > 0);
            cut.disk.writes_left = None;
            return cut;
        }
        assert!(writes < 1000, "the work fails even with power");
        for disk in cut.disk.after_power_cut() {
            let mut node = Node { disk, slot: cut.slot, version: cut.version, boots: cut.boots };
            node.boot_and_bless().unwrap();
            let (slot, latest) = (node.slot, node.latest());
            let moved = latest.number > earlier && latest.state == State::Succeeded;
            assert_eq!(slot != start.slot, moved, "cut after {writes} writes: {latest:?}");
            assert_eq!(node.version.to_string(), if moved { latest.to } else { start.version.to_string() });
            assert_eq!(node.slots().ledger().unwrap().open(), None);
            assert_eq!((node.boot().unwrap(), node.slot), (Next::Nothing, slot));

            for _ in Slot::ALL {
                let (old, new) = (node.version, (node.version + 1) % RELEASES.len());
                node.upgrade(new).unwrap();
                assert_eq!(node.version, new);
                node.slots().verify_idle(&installed(&RELEASES[old], old)).unwrap();
            }
        }
    }
    unreachable!()
}

#[test]
fn every_cut_of_an_upgrade_leaves_a_bootable_slot() {
    let first = survives_every_cut(&Node::new(), |node| node.upgrade(1));
    let second = survives_every_cut(&first, |node| node.upgrade(2));
    assert_eq!([(first.slot, first.version), (second.slot, second.version)], [(Slot::B, 1), (Slot::A, 2)]);
}

#[test]
fn every_cut_of_a_fallback_a_retry_or_a_rollback_leaves_a_bootable_slot() {
    let mut node = survives_every_cut(&Node::new(), |node| node.fall_back(1));
    assert_eq!((node.version, node.latest().state, node.latest().cause), (0, State::FellBack, Some(Cause::Unhealthy)));
    node = survives_every_cut(&node, |node| node.upgrade(1));
    for version in [0, 1] {
        node = survives_every_cut(&node, |node| node.roll_back(version));
        assert_eq!((node.version, node.latest().state), (version, State::Succeeded));
    }
}

#[test]
fn the_same_release_goes_to_the_other_slot() {
    let mut node = Node::new();
    for slot in [Slot::B, Slot::A, Slot::B] {
        node.upgrade(0).unwrap();
        node.boot().unwrap();
        assert_eq!((node.slot, node.latest().state), (slot, State::Succeeded));
    }
}

#[test]
fn a_prepared_slot_does_not_boot_and_is_not_written_twice() {
    let mut node = Node::new();
    assert!(node.write(1).unwrap());
    node.boot().unwrap();
    assert_eq!(node.version, 0);
    assert!(matches!(node.roll_back(1), Err(Error::IdleSlotUnproven)));
    assert!(!node.write(1).unwrap());
}

#[test]
fn a_slot_on_trial_cannot_overwrite_the_last_good_one() {
    let mut node = Node::new();
    node.switch(1).unwrap();
    assert_eq!(node.boot().unwrap(), Next::Judge);
    assert!(matches!(node.write(2), Err(Error::RunningSlotUnproven)));
    assert!(matches!(node.slots().switch(), Err(Error::RunningSlotUnproven)));
}

#[test]
fn a_trial_that_leaves_no_word_is_told_by_how_far_it_got() {
    let ends = [(false, false, Cause::KernelFailed), (true, false, Cause::Interrupted), (true, true, Cause::Watchdog)];
    for (reaches_init, watchdog, cause) in ends {
        let mut node = Node::new();
        node.switch(1).unwrap();
        node.start_kernel().unwrap();
        if reaches_init {
            node.slots().begin_trial().unwrap().unwrap();
        }
        node.start_kernel().unwrap();
        node.start_machined(watchdog).unwrap();
        assert_eq!((node.version, node.latest().state, node.latest().cause), (0, State::FellBack, Some(cause)));
    }
}

#[test]
fn a_switch_outlasts_machined_but_not_a_boot_that_passed_it_over() {
    let mut node = Node::new();
    node.switch(1).unwrap();
    assert_eq!(node.start_machined(false).unwrap(), Next::Reboot);
    node.boots += 1;
    assert_eq!((node.start_machined(false).unwrap(), node.latest().state), (Next::Nothing, State::Failed));
    node.boot().unwrap();
    assert_eq!(node.version, 0);
}

#[test]
fn a_short_image_is_never_entered_as_a_system() {
    let (mut node, release) = (Node::new(), &RELEASES[1]);
    let written = node.slots().write_idle(&installed(release, 1), &release.uki, &release.image.get_ref()[..3000]);
    assert!(matches!(written, Err(Error::Mismatch(_))));
    assert!(!node.slots().ledger().unwrap().slots.contains_key(&Slot::B));
}

#[test]
fn a_cut_leaves_the_old_kernel_arguments_or_the_new_and_an_upgrade_passes_them_on() {
    let change = |node: &mut Node, arguments: &str| {
        node.slots().try_arguments("mark", arguments)?;
        node.boot()?;
        let candidate = node.slots().arguments()?.candidate.unwrap();
        assert!(candidate.was_tried && candidate.arguments == arguments && node.slot == Slot::A);
        node.slots().settle_arguments(arguments)
    };
    let mut node = Node::new();
    for (old, new) in [("", "a=1"), ("a=1", "b")] {
        for writes in (0..).step_by(5) {
            let mut cut = node.clone();
            cut.disk.writes_left = Some(writes);
            if change(&mut cut, new).is_ok() {
                break;
            }
            for disk in cut.disk.after_power_cut() {
                let mut after = Node { disk, slot: cut.slot, version: cut.version, boots: cut.boots };
                after.boot().unwrap();
                assert!([old, new].contains(&&*after.slots().arguments().unwrap().proven), "cut after {writes} writes");
                change(&mut after, new).unwrap();
                assert_eq!(after.slots().arguments().unwrap().proven, new);
            }
        }
        change(&mut node, new).unwrap();
    }
    node.upgrade(1).unwrap();
    assert_eq!(node.slots().arguments().unwrap().proven, "b");
    node.slots().settle_arguments("c").unwrap();
    node.roll_back(0).unwrap();
    assert_eq!(node.slots().arguments().unwrap().proven, "b");
}

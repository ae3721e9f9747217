use std::time::SystemTime;

use corten_config::rotation::{Authority, Rotation, Stage};
use corten_config::{Config, MachineType, SecretsBundle};
use corten_pki::Certificate;

use crate::{SECRETS, control_plane, generated, parse};

fn configs(texts: &[String]) -> Vec<Config> {
    texts.iter().map(|text| parse(text).unwrap().config).collect()
}

fn believes(authority: Authority, config: &Config, ca: &Certificate) -> bool {
    [authority.issuer(config)].into_iter().chain(authority.accepted(config)).any(|it| it.has_key_of(ca))
}

/// Changes at most `limit` configs, and checks after each that all nodes believe each other.
fn run(rotation: &Rotation, texts: &mut [String], mut limit: usize) {
    for (stage, index) in Stage::ALL.into_iter().flat_map(|stage| (0..3).map(move |index| (stage, index))) {
        let Some(patch) = rotation.patch(stage, &configs(texts)[index]).unwrap() else { continue };
        let Some(left) = limit.checked_sub(1) else { return };
        (limit, texts[index]) = (left, corten_config::patch(texts[index].as_bytes(), &[patch]).unwrap());
        let (all, authority) = (configs(texts), rotation.authority);
        assert!(all.iter().all(|one| all.iter().all(|other| believes(authority, one, authority.issuer(other)))));
    }
}

fn begin(authority: Authority, texts: &[String]) -> Rotation {
    Rotation::begin(authority, &configs(texts), SystemTime::now()).unwrap().unwrap()
}

#[test]
fn a_rotation_that_stops_anywhere_goes_on_from_its_journal() {
    for authority in Authority::ALL {
        for stop_after in 0..=9 {
            let mut texts = [control_plane(), control_plane(), generated(MachineType::Worker)];
            let rotation = begin(authority, &texts);
            run(&rotation, &mut texts, stop_after);
            let journal = Rotation::write_journal(std::slice::from_ref(&rotation));
            let resumed = Rotation::read_journal(journal.as_bytes()).unwrap().remove(0);
            assert_eq!(resumed, rotation);
            assert!(configs(&texts).iter().all(|config| resumed.covers(config)));
            run(&resumed, &mut texts, usize::MAX);
            for config in configs(&texts) {
                assert_eq!(authority.issuer(&config), rotation.new.certificate());
                assert!(!believes(authority, &config, &rotation.old[0]));
                assert_eq!(rotation.others(&config).count(), 0);
            }
        }
    }
}

#[test]
fn a_second_rotation_leaves_no_way_in_for_the_first_ca() {
    let mut texts = [control_plane(), control_plane(), generated(MachineType::Worker)];
    let first = begin(Authority::Kubernetes, &texts);
    run(&first, &mut texts, usize::MAX);
    let second = begin(Authority::Kubernetes, &texts);
    run(&second, &mut texts, usize::MAX);
    let config = configs(&texts).remove(0);
    assert!(!believes(Authority::Kubernetes, &config, first.new.certificate()));
    let [bridge] = &config.cluster.accepted_cas[..] else { panic!("{:?}", config.cluster.accepted_cas) };
    assert!(bridge.has_key_of(&config.cluster.ca) && bridge.is_signed_by(first.new.certificate()));
    let expected = SecretsBundle { kubernetes_ca: second.new, ..SECRETS.clone() };
    assert_eq!(SecretsBundle::of(&config), Some(expected));
}

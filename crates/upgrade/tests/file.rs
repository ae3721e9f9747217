//! Files that are written, damaged and put together again.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::process::Command;

use corten_upgrade::{Assembly, Error, Header, Index, Manifest, Part, PublicKey, SigningKey, Stored, UpgradeFile};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn new_key() -> Result<SigningKey> {
    Ok(SigningKey::from_pem(SigningKey::generate_pem()?)?)
}

fn manifest(uki: &[u8], image: &[u8]) -> Result<Manifest> {
    let [version, flavour, architecture, kubernetes, etcd, root] =
        ["1.0", "vm", "amd64", "1.34.3", "3.5.1", "root"].map(String::from);
    let (uki, slot_image) = (Part::describe(uki)?, Part::describe(image)?);
    Ok(Manifest { version, flavour, architecture, kubernetes, etcd, root, uki, slot_image })
}

fn pack(uki: &[u8], image: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    corten_upgrade::write(&mut bytes, &manifest(uki, image)?, &new_key()?, Read::chain(uki, image))?;
    Ok(bytes)
}

fn open(bytes: &[u8]) -> corten_upgrade::Result<UpgradeFile> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytes)?;
    UpgradeFile::open(file.path())
}

/// A node whose disk has `slot` after one other byte. Returns the disk too.
fn node(file: &UpgradeFile, slot: &[u8]) -> Result<(Assembly, File)> {
    let disk = tempfile::tempfile()?;
    disk.write_all_at(slot, 1)?;
    let own = Index::scan(disk.try_clone()?, 1..1 + slot.len() as u64);
    Ok((Assembly::new(file.chunks.clone(), own, tempfile::tempfile()?), disk))
}

fn read(assembly: &Assembly, part: &Part) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    assembly.read(part).read_to_end(&mut bytes).map(|_| bytes)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn an_edit_moves_little_more_than_itself(seed: u64, at in 0..5_000_000usize, cut in 0..100_000usize, added in 0..100_000usize) {
        let (uki, old) = (noise(1, 300_000), noise(seed, 6_000_000));
        let new = [&old[..at], &noise(2, added), &old[at + cut..]].concat();
        let file = open(&pack(&uki, &new).unwrap()).unwrap();
        let (mut assembly, _) = node(&file, &old).unwrap();
        assembly.copy_from(&uki[..]).unwrap();
        let missing = assembly.missing();
        prop_assert!(Stored::total(&missing) < added as u64 + (1 << 20));
        for stored in missing {
            assembly.receive(stored, &file.read(stored).unwrap()).unwrap();
        }
        prop_assert!(read(&assembly, &file.manifest.uki).unwrap() == uki);
        prop_assert!(read(&assembly, &file.manifest.slot_image).unwrap() == new);
    }

    #[test]
    fn any_changed_bit_is_refused(at in prop_oneof![0..1000usize, 0..400_000usize], bit in 0..8u8) {
        let mut bytes = pack(&noise(1, 100_000), &noise(2, 300_000)).unwrap();
        bytes[at] ^= 1u8 << bit;
        prop_assert!(open(&bytes).is_err());
    }

    #[test]
    fn any_shorter_file_is_called_truncated(size in prop_oneof![0..60usize, 0..1000usize, 0..400_000usize]) {
        let bytes = pack(&noise(1, 100_000), &noise(2, 300_000)).unwrap();
        prop_assert!(matches!(open(&bytes[..size]), Err(Error::Truncated)));
    }
}

#[test]
fn each_refusal_names_its_cause() -> Result {
    let good = pack(b"kernel", b"root")?;
    let header = Header::size(&good)?;
    let with = |at: usize, bytes: &[u8]| [&good[..at], bytes, good.get(at + bytes.len()..).unwrap_or(&[])].concat();
    for (bytes, cause) in [
        (b"PK\x03\x04".to_vec(), "not a Corten upgrade"),
        (with(8, &[2]), "format 2"),
        (with(12, &[0xff; 4]), "oversized: its header"),
        (with(good.len(), b"more"), "oversized"),
        (with(header - 64, &[0; 64]), "unsigned"),
        (with(60, b"9"), "signature does not match"),
        (with(header, b"K"), "does not match its hash"),
    ] {
        let error = open(&bytes).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let foreign = open(&good)?.header.manifest(&[new_key()?.public_key()]);
    assert!(matches!(foreign, Err(Error::Untrusted(_))));
    Ok(())
}

#[test]
fn a_trusted_key_cannot_sign_past_the_limits() -> Result {
    let key = new_key()?;
    let refusal = |change: fn(&mut Manifest)| {
        let mut manifest = manifest(b"kernel", b"root").unwrap();
        change(&mut manifest);
        Header::sign(&manifest, &key).unwrap().manifest(&[key.public_key()]).unwrap_err().to_string()
    };
    assert!(refusal(|manifest| manifest.slot_image.size = 3 << 30).contains("oversized: the slot image"));
    assert!(refusal(|manifest| manifest.uki.size += 1).contains("do not add up"));
    assert!(refusal(|manifest| manifest.version = "1\x1b[2J".into()).contains("cannot be a version"));
    Ok(())
}

#[test]
fn a_repeated_chunk_is_stored_once() -> Result {
    let zeros = vec![0; 4 << 20];
    let bytes = pack(b"kernel", &zeros)?;
    assert!(bytes.len() < 300_000);
    let file = open(&bytes)?;
    assert!(read(&node(&file, &zeros)?.0, &file.manifest.slot_image)? == zeros);
    Ok(())
}

#[test]
fn a_chunk_that_is_wrong_missing_or_changed_on_disk_is_never_read() -> Result {
    let image = noise(1, 8_000_000);
    let file = open(&pack(b"kernel", &image)?)?;
    let (mut assembly, disk) = node(&file, &image)?;
    assert_eq!(assembly.missing(), file.chunks[..1]);
    assert!(matches!(assembly.receive(file.chunks[0], b"Kernel"), Err(Error::Corrupted(_))));
    assert!(read(&assembly, &file.manifest.uki).is_err());
    disk.write_all_at(b"damage", 500_000)?;
    assert!(read(&assembly, &file.manifest.slot_image).is_err());
    Ok(())
}

#[test]
fn openssl_makes_keys_that_work_and_agrees_with_the_signature() -> Result {
    let folder = tempfile::tempdir()?;
    let path = |name| folder.path().join(name);
    let openssl = |words: &str| {
        let output = Command::new("openssl").current_dir(folder.path()).args(words.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    openssl("genpkey -algorithm ed25519 -out key");
    openssl("pkey -in key -pubout -out public");
    let as_saved = |text: String| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let key = SigningKey::from_pem(as_saved(fs::read_to_string(path("key"))?))?;
    for text in [fs::read_to_string(path("public"))?, key.public_key().to_string()] {
        assert_eq!(as_saved(text).parse::<PublicKey>()?, key.public_key());
    }
    assert!(fs::read_to_string(path("key"))?.parse::<PublicKey>().is_err());

    let header = Header::sign(&manifest(b"kernel", b"root")?, &key)?;
    let (signed, signature) = header.as_bytes().split_last_chunk::<64>().unwrap();
    fs::write(path("signed"), signed)?;
    fs::write(path("signature"), signature)?;
    openssl("pkeyutl -verify -pubin -inkey public -rawin -in signed -sigfile signature");
    Ok(())
}

//! Files and images that a node must refuse, and the keys that it trusts.

use std::fs;

use anyhow::{Context, Result, ensure};
use corten_disk::Role;
use corten_upgrade::{Header, MEDIA_TYPE, UpgradeFile};

use crate::harness::{Cluster, Env, Registry, Release, step};

const SIGNATURE_BYTES: usize = 64;

/// Each spoilt copy of a release's file, and the word that its refusal must have.
fn spoilt(release: &Release, running: &Release) -> Result<[(&'static str, Vec<u8>); 4]> {
    let whole = fs::read(release.file())?;
    let header = Header::size(&whole)?;
    let (mut unsigned, mut corrupted) = (whole.clone(), whole.clone());
    unsigned[header - SIGNATURE_BYTES..header].fill(0);
    // A node fetches no chunk that it has, so damage to one of those would do no harm.
    let (chunks, had) = (UpgradeFile::open(&release.file())?.chunks, UpgradeFile::open(&running.file())?.chunks);
    let last_new = chunks.iter().rfind(|stored| had.iter().all(|old| old.chunk != stored.chunk));
    corrupted[usize::try_from(last_new.context("the releases are the same")?.offset)?] ^= 1;
    Ok([
        ("unsigned", unsigned),
        ("truncated", whole[..whole.len() / 2].to_vec()),
        ("corrupted", corrupted),
        ("oversized", [&whole[..], &[0; 4096]].concat()),
    ])
}

fn state(cluster: &Cluster) -> Result<Vec<String>> {
    let partitions = [Role::Efi, Role::RootA, Role::RootB].map(|role| cluster.partition_hash(role));
    partitions.into_iter().chain([cluster.boot_id(), cluster.machine_config()]).collect()
}

pub fn bad_upgrades_are_refused(env: &Env) -> Result<()> {
    let (first, next) = (env.lean_draft("1.0.0")?.build()?, env.lean_draft("1.1.0")?.build()?);
    let spare = env.lean_draft("1.0.1")?.build()?;
    let foreign = env.lean_draft("1.1.0-foreign")?.signed_by(&env.key("foreign.key")?).build()?;
    let other_flavour = env.lean_draft("1.1.0-other")?.of_flavour("other")?.build()?;
    let registry = Registry::start(env)?;
    env.with_bare_node(&first, &registry.cluster_flags(), |cluster| {
        step("the idle slot gets something to lose", || cluster.upgrade_to(&spare).arg("--prepare").run())?;
        let before = state(cluster)?;
        for (word, content) in spoilt(&next, &first)? {
            step(&format!("{word} is refused, as a file and as an image"), || {
                env.write("bad.upgrade", &content)?;
                cluster.osctl("upgrade --file bad.upgrade").fails_with(&[word])?;
                // osctl checks a file before it sends it. An image is checked by the node alone.
                let image = registry.push_layer("bad", MEDIA_TYPE, &content)?;
                cluster.osctl("upgrade --image").arg(image).fails_with(&[word])
            })?;
        }
        step("a foreign key is refused", || cluster.upgrade_to(&foreign).fails_with(&["not trusted", "osctl trust"]))?;
        step("another flavour is refused", || {
            cluster.upgrade_to(&other_flavour).fails_with(&["flavour", "other", "vm"])
        })?;
        step("Talos's installer is refused, as is any container image", || {
            cluster.talosctl("upgrade").fails_with(&["Talos"])?;
            let renamed = registry.push_layer("renamed", "application/vnd.oci.image.layer.v1.tar", &[0; 1024])?;
            cluster.osctl("upgrade --image").arg(renamed).fails_with(&["not a Corten upgrade"])
        })?;
        ensure!(state(cluster)? == before, "a refused upgrade changed the node");
        step("an admin can trust a key, and take that back", || trust(cluster, &foreign))
    })
}

fn trust(cluster: &Cluster, foreign: &Release) -> Result<()> {
    let manifest = foreign.manifest()?;
    let key = manifest["signingKey"].as_str().context("the manifest names no key")?;
    cluster.osctl("trust add").arg(key).run()?;
    cluster.osctl("trust list").prints(&[key])?;
    cluster.upgrade_to(foreign).arg("--prepare").run()?;
    cluster.osctl("trust remove").arg(key).run()?;
    ensure!(!cluster.osctl("trust list").run()?.contains(key), "the key is still listed");
    cluster.upgrade_to(foreign).fails_with(&["not trusted"]).map(drop)
}

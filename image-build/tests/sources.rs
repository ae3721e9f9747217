//! The chain of trust, against a small archive that gpg signs and dpkg-deb packs.

mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use common::{IMAGE_BUILD, ROOTFS, Server, refusal, run};
use sha2::{Digest, Sha256};

const DEB: &str = "mirror/pool/busybox.deb";
const CONDA: &str = "mirror/linux-64/talosctl-1.0-0.tar";
const RELEASE: &str = "mirror/dists/trixie/InRelease";

struct Archive {
    folder: tempfile::TempDir,
    server: Server,
    index: PathBuf,
}

fn sha256(path: &Path) -> Result<String> {
    Ok(hex::encode(Sha256::digest(fs::read(path)?)))
}

impl Archive {
    fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut archive = Self { server: Server::start(&folder.path().join("mirror"))?, folder, index: PathBuf::new() };
        for signer in ["archive", "stranger"] {
            run(archive.gpg().args(["--passphrase", "", "--quick-generate-key", signer, "ed25519"]))?;
        }
        run(archive.gpg().args(["--output", "keyring.gpg", "--export", "archive"]))?;
        archive.add_conda()?;
        archive.publish("1.0", &["archive"], "")?;
        Ok(archive)
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        fs::create_dir_all(self.path(&name).with_file_name(""))?;
        Ok(fs::write(self.path(name), content)?)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.path()).env("GNUPGHOME", self.folder.path());
        command
    }

    fn gpg(&self) -> Command {
        let mut gpg = self.command("gpg");
        gpg.args(["--batch", "--yes"]);
        gpg
    }

    fn add_conda(&self) -> Result<()> {
        let mut packages: toml::Table = fs::read_to_string(format!("{ROOTFS}/packages.toml"))?.parse()?;
        for (name, program) in
            [("etcd", "bin/etcd"), ("talosctl", "bin/talosctl"), ("kubernetes-client", "bin/kubectl")]
        {
            let file = CONDA.replace("talosctl", name);
            self.write(program, "a client")?;
            self.write(&file, "")?;
            run(self.command("tar").args(["-cf", &file, program]))?;
            packages["conda"][name]["file"] = format!("{name}-1.0-0.tar").into();
            packages["conda"][name]["sha256"] = sha256(&self.path(file))?.into();
        }
        self.write("rootfs/layout.toml", fs::read(format!("{ROOTFS}/layout.toml"))?)?;
        self.write("rootfs/packages.toml", packages.to_string())
    }

    /// Replaces the one Debian package, its index and the releases. `fields` go into the releases.
    fn publish(&mut self, version: &str, signers: &[&str], fields: &str) -> Result<()> {
        let control = format!("Package: busybox-static\nVersion: {version}\nArchitecture: all\n");
        self.write("deb/DEBIAN/control", &control)?;
        self.write("deb/usr/bin/busybox", "")?;
        fs::copy("/usr/bin/true", self.path("deb/usr/bin/busybox"))?;
        self.write(DEB, "")?;
        run(self.command("dpkg-deb").args(["--nocheck", "-Zxz", "--build", "deb", DEB]))?;
        let index = format!("{control}Filename: pool/busybox.deb\nSHA256: {}\n", sha256(&self.path(DEB))?);
        let index = liblzma::encode_all(index.as_bytes(), 1)?;
        let hash = hex::encode(Sha256::digest(&index));
        for suite in ["trixie-security", "trixie"] {
            self.index = self.path(format!("mirror/dists/{suite}/main/binary-amd64/by-hash/SHA256/{hash}"));
            self.write(&self.index, &index)?;
            let release = format!("Codename: {suite}\n{fields}SHA256:\n {hash} 1 main/binary-amd64/Packages.xz\n");
            self.write("release", release)?;
            let mut gpg = self.gpg();
            gpg.args(signers.iter().flat_map(|signer| ["--local-user", signer]));
            run(gpg.args(["--output", &format!("mirror/dists/{suite}/InRelease"), "--clear-sign", "release"]))?;
        }
        Ok(())
    }

    fn test_tools(&self) -> Command {
        let mut command = self.command(IMAGE_BUILD);
        command.args(["test-tools", "--out", "out", "--rootfs", "rootfs", "--debian-keyring", "keyring.gpg"]);
        self.server.mirror_for(&mut command).env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    fn messages(&self, arguments: &[&str]) -> Result<String> {
        let output = self.test_tools().args(arguments).output()?;
        let messages = String::from_utf8(output.stderr)?;
        assert!(output.status.success(), "{messages}");
        Ok(messages)
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        // Only the agent that gpg started for this folder.
        let _ = self.command("gpgconf").args(["--kill", "gpg-agent"]).status();
    }
}

#[test]
fn a_changed_download_is_refused_and_not_remembered() {
    let archive = Archive::new().unwrap();
    for file in [archive.index.clone(), archive.path(DEB), archive.path(CONDA)] {
        let _ = fs::remove_dir_all(archive.path("cache"));
        let _ = fs::remove_dir_all(archive.path("out"));
        let genuine = fs::read(&file).unwrap();
        fs::write(&file, [&genuine[..], &[0; 4]].concat()).unwrap();
        let error = refusal(&mut archive.test_tools());
        assert!(error.contains("refusing http://") && error.contains("but should be"), "{error}");
        assert_eq!(fs::read_dir(archive.path("out")).unwrap().count(), 0);

        fs::write(&file, genuine).unwrap();
        archive.messages(&[]).unwrap();
        assert_eq!(fs::read(archive.path("out/talosctl")).unwrap(), b"a client");
    }
}

#[test]
fn a_release_needs_a_good_signature_and_the_right_name() {
    let mut archive = Archive::new().unwrap();
    let signed = fs::read_to_string(archive.path(RELEASE)).unwrap();
    let other_suite = fs::read_to_string(archive.path("mirror/dists/trixie-security/InRelease")).unwrap();
    for (release, reason) in [
        (signed.replace("SHA256:", "Added: 1\nSHA256:"), "no good signature"),
        (fs::read_to_string(archive.path("release")).unwrap(), "no good signature"),
        (other_suite, "not of \"trixie\""),
    ] {
        archive.write(RELEASE, release).unwrap();
        let error = refusal(&mut archive.test_tools());
        assert!(error.contains(reason), "{error}");
    }
    archive.publish("1.0", &["stranger"], "").unwrap();
    assert!(refusal(&mut archive.test_tools()).contains("no good signature"));
    archive.publish("1.0", &["stranger", "archive"], "").unwrap();
    archive.messages(&[]).unwrap();
}

#[test]
fn an_expired_release_draws_a_warning() {
    let mut archive = Archive::new().unwrap();
    archive.publish("1.0", &["archive"], "Valid-Until: Sat, 01 Jan 2000 00:00:00 UTC\n").unwrap();
    assert!(archive.messages(&[]).unwrap().contains("expired on Sat, 01 Jan 2000"));
}

#[test]
fn a_warm_run_stays_offline_until_it_is_refreshed() {
    let mut archive = Archive::new().unwrap();
    archive.messages(&[]).unwrap();
    archive.publish("1.1", &["archive"], "").unwrap();
    let requests = archive.server.requests();
    archive.messages(&[]).unwrap();
    assert_eq!(archive.server.requests(), requests);
    assert!(archive.messages(&["--refresh"]).unwrap().contains("Downloading busybox-static 1.1"));
}

#[test]
fn the_busybox_archive_is_named_and_each_digest_leads_to_its_blob() {
    let archive = Archive::new().unwrap();
    archive.messages(&[]).unwrap();
    run(archive.command("tar").args(["-xf", "out/busybox.tar"])).unwrap();
    let json = |path: PathBuf| serde_json::from_slice::<serde_json::Value>(&fs::read(path).unwrap()).unwrap();
    let blob = |descriptor: &serde_json::Value| {
        let path = archive.path("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"));
        assert!(path.ends_with(sha256(&path).unwrap()));
        assert_eq!(descriptor["size"], path.metadata().unwrap().len());
        path
    };
    let entry = &json(archive.path("index.json"))["manifests"][0];
    assert_eq!(entry["annotations"]["io.containerd.image.name"], "corten.test/busybox:1");
    let manifest = json(blob(entry));
    assert_eq!(json(blob(&manifest["config"]))["rootfs"]["diff_ids"][0], manifest["layers"][0]["digest"]);
    let layer = run(archive.command("tar").arg("-tf").arg(blob(&manifest["layers"][0]))).unwrap();
    assert!(layer.lines().any(|path| path == "bin/busybox"), "{layer}");
}

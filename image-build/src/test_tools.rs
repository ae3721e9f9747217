//! `image-build test-tools`: the outside programs and the container images that system tests use.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use crate::check::LIBRARIES;
use crate::output::Output;
use crate::root::oci::Image;
use crate::sources::{Sources, Unpacked};
use crate::spec::{Origin, Spec};
use crate::tools::run;
use crate::tree::{Content, Node, Tree};

const BUSYBOX_IMAGE: &str = "corten.test/busybox:1";
const BUSYBOX_ARCHIVE: &str = "busybox.tar";
const S3_SERVER: &str = "weed";
const REGISTRY: &str = "docker-registry";
/// Each program and its package. etcd is a minor version behind the image's.
const PROGRAMS: [(&str, &str); 3] = [("etcd", "etcd"), ("talosctl", "talosctl"), ("kubectl", "kubernetes-client")];

/// With `kubernetes`, the version that `spec` pins, it adds a time server, a registry and an image of each component.
/// With `s3` it adds an S3 server.
pub fn write(spec: &Spec, sources: &Sources, kubernetes: Option<&str>, s3: bool, out: &Path) -> Result<()> {
    let output = Output::open(out)?;
    let unpacked = sources.fetch(&spec.packages, &[&spec.packages.tests], None)?;
    for (program, package) in PROGRAMS {
        fs::copy(unpacked.get(package)?.1.join("usr/bin").join(program), output.staging.join(program))?;
    }
    fs::write(output.staging.join(BUSYBOX_ARCHIVE), busybox(&unpacked)?)?;
    let mut names = PROGRAMS.map(|(program, _)| program.to_owned()).to_vec();
    names.push(BUSYBOX_ARCHIVE.to_owned());
    if let Some(version) = kubernetes {
        names.extend(registry_and_images(spec, sources, version, &output.staging)?);
    }
    if s3 {
        let unpacked = sources.fetch(&spec.packages, &[&spec.packages.s3_tests], None)?;
        fs::copy(unpacked.get("seaweedfs")?.1.join("usr/bin").join(S3_SERVER), output.staging.join(S3_SERVER))?;
        names.push(S3_SERVER.to_owned());
    }
    output.publish(&names.iter().map(String::as_str).collect::<Vec<_>>())
}

/// Returns the names of the files that it wrote.
fn registry_and_images(spec: &Spec, sources: &Sources, version: &str, folder: &Path) -> Result<Vec<String>> {
    let unpacked = sources.fetch(&spec.packages, &[&spec.packages.registry_tests], None)?;
    fs::copy(unpacked.get(REGISTRY)?.1.join("usr/bin").join(REGISTRY), folder.join(REGISTRY))?;
    let mut names = vec![REGISTRY.to_owned(), chrony(spec, &unpacked, folder)?];
    for (package, programs) in spec.packages.registry_tests.get(&Origin::Conda).into_iter().flatten() {
        for program in programs {
            let mut files = Tree::default();
            let binary = unpacked.get(package)?.1.join("usr/bin").join(program);
            files.add_program(format!("/usr/local/bin/{program}"), Content::Cached(binary))?;
            let archive = Image::new(&files, json!({}))?.into_archive(&format!("corten.test/{program}:v{version}"))?;
            let name = format!("{program}-{version}.tar");
            fs::write(folder.join(&name), archive)?;
            names.push(name);
        }
    }
    Ok(names)
}

/// An archive of chronyd, its libraries and their loader. Installing its package would replace the host's time daemon.
fn chrony(spec: &Spec, unpacked: &Unpacked, folder: &Path) -> Result<String> {
    let (name, mut selection, mut files) = ("chrony.tar", spec.packages.registry_tests.clone(), Tree::default());
    selection.remove(&Origin::Conda);
    unpacked.keep(&selection, &mut files)?;
    let mut archive = tar::Builder::new(fs::File::create(folder.join(name))?);
    for file in selection.values().flat_map(|packages| packages.values()).flatten() {
        if let Content::Cached(source) = files.require(&Path::new(LIBRARIES).join(file).to_string_lossy())? {
            archive.append_path_with_name(source, Path::new(file).file_name().unwrap_or_default())?;
        }
    }
    archive.finish()?;
    Ok(name.to_owned())
}

fn busybox(unpacked: &Unpacked) -> Result<Vec<u8>> {
    let program = unpacked.get("busybox-static")?.1.join("usr/bin/busybox");
    let mut files = Tree::default();
    for applet in run("busybox", Command::new(&program).arg("--list"))?.lines().filter(|name| *name != "busybox") {
        files.add(format!("/bin/{applet}"), Node::Link("busybox".into()))?;
    }
    files.add_program("/bin/busybox", Content::Cached(program))?;
    files.add_file("/etc/passwd", "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")?;
    files.add_file("/etc/group", "root:x:0:\nnobody:x:65534:\n")?;
    files.add("/tmp", Node::Folder)?;
    Image::new(&files, json!({ "Cmd": ["/bin/sh"], "Env": ["PATH=/bin"] }))?.into_archive(BUSYBOX_IMAGE)
}

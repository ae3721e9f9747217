//! `image-build test-tools`: the outside clients and the container image that system tests use.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use crate::output::Output;
use crate::root::oci::Image;
use crate::sources::{Sources, Unpacked};
use crate::spec::Spec;
use crate::tools::run;
use crate::tree::{Content, Node, Tree};

const BUSYBOX_IMAGE: &str = "corten.test/busybox:1";
const BUSYBOX_ARCHIVE: &str = "busybox.tar";
/// Each program and its package.
const CLIENTS: [(&str, &str); 2] = [("talosctl", "talosctl"), ("kubectl", "kubernetes-client")];

pub fn write(spec: &Spec, sources: &Sources, out: &Path) -> Result<()> {
    let output = Output::open(out)?;
    let unpacked = sources.fetch(&spec.packages, &[&spec.packages.tests], None)?;
    for (program, package) in CLIENTS {
        fs::copy(unpacked.get(package)?.1.join("usr/bin").join(program), output.staging.join(program))?;
    }
    fs::write(output.staging.join(BUSYBOX_ARCHIVE), busybox(&unpacked)?)?;
    output.publish(&[CLIENTS[0].0, CLIENTS[1].0, BUSYBOX_ARCHIVE])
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

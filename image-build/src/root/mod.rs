//! What the root file system holds.

pub mod erofs;
pub mod oci;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use corten_node::bundle::{Bundle, BundledImage};
use corten_node::{accounts, image, paths};
use serde_json::json;

use self::oci::Image;
use crate::check::check;
use crate::kernel::Kernel;
use crate::sources::{Unpacked, version};
use crate::spec::{Layout, Spec};
use crate::tree::{Content, Node, Tree, files_under};

const IMAGES: &str = "/usr/share/corten/images";

/// Corten's own static programs.
pub struct Programs {
    pub init: Content,
    machined: Content,
    apid: Content,
    pause: Content,
}

impl Programs {
    pub fn read(folder: &Path) -> Result<Self> {
        let read = |name| {
            let path = folder.join(name);
            fs::read(&path).map(Content::Bytes).with_context(|| {
                format!("reading {}; --binaries must hold init, machined, apid and pause", path.display())
            })
        };
        Ok(Self { init: read("init")?, machined: read("machined")?, apid: read("apid")?, pause: read("pause")? })
    }
}

pub struct Contents {
    /// What changes only with the packages and `rootfs/`.
    pub base: Tree,
    /// What changes with our programs and our version.
    pub top: Tree,
    pub bundle: Bundle,
}

impl Contents {
    pub fn gather(
        spec: &Spec,
        unpacked: &Unpacked,
        kernel: &Kernel,
        programs: &Programs,
        image: &image::Image,
    ) -> Result<Self> {
        let mut base = kernel.root_modules.clone();
        unpacked.keep(&spec.packages.root, &mut base)?;
        add_layout(&mut base, &spec.layout)?;
        for file in files_under(&spec.static_files())? {
            base.add_file(Path::new("/").join(&file), fs::read(spec.static_files().join(&file))?)?;
        }
        base.add_file("/etc/ssl/certs/ca-certificates.crt", ca_certificates(unpacked)?)?;

        let mut top = Tree::default();
        top.add_program(paths::INIT, programs.init.clone())?;
        top.add_program(paths::MACHINED, programs.machined.clone())?;
        top.add_program(paths::APID, programs.apid.clone())?;
        top.add_file("/usr/lib/os-release", os_release(&image.version))?;
        top.add_file(paths::IMAGE, serde_json::to_vec_pretty(image)?)?;
        let upstream = |name| anyhow::Ok(version::upstream(&unpacked.get(name)?.0.version).to_owned());
        let bundle = Bundle {
            kubernetes: upstream("kubernetes-server")?,
            etcd: upstream("etcd-server")?,
            containerd: upstream("containerd")?,
            pause: add_pause(&mut top, programs)?,
            coredns: add_coredns(&mut base, unpacked)?,
        };
        ensure!(
            upstream("kubernetes-node")? == bundle.kubernetes,
            "rootfs/packages.toml must pin kubernetes-node and kubernetes-server to one version"
        );
        top.add_file(paths::BUNDLE, serde_json::to_vec_pretty(&bundle)?)?;

        let mut whole = base.clone();
        whole.extend(top.clone())?;
        check("the root", &whole)?;
        Ok(Self { base, top, bundle })
    }
}

pub fn os_release(version: &str) -> String {
    format!("NAME=Corten\nID=corten\nVERSION_ID=\"{version}\"\nPRETTY_NAME=\"Corten {version}\"\n")
}

fn add_layout(tree: &mut Tree, layout: &Layout) -> Result<()> {
    layout.folders.iter().try_for_each(|folder| tree.add(folder, Node::Folder))?;
    layout.links.iter().try_for_each(|(path, target)| tree.add(path, Node::Link(target.into())))?;

    let users = accounts::ALL.map(|user| format!("{0}:*:{1}:{1}::/:/nonexistent\n", user.name, user.id));
    tree.add_file("/etc/passwd", users.concat())?;
    let own_groups = accounts::ALL.iter().map(|user| (user.name, user.id));
    let groups = own_groups.chain(layout.groups.iter().map(|(name, id)| (name.as_str(), *id)));
    tree.add_file("/etc/group", groups.map(|(name, id)| format!("{name}:*:{id}:\n")).collect::<String>())
}

fn ca_certificates(unpacked: &Unpacked) -> Result<String> {
    let folder = unpacked.get("ca-certificates")?.1.join("usr/share/ca-certificates/mozilla");
    files_under(&folder)?
        .iter()
        .map(|file| Ok(fs::read_to_string(folder.join(file))?.trim_end().to_owned() + "\n"))
        .collect()
}

/// The tag follows the content, so containerd never mistakes an older release's pause for this one.
fn add_pause(tree: &mut Tree, programs: &Programs) -> Result<BundledImage> {
    let mut files = Tree::default();
    files.add_program("/pause", programs.pause.clone())?;
    check("the pause image", &files)?;
    let image = Image::new(&files, json!({ "Entrypoint": ["/pause"], "User": "65535:65535" }))?;
    let name = format!("corten.invalid/pause:{}", &image.digest().trim_start_matches("sha256:")[..12]);
    add_image(tree, "pause", name, image)
}

fn add_coredns(tree: &mut Tree, unpacked: &Unpacked) -> Result<BundledImage> {
    let (package, folder) = unpacked.get("coredns")?;
    let mut files = Tree::default();
    files.add_program("/coredns", Content::Cached(folder.join("usr/bin/coredns")))?;
    check("the CoreDNS image", &files)?;
    let image = Image::new(&files, json!({ "Entrypoint": ["/coredns"] }))?;
    add_image(tree, "coredns", format!("registry.k8s.io/coredns/coredns:v{}", package.version), image)
}

fn add_image(tree: &mut Tree, stem: &str, name: String, image: Image) -> Result<BundledImage> {
    let bundled = BundledImage { digest: image.digest().to_owned(), archive: format!("{IMAGES}/{stem}.tar"), name };
    tree.add_file(&bundled.archive, image.into_archive(&bundled.name)?)?;
    Ok(bundled)
}

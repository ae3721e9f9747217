//! The first process of a sandbox: it builds the node's view of the machine, then becomes init.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use caps::{CapSet, Capability};
use corten_disk::{Role, Table};
use corten_node::{cmdline, paths};
use nix::mount::{MntFlags, MsFlags};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::cgroups::Cgroups;
use super::{INIT, MOUNT, supervisor};
use crate::{Cluster, Node};

/// The character devices in `/dev`, with their major and minor numbers.
pub(super) const DEVICES: [(&str, u16, u16); 8] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
    ("net/tun", 10, 200),
    ("fuse", 10, 229),
];

/// Settings of the whole kernel that the kubelet insists on. It gets files that say what it wants.
const PRIVATE_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// The capabilities whose effect no namespace confines.
const DROPPED_CAPABILITIES: [Capability; 9] = [
    Capability::CAP_AUDIT_CONTROL,
    Capability::CAP_MAC_ADMIN,
    Capability::CAP_MAC_OVERRIDE,
    Capability::CAP_SYSLOG,
    Capability::CAP_SYS_BOOT,
    Capability::CAP_SYS_MODULE,
    Capability::CAP_SYS_RAWIO,
    Capability::CAP_SYS_TIME,
    Capability::CAP_WAKE_ALARM,
];

const NO_PROGRAMS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV).union(MsFlags::MS_NOEXEC);

/// The offset and the length of the first root slot in a disk image.
pub(super) fn root_extent(image: &Path) -> Result<(u64, u64)> {
    let read = || anyhow::Ok(Table::read(&mut File::open(image)?, 512)?.get(Role::RootA)?);
    let slot = read().with_context(|| format!("{} is not a Corten disk image", image.display()))?;
    Ok((slot.offset, slot.size))
}

/// Runs in the node's folder, already in its process and network namespaces.
pub(crate) fn become_init(cluster: &Cluster, node: &Node) -> Result<()> {
    ensure!(std::process::id() == 1, "init runs only as the first process of a sandbox");
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC)?;
    // From here on, no mount reaches the host.
    set_propagation(MsFlags::MS_PRIVATE)?;
    nix::unistd::sethostname(&node.name)?;

    mount_root(&super::image(cluster))?;
    // Only now, because the cgroups forbid the loop device.
    let cgroups = Cgroups::load(Path::new("."))?;
    cgroups.join()?;
    unshare(CloneFlags::CLONE_NEWCGROUP)?;
    mount_proc()?;
    mount_sys(&cgroups)?;
    mount_dev()?;
    for (folder, target, mode) in [("var", paths::EPHEMERAL, 0o755), ("state", paths::STATE, 0o700)] {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(mode))?;
        bind(folder, target)?;
    }
    cluster.node_keeper(node, INIT).announce_ready()?;

    std::env::set_current_dir(inside("/"))?;
    nix::unistd::pivot_root(".", ".").context("entering the node's root")?;
    nix::mount::umount2(".", MntFlags::MNT_DETACH)?;
    std::env::set_current_dir("/")?;
    set_propagation(MsFlags::MS_SHARED)?;
    caps::clear(None, CapSet::Inheritable)?;
    for capability in DROPPED_CAPABILITIES {
        caps::drop(None, CapSet::Bounding, capability)?;
    }
    let environment = [corten_node::SANDBOX_ENV, (cmdline::SANDBOX_ENV, ""), ("PATH", paths::SEARCH_PATH)];
    Err(Command::new(paths::INIT).env_clear().envs(environment).stdin(Stdio::null()).exec()).context("starting init")
}

/// Where one of the node's paths is until its root is entered.
fn inside(path: &str) -> PathBuf {
    format!("root{path}").into()
}

fn set_propagation(kind: MsFlags) -> Result<()> {
    nix::mount::mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | kind, None::<&str>)
        .context("setting mount propagation")
}

fn mount(kind: &str, target: &str, flags: MsFlags, options: &str) -> Result<()> {
    nix::mount::mount(Some(kind), &inside(target), Some(kind), flags, Some(options))
        .with_context(|| format!("mounting {kind} on {target}"))
}

fn bind(source: impl AsRef<Path>, target: &str) -> Result<()> {
    nix::mount::mount(Some(source.as_ref()), &inside(target), None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .with_context(|| format!("mounting {} on {target}", source.as_ref().display()))
}

/// Changes this one mount, and not the file system, which others may share.
fn make_read_only(target: &str) -> Result<()> {
    mount("none", target, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | NO_PROGRAMS, "")
}

fn mount_root(image: &Path) -> Result<()> {
    let (offset, length) = root_extent(image)?;
    fs::create_dir_all(inside("/"))?;
    // mount shares one loop device, and so one page cache, among the nodes, and has it detach itself.
    let options = format!("ro,loop,offset={offset},sizelimit={length}");
    let (image, root) = (image.to_string_lossy(), inside("/"));
    MOUNT.run(&["--no-mtab", "--types", "erofs", "--options", &options, &image, &root.to_string_lossy()])
}

fn mount_proc() -> Result<()> {
    mount("proc", "/proc", NO_PROGRAMS, "")?;
    for path in ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"] {
        if inside(path).exists() {
            bind(inside(path), path)?;
            make_read_only(path)?;
        }
    }
    // These belong to the node's network namespace.
    bind(inside("/proc/sys/net"), "/proc/sys/net")?;
    mount("none", "/proc/sys/net", MsFlags::MS_REMOUNT | MsFlags::MS_BIND | NO_PROGRAMS, "")?;

    fs::create_dir_all("sysctl")?;
    let boot_id = uuid::Uuid::new_v4().to_string();
    for (name, value) in PRIVATE_SYSCTLS.into_iter().chain([("kernel/random/boot_id", boot_id.as_str())]) {
        let (file, target) = (Path::new("sysctl").join(name.replace('/', ".")), format!("/proc/sys/{name}"));
        if inside(&target).exists() {
            fs::write(&file, format!("{value}\n"))?;
            bind(file, &target)?;
        }
    }
    Ok(())
}

fn mount_sys(cgroups: &Cgroups) -> Result<()> {
    const CGROUPS: &str = "/sys/fs/cgroup";
    mount("sysfs", "/sys", NO_PROGRAMS, "")?;
    make_read_only("/sys")?;
    if cgroups.version_1.is_empty() {
        return bind(&cgroups.version_2, CGROUPS);
    }
    mount("tmpfs", CGROUPS, NO_PROGRAMS, "mode=755")?;
    for hierarchy in &cgroups.version_1 {
        let target = format!("{CGROUPS}/{}", hierarchy.name);
        fs::create_dir(inside(&target))?;
        bind(&hierarchy.cgroup, &target)?;
        for controller in hierarchy.name.split(',').filter(|&controller| controller != hierarchy.name) {
            symlink(&hierarchy.name, inside(CGROUPS).join(controller))?;
        }
    }
    Ok(())
}

fn mount_dev() -> Result<()> {
    mount("tmpfs", "/dev", MsFlags::MS_NOSUID, "mode=755,size=16m")?;
    let dev = inside("/dev");
    for folder in ["net", "pts", "shm"] {
        fs::create_dir(dev.join(folder))?;
    }
    for (name, major, minor) in DEVICES {
        mknod(&dev.join(name), SFlag::S_IFCHR, Mode::empty(), makedev(major.into(), minor.into()))?;
        fs::set_permissions(dev.join(name), Permissions::from_mode(0o666))?;
    }
    let links = [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "/proc/self/fd/0"),
        ("stdout", "/proc/self/fd/1"),
        ("stderr", "/proc/self/fd/2"),
    ];
    for (name, target) in links {
        symlink(target, dev.join(name))?;
    }
    mount("devpts", "/dev/pts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "newinstance,ptmxmode=666,mode=620")?;
    mount("tmpfs", "/dev/shm", MsFlags::MS_NOSUID | MsFlags::MS_NODEV, "mode=1777")?;
    // The kernel's log is the host's. The kubelet only needs something to open.
    File::create(dev.join("kmsg"))?;
    File::create(dev.join("console"))?;
    bind(supervisor::CONSOLE_PIPE, "/dev/console")
}

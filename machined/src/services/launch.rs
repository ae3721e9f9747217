//! `machined launch NAME`: becomes the service that standard input describes.
//!
//! A process of its own does this work, since little is allowed between `fork` and `exec`.

use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Context;
use caps::{CapSet, CapsHashSet};
use corten_node::paths;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid, setsid};

use super::{Cgroups, Privileges, Program};

pub const LAUNCH_COMMAND: &str = "launch";

const OPEN_FILES: u64 = 1 << 20;
/// Below any pod, so that the kernel picks a pod when memory runs out.
const OOM_SCORE_ADJUSTMENT: &str = "-998";

pub fn launch(name: &str) -> anyhow::Result<Infallible> {
    // First, so that a machined that dies right now leaves nothing which the next one cannot find.
    let cgroups = Cgroups::detect();
    cgroups.join(name, std::process::id())?;
    let program: Program = serde_json::from_reader(std::io::stdin().lock()).context("reading the program")?;
    cgroups.reserve(name, program.reserved_mib)?;
    cgroups.limit(name, program.limits)?;
    let user = if let Privileges::User { id, .. } = program.privileges { Some(id) } else { None };
    super::mounts::enter(&program.mounts, user)?;
    setsid().context("starting a session")?;

    // Both need CAP_SYS_RESOURCE, which a sandbox may lack.
    let _ = std::fs::write("/proc/self/oom_score_adj", OOM_SCORE_ADJUSTMENT);
    if setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES, OPEN_FILES).is_err() {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    }

    if let Privileges::User { id, capabilities } = &program.privileges {
        let kept = capabilities.iter().map(|name| name.parse()).collect::<Result<_, _>>()?;
        become_user(*id, &kept).context("dropping privileges")?;
    }
    let error = Command::new(&program.executable)
        .args(&program.args)
        .env_clear()
        .env("PATH", paths::SEARCH_PATH)
        .envs(&program.env)
        .current_dir("/")
        .stdin(Stdio::null())
        .exec();
    Err(error).with_context(|| format!("starting {}", program.executable))
}

fn become_user(id: u32, kept: &CapsHashSet) -> anyhow::Result<()> {
    for capability in caps::read(None, CapSet::Bounding)?.difference(kept) {
        caps::drop(None, CapSet::Bounding, *capability)?;
    }
    caps::securebits::set_keepcaps(true)?;
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    setgroups(&[])?;
    setresgid(group, group, group)?;
    setresuid(user, user, user)?;
    // Only ambient capabilities survive the `exec` of a program that has none of its own.
    for set in [CapSet::Permitted, CapSet::Effective, CapSet::Inheritable, CapSet::Ambient] {
        caps::set(None, set, kept)?;
    }
    Ok(nix::sys::prctl::set_no_new_privs()?)
}

//! Changing a tree of mounts that is not attached yet.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

const READ_ONLY: u64 = 0x1;
const ID_MAP: u64 = 0x10_0000;

fn set_attribute(tree: BorrowedFd, attribute: u64, user_namespace: u64) -> io::Result<()> {
    // A `struct mount_attr`: what to set, what to clear, the propagation and the namespace.
    let change = [attribute, 0, 0, user_namespace];
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the kernel only reads the empty string and `change`, whose size it is given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            change.as_ptr(),
            size_of_val(&change),
        )
    };
    Ok(Errno::result(result).map(drop)?)
}

pub fn make_read_only(tree: BorrowedFd) -> io::Result<()> {
    set_attribute(tree, READ_ONLY, 0)
}

/// Through this tree, root's files belong to the user and group `id`, and theirs are stored as root's.
pub fn give_to(tree: BorrowedFd, id: u32) -> io::Result<()> {
    let namespace = user_namespace(&format!("0 {id} 1\n"))?;
    set_attribute(tree, ID_MAP, namespace.as_raw_fd().unsigned_abs().into())
}

/// Only a process can make a user namespace, and a descriptor keeps it alive afterwards.
fn user_namespace(map: &str) -> io::Result<File> {
    // SAFETY: the child makes only system calls, which are safe after a fork.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        let _ = unshare(CloneFlags::CLONE_NEWUSER).and_then(|()| raise(Signal::SIGSTOP));
        // SAFETY: it ends the child without running anything of the parent's.
        unsafe { libc::_exit(1) }
    };
    if !matches!(waitpid(child, Some(WaitPidFlag::WUNTRACED))?, WaitStatus::Stopped(..)) {
        return Err(io::Error::other("the kernel gave no user namespace"));
    }
    let mapped = ["uid_map", "gid_map"].iter().try_for_each(|file| fs::write(format!("/proc/{child}/{file}"), map));
    let namespace = mapped.and_then(|()| File::open(format!("/proc/{child}/ns/user")));
    kill(child, Signal::SIGKILL)?;
    waitpid(child, None)?;
    namespace
}

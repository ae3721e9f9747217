//! A device allow-list for a version 2 cgroup, which takes the form of a BPF program.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// Cgroups below may add filters of their own, which can only narrow this one.
const ALLOW_MULTI: u32 = 2;

const LOAD_WORD: u8 = 0x61;
const MOVE: u8 = 0xb7;
const AND: u8 = 0x57;
const SKIP: u8 = 0x05;
const SKIP_IF_ANY_BIT: u8 = 0x45;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

const ACCESS_READ_OR_WRITE: i32 = 6 << 16;
const KIND_CHARACTER: i32 = 2;

/// A character device: its major number, and its minor number or `None` for all.
pub type CharacterDevice = (u16, Option<u16>);

/// `struct bpf_insn`: the operation, the source and destination registers, an offset and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

#[repr(C)]
struct Load {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
}

#[repr(C)]
struct Attach {
    cgroup: i32,
    program: i32,
    attach_type: u32,
    flags: u32,
}

/// Lets the processes in and below `cgroup` open these devices only, for as long as it exists.
/// They may still create any device node, as container runtimes expect.
pub fn allow_only(cgroup: BorrowedFd, devices: &[CharacterDevice]) -> io::Result<()> {
    let instructions = program(devices);
    let load = Load {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        instruction_count: u32::try_from(instructions.len()).map_err(io::Error::other)?,
        instructions: instructions.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: `load` is a prefix of `bpf_attr` for this command, and what it points to outlives the call.
    let loaded = nix::Error::result(unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &load, size_of::<Load>()) })?;
    let loaded = i32::try_from(loaded).map_err(io::Error::other)?;
    // SAFETY: the kernel has just returned this descriptor, so nothing else owns it.
    let program = unsafe { OwnedFd::from_raw_fd(loaded) };
    let attach = Attach {
        cgroup: cgroup.as_raw_fd(),
        program: program.as_raw_fd(),
        attach_type: ATTACH_CGROUP_DEVICE,
        flags: ALLOW_MULTI,
    };
    // SAFETY: `attach` is a prefix of `bpf_attr` for this command, and holds no pointer.
    nix::Error::result(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &attach, size_of::<Attach>()) })?;
    Ok(())
}

/// Register 1 points to three words: access and kind, major, minor. Register 0 is the verdict.
fn program(devices: &[CharacterDevice]) -> Vec<Instruction> {
    let mut program = vec![
        Instruction(LOAD_WORD, 0x12, 0, 0),
        Instruction(LOAD_WORD, 0x13, 4, 0),
        Instruction(LOAD_WORD, 0x14, 8, 0),
        Instruction(MOVE, 0, 0, 1),
        Instruction(SKIP_IF_ANY_BIT, 2, 1, ACCESS_READ_OR_WRITE),
        Instruction(EXIT, 0, 0, 0),
        Instruction(AND, 2, 0, 0xffff),
    ];
    for &(major, minor) in devices {
        program.extend([
            Instruction(SKIP_UNLESS_EQUAL, 2, 3, KIND_CHARACTER),
            Instruction(SKIP_UNLESS_EQUAL, 3, 2, major.into()),
            minor.map_or(Instruction(SKIP, 0, 0, 0), |minor| Instruction(SKIP_UNLESS_EQUAL, 4, 1, minor.into())),
            Instruction(EXIT, 0, 0, 0),
        ]);
    }
    program.extend([Instruction(MOVE, 0, 0, 0), Instruction(EXIT, 0, 0, 0)]);
    program
}

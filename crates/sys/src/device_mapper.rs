//! Creating a device-mapper device with one target.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use nix::errno::Errno;

const DEV_CREATE: u8 = 3;
/// Without the suspend flag, this command resumes.
const DEV_SUSPEND: u8 = 6;
const TABLE_LOAD: u8 = 9;
const READ_ONLY: u32 = 1;

/// `struct dm_ioctl`
#[repr(C)]
struct Header {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event_number: u32,
    padding: u32,
    device: u64,
    name: [u8; 128],
    uuid: [u8; 129],
    data: [u8; 7],
}

/// `struct dm_target_spec`, followed by its parameters.
#[repr(C)]
struct Target {
    first_sector: u64,
    sectors: u64,
    status: i32,
    next: u32,
    kind: [u8; 16],
    parameters: [u8; 512],
}

#[repr(C)]
struct Request {
    header: Header,
    target: Target,
}

/// Creates and starts a read-only device of `size` bytes, and returns its node.
pub fn create_read_only(name: &str, size: u64, kind: &str, parameters: &str) -> io::Result<PathBuf> {
    let control = File::options().read(true).write(true).open("/dev/mapper/control")?;
    let send = |command: u8| -> io::Result<u64> {
        let mut request = Request {
            header: Header {
                version: [4, 0, 0],
                data_size: size_of::<Request>().try_into().map_err(io::Error::other)?,
                data_start: size_of::<Header>().try_into().map_err(io::Error::other)?,
                target_count: (command == TABLE_LOAD).into(),
                open_count: 0,
                flags: READ_ONLY,
                event_number: 0,
                padding: 0,
                device: 0,
                name: terminated(name)?,
                uuid: [0; 129],
                data: [0; 7],
            },
            target: Target {
                first_sector: 0,
                sectors: size / 512,
                status: 0,
                next: 0,
                kind: terminated(kind)?,
                parameters: terminated(parameters)?,
            },
        };
        let code = nix::request_code_readwrite!(0xfd, command, size_of::<Header>());
        // SAFETY: the request has the kernel's layout, and the kernel stays within `data_size`, its size.
        Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), code, &raw mut request) })?;
        Ok(request.header.device)
    };
    let device = send(DEV_CREATE)?;
    send(TABLE_LOAD)?;
    send(DEV_SUSPEND)?;
    Ok(format!("/dev/dm-{}", libc::minor(device)).into())
}

fn terminated<const SIZE: usize>(text: &str) -> io::Result<[u8; SIZE]> {
    if text.len() >= SIZE {
        return Err(Errno::ENAMETOOLONG.into());
    }
    let mut field = [0; SIZE];
    field[..text.len()].copy_from_slice(text.as_bytes());
    Ok(field)
}

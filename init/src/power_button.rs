//! The power button, which the kernel shows as a key of an input device.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};

const EV_KEY: u16 = 1;
const KEY_POWER: u16 = 116;
/// `struct input_event`: a time, then type, code and value.
const EVENT_SIZE: usize = 24;

#[derive(Default)]
pub struct PowerButtons {
    devices: BTreeMap<OsString, File>,
}

impl PowerButtons {
    /// Opens each new input device that has a power key.
    pub fn discover(&mut self) {
        for entry in fs::read_dir("/sys/class/input").into_iter().flatten().flatten() {
            let name = entry.file_name();
            let keys = || fs::read_to_string(entry.path().join("device/capabilities/key"));
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            if name.as_encoded_bytes().starts_with(b"event")
                && !self.devices.contains_key(&name)
                && keys().is_ok_and(|keys| has_power_key(&keys))
                && let Ok(device) = rustix::fs::open(Path::new("/dev/input").join(&name), flags, Mode::empty())
            {
                self.devices.insert(name, device.into());
            }
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.devices.values().map(File::as_fd)
    }

    /// Reads the waiting events, and forgets unplugged devices.
    pub fn was_pressed(&mut self) -> bool {
        let mut pressed = false;
        self.devices.retain(|_, device| {
            let mut event = [0; EVENT_SIZE];
            loop {
                match device.read_exact(&mut event) {
                    Ok(()) => pressed |= is_press(&event),
                    Err(error) => return error.kind() == ErrorKind::WouldBlock,
                }
            }
        });
        pressed
    }
}

/// sysfs prints the bitmap as 64-bit words in hex, the highest first.
fn has_power_key(bitmap: &str) -> bool {
    let word = bitmap.split_whitespace().rev().nth(usize::from(KEY_POWER / 64));
    word.and_then(|word| u64::from_str_radix(word, 16).ok()).is_some_and(|word| word >> (KEY_POWER % 64) & 1 == 1)
}

fn is_press(event: &[u8; EVENT_SIZE]) -> bool {
    event[16..18] == EV_KEY.to_ne_bytes()
        && event[18..20] == KEY_POWER.to_ne_bytes()
        && event[20..] == 1_i32.to_ne_bytes()
}

#[cfg(test)]
mod tests {
    use super::has_power_key;

    #[test]
    fn the_acpi_button_has_the_key_and_a_mouse_does_not() {
        assert!(has_power_key("10000000000000 0\n"));
        assert!(has_power_key("8000 10000000000000 0\n"));
        assert!(!has_power_key("1f0000 0 0 0 0\n"));
        assert!(!has_power_key("0\n"));
    }
}

//! `machine.install`.

use super::values::{glob, line};
use crate::cursor::Cursor;
use crate::{DiskKind, DiskSelector, Install, InstallTarget, SizeMatcher};

pub(super) fn install(cursor: &Cursor) -> Install {
    let disk = cursor.get("disk");
    let path = Some(line(&disk)).filter(|path| !path.is_empty());
    if path.as_ref().is_some_and(|path| !path.starts_with("/dev/") || path.split('/').any(|part| part == "..")) {
        disk.error("expected a path beneath /dev, such as /dev/sda");
    }
    // Generated configs always name a disk, so a selector beside it is the user's word.
    let target = selector(&cursor.get("diskSelector")).map(Box::new).map(InstallTarget::Selector);
    Install { target: target.or(path.map(InstallTarget::Disk)), wipe: cursor.get("wipe").is_true() }
}

fn selector(cursor: &Cursor) -> Option<DiskSelector> {
    let kinds = [("ssd", DiskKind::Ssd), ("hdd", DiskKind::Hdd), ("nvme", DiskKind::Nvme), ("sd", DiskKind::Sd)];
    let kind = cursor.get("type").text();
    let size_error = "expected a size with an optional comparison, such as \">= 500GB\" or \"< 2TiB\"";
    let selector = DiskSelector {
        size: cursor.get("size").parse_with(|text| size_matcher(text).ok_or(size_error)),
        name: glob(&cursor.get("name")),
        model: glob(&cursor.get("model")),
        serial: glob(&cursor.get("serial")),
        modalias: glob(&cursor.get("modalias")),
        uuid: glob(&cursor.get("uuid")),
        wwid: glob(&cursor.get("wwid")),
        kind: kinds.into_iter().find(|(name, _)| Some(*name) == kind).map(|(_, kind)| kind),
        bus_path: glob(&cursor.get("busPath")),
    };
    if selector != DiskSelector::default() {
        return Some(selector);
    }
    // An unfilled template must not fall back to whichever disk `disk` names.
    if !cursor.map().is_empty() && cursor.entries().all(|(_, value)| !value.is_set()) {
        cursor.error("every field is empty; fill one in or remove the selector");
    }
    None
}

fn size_matcher(text: &str) -> Option<SizeMatcher> {
    let (comparison, size) = text.split_at(text.find(|c: char| c.is_ascii_digit())?);
    let size = bytes(size)?;
    let (min, max) = match comparison.trim() {
        "" | "==" => (size, size),
        ">=" => (size, u64::MAX),
        "<=" => (0, size),
        ">" => (size.checked_add(1)?, u64::MAX),
        "<" => (0, size.checked_sub(1)?),
        _ => return None,
    };
    Some(SizeMatcher { min, max })
}

/// `1.5TB` counts in thousands and `40GiB` in 1024s.
pub(super) fn bytes(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (base, prefix) = unit.strip_suffix('i').map_or((1000_u128, unit), |prefix| (1024, prefix));
    let (power, _) = (0..).zip(["", "k", "m", "g", "t", "p"]).find(|(_, known)| *known == prefix)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(base.pow(power))?;
    (scaled / 10_u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}

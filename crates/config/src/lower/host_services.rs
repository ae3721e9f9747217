//! `machine.features.hostDNS`, and `machine.time` or the `TimeSyncConfig` that replaces it.

use std::time::Duration;

use jiff::SignedDuration;

use super::Documents;
use super::values::distinct;
use crate::cursor::Cursor;
use crate::{HostDns, TimeSource, TimeSync};

pub(super) fn host_dns(cursor: &Cursor) -> HostDns {
    let enabled = cursor.get("enabled").is_true();
    let feature = |key| {
        let flag = cursor.get(key);
        if flag.is_true() && !enabled {
            flag.warn("has no effect unless `enabled` is true");
        }
        flag.is_true() && enabled
    };
    HostDns { enabled, serves_pods: feature("forwardKubeDNSToHost"), resolves_members: feature("resolveMemberNames") }
}

pub(super) fn time_sync(legacy: &Cursor, documents: &Documents) -> TimeSync {
    // A stored config that is at fault must not fall back to a server that its owner never named.
    let off = || TimeSync { disabled: true, ..TimeSync::default() };
    let old = legacy.alone(|legacy| {
        let sources = distinct(legacy.get("servers").list(Cursor::parse));
        Some(TimeSync { disabled: legacy.get("disabled").is_true(), sources, boot_timeout: boot_timeout(legacy) })
    });
    let old = old.unwrap_or_else(off);
    let Some(document) = documents.of_kind("TimeSyncConfig").next() else { return old };
    let new = document.alone(|document| {
        if old != TimeSync::default() {
            document.error("machine.time is set too; keep one");
        }
        let device = |item: &Cursor| match item.parse()? {
            TimeSource::Ntp { .. } => item.refuse("expected a PTP device, such as /dev/ptp0"),
            device => Some(device),
        };
        let sources = [document.get("ptp.devices").list(device), document.get("ntp.servers").list(Cursor::parse)];
        let disabled = document.get("enabled").boolean() == Some(false);
        Some(TimeSync { disabled, sources: distinct(sources.concat()), boot_timeout: boot_timeout(document) })
    });
    new.unwrap_or_else(off)
}

fn boot_timeout(parent: &Cursor) -> Option<Duration> {
    let timeout = parent.get("bootTimeout").parse_with(|text| {
        let duration = text.parse::<SignedDuration>().ok().and_then(|duration| Duration::try_from(duration).ok());
        duration.or((text == "0").then_some(Duration::ZERO)).ok_or("expected a duration, such as 2m0s")
    });
    timeout.filter(|timeout| !timeout.is_zero())
}

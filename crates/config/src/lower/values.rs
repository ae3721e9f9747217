//! Values that several parts of a config hold.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::cursor::Cursor;
use crate::{Glob, SubnetFilter};

pub(super) fn address(cursor: &Cursor) -> Option<IpAddr> {
    cursor.parse_with(|text| text.parse().map_err(|_| "expected an IP address"))
}

/// An address without a prefix length stands for itself alone.
pub(super) fn prefix(cursor: &Cursor) -> Option<IpNet> {
    cursor.parse_with(parse_prefix)
}

fn parse_prefix(text: &str) -> Result<IpNet, &'static str> {
    // The standard parser refuses leading zeros, which some tools read as octal.
    let parse = || match text.split_once('/') {
        Some((address, length)) => IpNet::new(address.parse().ok()?, length.parse().ok()?).ok(),
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
    };
    parse().ok_or("expected an IP address and a prefix length, such as 192.168.1.0/24")
}

pub(super) fn subnet_filter(items: &[Cursor]) -> SubnetFilter {
    let mut filter = SubnetFilter::default();
    for item in items {
        let Some(text) = item.required().text() else { continue };
        let (list, text) = match text.strip_prefix('!') {
            Some(text) => (&mut filter.exclude, text),
            None => (&mut filter.include, text),
        };
        list.extend(item.accept(parse_prefix(text)).map(|subnet| subnet.trunc()));
    }
    filter
}

/// In lower case, without a final dot.
pub(super) fn dns_name(cursor: &Cursor) -> Option<String> {
    cursor.parse_with(|text| {
        let name = text.strip_suffix('.').unwrap_or(text);
        let error = "expected a DNS name: labels of up to 63 letters, digits and inner hyphens, joined by dots";
        corten_pki::is_dns_name(name).then(|| name.to_ascii_lowercase()).ok_or(error)
    })
}

pub(super) fn glob(cursor: &Cursor) -> Option<Glob> {
    cursor.string().map(Glob)
}

/// Text for an argument, a variable or a name, where a line break or a NUL is never meant. It may be empty.
pub(super) fn line(cursor: &Cursor) -> String {
    let text = cursor.text().unwrap_or_default().trim_end_matches('\n');
    if text.contains(|c: char| c.is_control() && c != '\t') {
        cursor.error("expected one line, without control characters");
    }
    text.to_owned()
}

/// Patches append to lists, so the same item often arrives twice.
pub(super) fn distinct<T: Clone + Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = std::collections::BTreeSet::new();
    items.into_iter().filter(|item| seen.insert(item.clone())).collect()
}

/// Without doubled or final slashes.
pub(super) fn absolute_path(cursor: &Cursor) -> Option<String> {
    cursor.parse_with(|text| {
        let parts: Vec<_> = text.split('/').filter(|part| !["", "."].contains(part)).collect();
        let is_plain = text.starts_with('/') && !parts.contains(&"..") && !text.contains(char::is_control);
        is_plain.then(|| format!("/{}", parts.join("/"))).ok_or("expected an absolute path without `..`")
    })
}

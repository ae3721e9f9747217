//! The kernel, devices and the environment.

use std::collections::BTreeMap;
use std::time::Duration;

use corten_pki::Secret;
use jiff::SignedDuration;
use url::Url;

use super::values::line;
use super::{Documents, args, files, logging};
use crate::cursor::Cursor;
use crate::{Host, MAX_KERNEL_ARGUMENTS_BYTES, Module, Watchdog};

pub(super) fn host(machine: &Cursor, documents: &Documents) -> Host {
    let sysfs = |(name, value): (&str, Cursor)| {
        value.alone(|value| kernel_setting(name, value, "kernel.mm.transparent_hugepage.enabled"))
    };
    Host {
        files: files::files(&machine.get("files")),
        env: machine.get("env").entries().filter_map(|(name, value)| value.alone(|it| variable(name, it))).collect(),
        sysfs: machine.get("sysfs").entries().filter_map(sysfs).collect(),
        modules: modules(&machine.get("kernel.modules")),
        udev_rules: machine.get("udev.rules").each_alone(udev_rule).concat(),
        kernel_arguments: machine.get("install.extraKernelArgs").alone(kernel_arguments).unwrap_or_default(),
        watchdog: documents.of_kind("WatchdogTimerConfig").find_map(|document| document.alone(watchdog)),
    }
}

/// As in sysctl.d(5), the first separator in a name is the one that separates, and the other stands for a dot.
pub(super) fn kernel_setting(name: &str, value: &Cursor, example: &str) -> Option<(String, String)> {
    let path = match name.chars().find(|c| "./".contains(*c)) {
        Some('.') => name.split('.').map(|part| part.replace('/', ".")).collect::<Vec<_>>().join("/"),
        _ => name.to_owned(),
    };
    let is_part = |part: &str| !["", ".", ".."].contains(&part) && part.chars().all(|c| c.is_ascii_graphic());
    if !path.contains('/') || !path.split('/').all(is_part) {
        return value.refuse(format_args!("expected a kernel parameter as the key, such as {example}"));
    }
    Some((path, line(value)))
}

fn variable(name: &str, value: &Cursor) -> Option<(String, Secret)> {
    let is_proxy = |text: &str| {
        let url = Url::parse(&if text.contains("://") { text.to_owned() } else { format!("http://{text}") });
        url.is_ok_and(|url| url.has_host() && ["http", "https", "socks5", "socks5h"].contains(&url.scheme()))
    };
    if name == "PATH" {
        value.warn("has no effect: services find their programs in the image");
        return None;
    }
    if ["http_proxy", "https_proxy"].contains(&name.to_ascii_lowercase().as_str()) && !value.text().is_none_or(is_proxy)
    {
        return value.refuse("expected a proxy's URL, such as http://proxy.example.com:3128");
    }
    Some(args::variable(name, value))
}

fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

fn modules(cursor: &Cursor) -> Vec<Module> {
    let mut modules = Vec::<Module>::new();
    for module in cursor.each_alone(module) {
        match modules.iter_mut().find(|earlier| earlier.name == module.name) {
            Some(earlier) => earlier.parameters.extend(module.parameters),
            None => modules.push(module),
        }
    }
    modules
}

fn module(item: &Cursor) -> Option<Module> {
    let mut parameters = BTreeMap::new();
    for given in item.get("parameters").items() {
        for word in given.text().unwrap_or_default().split_whitespace() {
            let (name, value) = word.split_once('=').unwrap_or((word, "1"));
            let value = value.strip_prefix('"').and_then(|value| value.strip_suffix('"')).unwrap_or(value);
            if !is_identifier(name) || !value.chars().all(|c| c.is_ascii_graphic() && !"\\\"".contains(c)) {
                given.error("expected NAME=VALUE, without spaces or backslashes in the value");
            }
            parameters.insert(name.replace('-', "_"), value.to_owned());
        }
    }
    let name = item.get("name").required().parse_with(|name| {
        is_identifier(name).then(|| name.replace('-', "_")).ok_or("expected a module's name, such as nbd")
    });
    Some(Module { name: name?, parameters })
}

/// An item is one rule, over however many lines.
fn udev_rule(item: &Cursor) -> Option<String> {
    let lines = item.text()?.lines().map(|line| line.trim().trim_end_matches('\\'));
    let lines: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    Some(lines.join(" ") + "\n")
}

fn kernel_arguments(cursor: &Cursor) -> Option<String> {
    let mut items = Vec::new();
    for item in cursor.items() {
        let text = item.text().unwrap_or_default();
        if !text.chars().all(|c| c.is_ascii_graphic() || c.is_ascii_whitespace()) || text.matches('"').count() % 2 == 1
        {
            item.error("expected ASCII, with quotes in pairs");
        }
        let words: Vec<_> = text.split_whitespace().filter(|word| is_for_the_kernel(&item, word)).collect();
        // Of two values the last counts, so it is the earlier copy that goes.
        items.retain(|earlier| *earlier != words);
        items.push(words);
    }
    let arguments = items.concat().join(" ");
    if arguments.len() > MAX_KERNEL_ARGUMENTS_BYTES {
        return cursor.refuse(format_args!("together they are longer than {MAX_KERNEL_ARGUMENTS_BYTES} bytes"));
    }
    Some(arguments)
}

fn is_for_the_kernel(item: &Cursor, word: &str) -> bool {
    let (name, value) = word.split_once('=').unwrap_or((word, ""));
    match name {
        logging::KERNEL_LOG_ARGUMENT | logging::EVENT_SINK_ARGUMENT => {}
        "--" | "corten.root" | "corten.trial" => item.error(args::MANAGED),
        "panic" if value.parse().unwrap_or(0) == 0 => {
            item.error("a node must reboot after a panic; give it some seconds")
        }
        _ if name.starts_with('-') => item.warn("has no effect: the image's own arguments cannot be removed"),
        _ if name.starts_with("talos.") => item.warn("has no effect: only Talos reads this argument"),
        _ => return true,
    }
    false
}

fn watchdog(document: &Cursor) -> Option<Watchdog> {
    let number = document.get("device").required().parse_with(|path| {
        let number = path.strip_prefix("/dev/watchdog").and_then(|number| format!("0{number}").parse().ok());
        number.ok_or("expected a device such as /dev/watchdog0")
    });
    // init feeds it every 5 seconds.
    let allowed = Duration::from_secs(10)..=Duration::from_hours(24);
    let timeout = document.get("timeout").parse_with(|text| {
        let timeout = text.parse::<SignedDuration>().ok().and_then(|it| Duration::try_from(it).ok());
        timeout.filter(|timeout| allowed.contains(timeout)).ok_or("expected a duration from 10s to 24h")
    });
    Some(Watchdog { number: number?, timeout: timeout.unwrap_or(Duration::from_mins(1)) })
}

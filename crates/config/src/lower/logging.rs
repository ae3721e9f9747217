//! `debug`, `machine.logging`, `KmsgLogConfig` and `EventSinkConfig`.

use std::collections::BTreeMap;

use url::Url;

use super::Documents;
use super::values::distinct;
use crate::cursor::Cursor;
use crate::{LogDestination, Logging, Transport};

/// Talos configs from before the two documents say the same in kernel arguments.
pub(super) const KERNEL_LOG_ARGUMENT: &str = "talos.logging.kernel";
pub(super) const EVENT_SINK_ARGUMENT: &str = "talos.events.sink";

pub(super) fn logging(main: &Cursor, documents: &Documents) -> Logging {
    let services = main.get("machine.logging.destinations").each_alone(|item| {
        let tags = item.get("extraTags");
        let tags = tags.entries().map(|(name, value)| (name.to_owned(), value.string().unwrap_or_default())).collect();
        Some(LogDestination { tags, ..item.get("endpoint").required().parse_with(destination)? })
    });
    let arguments = main.get("machine.install.extraKernelArgs");
    let mut kernel = arguments.each_alone(|item| item.accept(destination(argument(item, KERNEL_LOG_ARGUMENT)?)));
    for document in documents.of_kind("KmsgLogConfig") {
        kernel.extend(document.get("url").alone(|url| url.required().parse_with(destination)));
    }
    let mut sinks = arguments.each_alone(|item| item.accept(event_sink(argument(item, EVENT_SINK_ARGUMENT)?)));
    for document in documents.of_kind("EventSinkConfig") {
        sinks.extend(document.get("endpoint").alone(|endpoint| endpoint.required().parse_with(event_sink)));
    }
    let debug = main.get("debug").is_true();
    Logging { debug, services: distinct(services), kernel: distinct(kernel), event_sink: sinks.pop() }
}

fn argument<'a>(item: &Cursor<'a>, name: &str) -> Option<&'a str> {
    item.text()?.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn destination(text: &str) -> Result<LogDestination, &'static str> {
    let read = || {
        let url = Url::parse(text).ok()?;
        let transport = match url.scheme() {
            "tcp" => Transport::Tcp,
            "udp" => Transport::Udp,
            _ => return None,
        };
        let address = format!("{}:{}", url.host_str()?, url.port().filter(|port| *port != 0)?);
        Some(LogDestination { transport, address, tags: BTreeMap::new() })
    };
    read().ok_or("expected tcp://HOST:PORT or udp://HOST:PORT")
}

fn event_sink(text: &str) -> Result<String, &'static str> {
    destination(&format!("tcp://{text}")).map(|sink| sink.address).map_err(|_| "expected HOST:PORT")
}

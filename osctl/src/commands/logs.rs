//! `osctl logs` and `osctl dmesg`

use anyhow::Result;
use corten_api::common::Data;
use corten_api::machine::{DmesgRequest, LogsRequest};
use tonic::Streaming;

use crate::connection::{Node, Options, on_each};
use crate::{error, output, progress};

/// A line that grows past this is printed in parts.
const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct LogsArgs {
    /// The service, as `osctl service` lists it
    id: String,
    /// Keep printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Start with only this many of the latest lines; -1 for all
    #[arg(long, default_value_t = -1, allow_negative_numbers = true, value_name = "LINES")]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..))]
    tail: i32,
}

#[derive(clap::Args)]
pub struct DmesgArgs {
    /// Keep printing new records
    #[arg(short, long)]
    follow: bool,
    /// Skip the records that are already there
    #[arg(long, requires = "follow")]
    tail: bool,
}

pub async fn logs(options: &Options, args: LogsArgs) -> Result<()> {
    let request = LogsRequest {
        namespace: "system".into(),
        id: args.id,
        follow: args.follow,
        tail_lines: args.tail,
        ..Default::default()
    };
    let open = async |node: &Node| Ok(node.connect().await?.machine().logs(request.clone()).await?.into_inner());
    print_streams(&options.nodes()?, args.follow, Chunks::AnyBytes, open).await
}

pub async fn dmesg(options: &Options, args: DmesgArgs) -> Result<()> {
    let request = DmesgRequest { follow: args.follow, tail: args.tail };
    let open = async |node: &Node| Ok(node.connect().await?.machine().dmesg(request).await?.into_inner());
    print_streams(&options.nodes()?, args.follow, Chunks::Records, open).await
}

/// What a message of the stream holds.
#[derive(Clone, Copy, PartialEq)]
enum Chunks {
    AnyBytes,
    /// Whole lines, with or without the last line feed.
    Records,
}

async fn print_streams(
    nodes: &[Node],
    follow: bool,
    chunks: Chunks,
    open: impl AsyncFn(&Node) -> Result<Streaming<Data>>,
) -> Result<()> {
    let outcome = on_each(nodes, async |node| {
        let prefix = if nodes.len() > 1 { format!("{}: ", node.name) } else { String::new() };
        let mut lines = Lines { prefix, pending: Vec::new() };
        let copy = async {
            let mut stream = open(node).await?;
            while let Some(data) = stream.message().await? {
                output::print(&lines.push(&data.bytes, chunks == Chunks::Records))?;
            }
            Ok(())
        };
        let outcome = copy.await;
        output::print(&lines.push(&[], true))?;
        // The other nodes may go on for ever, so the summary at the end is not enough.
        if let (Err(failure), true) = (&outcome, follow && nodes.len() > 1) {
            progress::note(&format!("{}: {}", node.name, error::describe(failure)));
        }
        outcome
    });
    outcome.await.1
}

/// Holds back a partial line, so that nodes never interleave within a line or a character.
struct Lines {
    prefix: String,
    pending: Vec<u8>,
}

impl Lines {
    fn push(&mut self, bytes: &[u8], flush: bool) -> String {
        self.pending.extend_from_slice(bytes);
        let whole = self.pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |index| index + 1);
        let end = if flush || self.pending.len() - whole > MAX_LINE_BYTES { self.pending.len() } else { whole };
        let text = String::from_utf8_lossy(&self.pending[..end]);
        let text = text.lines().flat_map(|line| [&self.prefix, line, "\n"]).collect();
        self.pending.drain(..end);
        text
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn where_chunks_end_does_not_change_the_lines() {
        let log = "één\r\n\ntwo\nlast".as_bytes();
        for size in 1..=log.len() {
            let mut lines = super::Lines { prefix: "n: ".into(), pending: Vec::new() };
            let text: String = log.chunks(size).map(|chunk| lines.push(chunk, false)).collect();
            assert_eq!(text + &lines.push(&[], true), "n: één\nn: \nn: two\nn: last\n");
        }
    }
}

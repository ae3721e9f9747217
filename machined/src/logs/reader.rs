//! Reading a log from its start or its last lines, and following it.

use std::io;
use std::os::unix::fs::FileExt;

use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::writer::Index;

/// Several of the longest line.
const CHUNK_BYTES: u64 = 128 * 1024;

pub struct LogReader {
    index: watch::Receiver<Index>,
    position: u64,
    /// Without it the reader follows. With it, even a log that grows fast has an end.
    limit: Option<u64>,
}

/// The stored bytes from `from` to `to`, which may span segments.
fn read(index: &Index, from: u64, to: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut start = index.start();
    for segment in &index.segments {
        let (first, last) = (from.max(start), to.min(start + segment.len));
        if first < last {
            let filled = bytes.len();
            bytes.resize(filled + usize::try_from(last - first).map_err(io::Error::other)?, 0);
            segment.file.read_exact_at(&mut bytes[filled..], first - start)?;
        }
        start += segment.len;
    }
    Ok(bytes)
}

fn start_of_last_lines(index: &Index, lines: usize) -> io::Result<u64> {
    // The log ends with a line break, so the wanted lines begin after one more than their number.
    let mut breaks_to_pass = lines;
    let mut to = index.end;
    while to > index.start() {
        let from = (to - CHUNK_BYTES).max(index.start());
        for (offset, _) in read(index, from, to)?.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            if breaks_to_pass == 0 {
                return Ok(from + offset as u64 + 1);
            }
            breaks_to_pass -= 1;
        }
        to = from;
    }
    Ok(to)
}

fn without_stamps(stored: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(stored.len());
    for line in stored.split_inclusive(|byte| *byte == b'\n') {
        if let Some(space) = line.iter().position(|byte| *byte == b' ') {
            text.extend_from_slice(&line[space + 1..]);
        }
    }
    text
}

impl LogReader {
    pub(super) fn new(index: watch::Receiver<Index>) -> Self {
        let (position, end) = {
            let index = index.borrow();
            (index.start(), index.end)
        };
        Self { index, position, limit: Some(end) }
    }

    pub(super) fn following(index: watch::Receiver<Index>, position: u64) -> Self {
        Self { index, position, limit: None }
    }

    pub fn follow(&mut self) {
        self.limit = None;
    }

    pub async fn skip_to_last(&mut self, lines: usize) -> io::Result<()> {
        let index = self.index.borrow().clone();
        self.limit = self.limit.map(|_| index.end);
        self.position = spawn_blocking(move || start_of_last_lines(&index, lines)).await??;
        Ok(())
    }

    /// Some whole lines, or `None` at the end.
    pub async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.next_stamped().await?.map(|stored| without_stamps(&stored)))
    }

    /// Like [`Self::next`], with each line as it is stored.
    pub(super) async fn next_stamped(&mut self) -> io::Result<Option<Vec<u8>>> {
        let position = self.position;
        if self.limit.is_some_and(|limit| position >= limit) {
            return Ok(None);
        }
        let Ok(index) = self.index.wait_for(|index| index.end > position).await.map(|index| index.clone()) else {
            return Ok(None);
        };
        if position < index.start() {
            self.position = index.start();
            let now = jiff::Timestamp::now().as_microsecond();
            return Ok(Some(
                format!("{now} [the log was rotated faster than it was read; lines are missing here]\n").into(),
            ));
        }
        let to = (position + CHUNK_BYTES).min(self.limit.unwrap_or(index.end));
        let mut stored = spawn_blocking(move || read(&index, position, to)).await??;
        // Only damage, such as the zeros that a power cut leaves, makes a chunk with no line break.
        stored.truncate(stored.iter().rposition(|byte| *byte == b'\n').map_or(stored.len(), |at| at + 1));
        self.position += stored.len() as u64;
        Ok(Some(stored))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use proptest::prelude::*;

    use super::super::writer::{MAX_LINE_BYTES, Writer};
    use super::*;

    async fn everything(mut reader: LogReader) -> String {
        let mut text = Vec::new();
        while let Some(chunk) = reader.next().await.unwrap() {
            text.extend(chunk);
        }
        String::from_utf8(text).unwrap()
    }

    fn add(writer: &mut Writer, text: &str) {
        writer.append(text.as_bytes(), SystemTime::now()).unwrap();
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn lines_survive_any_chunking_and_reopening(pieces in prop::collection::vec("[a \n]{0,30}", 0..20), tail in 0..8usize) {
            let folder = tempfile::tempdir().unwrap();
            for piece in &pieces {
                add(&mut Writer::open(folder.path(), "x").unwrap(), piece);
            }
            let all = pieces.concat();
            let lines: Vec<&str> = all.split_inclusive('\n').filter(|line| line.ends_with('\n')).collect();
            let writer = Writer::open(folder.path(), "x").unwrap();
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
                assert_eq!(everything(LogReader::new(writer.subscribe())).await, lines.concat());
                let mut reader = LogReader::new(writer.subscribe());
                reader.skip_to_last(tail).await.unwrap();
                assert_eq!(everything(reader).await, lines[lines.len().saturating_sub(tail)..].concat());
            });
        }
    }

    #[tokio::test]
    async fn a_flood_keeps_the_newest_lines_within_the_bound() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::at(folder.path().join("x.log"), 1000).unwrap();
        (0..1000).for_each(|number| add(&mut writer, &format!("line {number}\n")));
        let used: u64 =
            std::fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!((1000..2100).contains(&used), "{used}");
        assert!(everything(LogReader::new(writer.subscribe())).await.ends_with("line 998\nline 999\n"));
    }

    #[tokio::test]
    async fn an_endless_line_is_split_and_nothing_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::open(folder.path(), "x").unwrap();
        add(&mut writer, &format!("{}\n", "a".repeat(100_000)));
        let text = everything(LogReader::new(writer.subscribe())).await;
        assert!(text.lines().all(|line| line.len() <= MAX_LINE_BYTES));
        assert_eq!(text.replace('\n', "").len(), 100_000);
    }

    #[tokio::test]
    async fn a_follower_keeps_its_place_when_the_log_moves_behind_an_earlier_boot() {
        let (memory, disk) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        add(&mut Writer::open(disk.path(), "x").unwrap(), "earlier boot, cut of");
        let mut writer = Writer::open(memory.path(), "x").unwrap();
        add(&mut writer, "one\n");
        let mut follower = LogReader::new(writer.subscribe());
        follower.follow();
        assert_eq!(follower.next().await.unwrap().unwrap(), b"one\n");

        add(&mut writer, "two\nthr");
        writer.move_to(disk.path()).unwrap();
        add(&mut writer, "ee\n");

        assert_eq!(follower.next().await.unwrap().unwrap(), b"two\nthree\n");
        assert_eq!(everything(LogReader::new(writer.subscribe())).await, "earlier boot, cut of\none\ntwo\nthree\n");
    }
}

//! A log on disk: `NAME.log` and the one before it, `NAME.old`.
//!
//! Each line is the time of arrival in microseconds since 1970, a space and the text.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use tokio::sync::watch;

pub const SUFFIX: &str = ".log";
/// A longer line is split.
pub const MAX_LINE_BYTES: usize = 16 * 1024;
const SEGMENT_BYTES: u64 = 4 * 1024 * 1024;
/// Far from 0, so that the lines of earlier boots can be put in front of a reader's position.
const FIRST_POSITION: u64 = 1 << 40;

#[derive(Clone)]
pub struct Segment {
    pub file: Arc<File>,
    /// The bytes that hold whole lines.
    pub len: u64,
}

/// What readers see. A position counts bytes, and keeps its meaning through rotations and moves.
#[derive(Clone)]
pub struct Index {
    /// Oldest first.
    pub segments: Vec<Segment>,
    pub end: u64,
}

impl Index {
    pub fn start(&self) -> u64 {
        self.end - self.segments.iter().map(|segment| segment.len).sum::<u64>()
    }
}

pub struct Writer {
    path: PathBuf,
    older: Option<Segment>,
    current: Segment,
    /// The bytes of a line that has begun but not ended. They follow `current.len` in the file.
    unfinished: usize,
    end: u64,
    segment_bytes: u64,
    index: watch::Sender<Index>,
}

fn open_for_writing(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// The file's whole lines, and how many bytes follow them.
fn measure(file: File) -> io::Result<(Segment, usize)> {
    let size = file.metadata()?.len();
    let mut tail = vec![0; usize::try_from(size).unwrap_or(usize::MAX).min(MAX_LINE_BYTES + 1)];
    let tail_start = size - tail.len() as u64;
    file.read_exact_at(&mut tail, tail_start)?;
    let unfinished = tail.iter().rev().take_while(|byte| **byte != b'\n').count();
    Ok((Segment { file: Arc::new(file), len: size - unfinished as u64 }, unfinished))
}

impl Writer {
    pub fn open(folder: &Path, name: &str) -> io::Result<Self> {
        Self::at(folder.join(format!("{name}{SUFFIX}")), SEGMENT_BYTES)
    }

    pub(super) fn at(path: PathBuf, segment_bytes: u64) -> io::Result<Self> {
        let older = File::open(path.with_extension("old")).and_then(measure).ok().map(|(segment, _)| segment);
        let (current, unfinished) = measure(open_for_writing(&path)?)?;
        let index = watch::Sender::new(Index { segments: Vec::new(), end: FIRST_POSITION });
        let writer = Self { path, older, current, unfinished, end: FIRST_POSITION, segment_bytes, index };
        writer.publish();
        Ok(writer)
    }

    pub fn subscribe(&self) -> watch::Receiver<Index> {
        self.index.subscribe()
    }

    fn publish(&self) {
        let segments = self.older.iter().chain([&self.current]).cloned().collect();
        self.index.send_replace(Index { segments, end: self.end });
    }

    /// Adds a piece of a stream, which may begin or end within a line.
    pub fn append(&mut self, mut output: &[u8], now: SystemTime) -> io::Result<()> {
        let stamp = format!("{} ", now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros());
        let mut stored = Vec::with_capacity(output.len() * 5 / 4);
        let mut line_bytes = self.unfinished;
        while !output.is_empty() {
            if line_bytes == 0 {
                stored.extend_from_slice(stamp.as_bytes());
                line_bytes = stamp.len();
            }
            let room = MAX_LINE_BYTES.saturating_sub(line_bytes);
            let text = output.iter().take(room).take_while(|byte| **byte != b'\n').count();
            stored.extend_from_slice(&output[..text]);
            line_bytes += text;
            output = &output[text..];
            if !output.is_empty() {
                output = output.strip_prefix(b"\n").unwrap_or(output);
                stored.push(b'\n');
                line_bytes = 0;
            }
        }
        self.write(&stored)
    }

    /// Adds text that stands alone, whatever the stream was in the middle of.
    pub fn append_record(&mut self, text: &str, now: SystemTime) -> io::Result<()> {
        self.end_line()?;
        self.append(format!("{text}\n").as_bytes(), now)
    }

    fn end_line(&mut self) -> io::Result<()> {
        if self.unfinished > 0 { self.write(b"\n") } else { Ok(()) }
    }

    fn write(&mut self, stored: &[u8]) -> io::Result<()> {
        let whole = stored.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        let (lines, beginning) = stored.split_at(whole);
        let result = self.write_lines(lines).and_then(|()| self.extend(beginning));
        if result.is_err() {
            // The disk is full or failing. What did get there would garble the next line.
            self.unfinished = 0;
            let _ = self.current.file.set_len(self.current.len);
        }
        result
    }

    fn extend(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.current.file.write_all_at(bytes, self.current.len + self.unfinished as u64)?;
        self.unfinished += bytes.len();
        Ok(())
    }

    fn write_lines(&mut self, lines: &[u8]) -> io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        self.extend(lines)?;
        let added = std::mem::take(&mut self.unfinished) as u64;
        self.current.len += added;
        self.end += added;
        let rotated = if self.current.len >= self.segment_bytes { self.rotate() } else { Ok(()) };
        self.publish();
        rotated
    }

    fn rotate(&mut self) -> io::Result<()> {
        match fs::rename(&self.path, self.path.with_extension("old")) {
            // An earlier try got as far as this.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result?,
        }
        let fresh = Segment { file: Arc::new(open_for_writing(&self.path)?), len: 0 };
        self.older = Some(std::mem::replace(&mut self.current, fresh));
        Ok(())
    }

    /// Adds every line to the log of the same name in `folder`, and goes on there.
    pub fn move_to(&mut self, folder: &Path) -> io::Result<()> {
        let path = folder.join(self.path.file_name().unwrap_or_default());
        if path == self.path {
            return Ok(());
        }
        let mut moved = Self::at(path, self.segment_bytes)?;
        moved.end_line()?;
        for source in [self.path.with_extension("old"), self.path.clone()].iter().filter(|source| source.exists()) {
            io::copy(&mut File::open(source)?, &mut moved)?;
        }
        let _ = fs::remove_file(self.path.with_extension("old"));
        let _ = fs::remove_file(&self.path);
        self.go_on_as(moved);
        Ok(())
    }

    /// Goes on in `folder`, without the lines so far.
    pub fn start_over_in(&mut self, folder: &Path) -> io::Result<()> {
        self.go_on_as(Self::at(folder.join(self.path.file_name().unwrap_or_default()), self.segment_bytes)?);
        Ok(())
    }

    fn go_on_as(&mut self, other: Self) {
        (self.path, self.older, self.current, self.unfinished) =
            (other.path, other.older, other.current, other.unfinished);
        self.publish();
    }
}

/// Takes bytes that are in the stored form already.
impl Write for Writer {
    fn write(&mut self, stored: &[u8]) -> io::Result<usize> {
        Writer::write(self, stored).map(|()| stored.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

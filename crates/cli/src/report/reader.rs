//! Reads a trace one record at a time, as far as it is whole.

use std::io::{self, ErrorKind, Read};

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::format::{Event, MAGIC, PREAMBLE_BYTES, PREFIX_BYTES, Process, Record, VERSION};

/// How a trace ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The process reached a normal exit, and every record is whole.
    Exited,
    /// Every record is whole, but there is no exit: the process was killed, or still runs.
    Unfinished,
    /// The file ends inside a record.
    CutShort,
    /// A record is malformed, and the rest of the file was not read.
    Damaged,
    /// The trace has more blocks or devices than the analysis keeps, and the rest was not read.
    OverLimit,
}

/// An event, with its time and its thread.
pub struct Timed {
    pub time: u64,
    pub thread: u32,
    pub event: Event,
}

/// The position in one trace. Damage ends the reading, and is not an error.
pub struct Reader<R> {
    input: R,
    body: Vec<u8>,
    /// The trace's first record, or the default if the file ends before that.
    pub process: Process,
    /// The end of the last whole record.
    pub offset: u64,
    /// The latest time of any record so far, which never falls even in a damaged trace.
    pub time: u64,
    /// The number of records that only a later release understands.
    pub skipped: u64,
    /// How the trace ends. This is final once [`Self::read`] has given `None`.
    pub ending: Ending,
}

impl<R: Read> Reader<R> {
    /// Reads up to the end of the process record. Fails if `input` is no trace, or has a version that
    /// this release cannot read.
    pub fn new(mut input: R) -> Result<Reader<R>> {
        let mut preamble = [0; PREAMBLE_BYTES];
        let length = fill(&mut input, &mut preamble)?;
        let (magic, version) = preamble.split_at(MAGIC.len());
        let seen = length.min(MAGIC.len());
        ensure!(magic[..seen] == MAGIC[..seen], "not a gpumem trace");
        let mut reader = Reader {
            input,
            body: Vec::new(),
            process: Process::default(),
            offset: length as u64,
            time: 0,
            skipped: 0,
            ending: Ending::CutShort,
        };
        if length < PREAMBLE_BYTES {
            return Ok(reader);
        }
        let version = u32::from_le_bytes(version.try_into()?);
        ensure!(
            (1..=VERSION).contains(&version),
            "the trace has format version {version}, and this gpumem reads version {VERSION}; use the release that wrote it"
        );
        reader.ending = Ending::Unfinished;
        match reader.next_record()? {
            Some(Record::Process(process)) => reader.process = process,
            Some(_) => bail!("the trace does not begin with a process record"),
            None => {}
        }
        Ok(reader)
    }

    /// Gives the next record and moves `time` on to it, or gives `None` at the end of what is whole.
    pub fn read(&mut self) -> io::Result<Option<Record>> {
        let record = self.next_record()?;
        match record {
            // Reading goes on after the exit, because destructors may still free memory.
            Some(Record::Exit { .. }) => self.ending = Ending::Exited,
            Some(Record::Process(_)) => return self.stop(Ending::Damaged),
            _ => {}
        }
        if let Some(
            Record::Event { time, .. }
            | Record::Exit { time }
            | Record::OutOfMemory { time, .. }
            | Record::Gap { time, .. }
            | Record::Reading { time, .. }
            | Record::Launches { time, .. },
        ) = record
        {
            self.time = self.time.max(time);
        }
        Ok(record)
    }

    fn next_record(&mut self) -> io::Result<Option<Record>> {
        while matches!(self.ending, Ending::Unfinished | Ending::Exited) {
            let mut prefix = [0; PREFIX_BYTES];
            match fill(&mut self.input, &mut prefix)? {
                0 => break,
                PREFIX_BYTES => {}
                _ => return self.stop(Ending::CutShort),
            }
            let length = usize::from(u16::from_le_bytes([prefix[0], prefix[1]]));
            let kind = u16::from_le_bytes([prefix[2], prefix[3]]);
            let Some(body_length) = length.checked_sub(PREFIX_BYTES) else {
                return self.stop(Ending::Damaged);
            };
            self.body.resize(body_length, 0);
            if fill(&mut self.input, &mut self.body)? < body_length {
                return self.stop(Ending::CutShort);
            }
            let Ok(record) = Record::decode(kind, &self.body) else {
                return self.stop(Ending::Damaged);
            };
            self.offset += length as u64;
            if record.is_some() {
                return Ok(record);
            }
            self.skipped += 1;
        }
        Ok(None)
    }

    fn stop(&mut self, ending: Ending) -> io::Result<Option<Record>> {
        self.ending = ending;
        Ok(None)
    }
}

/// Reads until `buffer` is full or the input ends, and gives the number of bytes read.
fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match input.read(&mut buffer[length..]) {
            Ok(0) => break,
            Ok(count) => length += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(length)
}

/// Names a process by its rank, or else by its pid.
pub fn label(process: &Process) -> String {
    match process.rank {
        Some(rank) => format!("rank {rank}"),
        None => format!("pid {}", process.pid),
    }
}

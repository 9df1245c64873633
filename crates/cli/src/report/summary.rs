//! What is known about one trace once it has been read. This is also the shape of `--json`.

use std::io::{self, Read};

use serde::Serialize;

use super::analysis::{Analysis, Figures, MAX_BLOCKS, MAX_DEVICES};
use super::perfetto::Track;
use super::reader::{Ending, Reader};
use crate::format::Process;
use crate::text;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub file: String,
    pub program: String,
    pub host: String,
    pub pid: u32,
    pub rank: Option<u32>,
    pub visible_devices: String,
    pub gpumem_version: String,
    pub duration_ns: u64,
    pub ending: Ending,
    pub bytes_read: u64,
    pub skipped_records: u64,
    /// Known only for a process that reached its exit.
    pub leaked_bytes: Option<u64>,
    #[serde(flatten)]
    pub figures: Figures,
    /// Tells the process from the report's others.
    #[serde(skip)]
    pub label: String,
}

pub fn label(process: &Process) -> String {
    match process.rank {
        Some(rank) => format!("rank {rank}"),
        None => format!("pid {}", process.pid),
    }
}

impl Summary {
    /// An error is the reader's; one in writing stays with `track`'s export.
    pub fn read(
        file: String,
        mut reader: Reader<impl Read>,
        mut track: Option<Track>,
    ) -> io::Result<Summary> {
        let mut analysis = Analysis::default();
        while let Some(timed) = reader.next_event()? {
            if !analysis.has_room_for(&timed.event) {
                reader.ending = Ending::OverLimit;
                break;
            }
            analysis.add(&timed, |device, level| {
                if let Some(track) = &mut track {
                    track.level(timed.time, device, level);
                }
            });
            if let Some(track) = &mut track {
                track.call(&timed);
            }
        }
        if let Some(track) = track {
            track.finish(reader.time);
        }
        let figures = analysis.finish(reader.time);
        let unfreed = figures
            .devices
            .iter()
            .map(|device| device.unfreed_bytes)
            .sum();
        Ok(Summary {
            file,
            label: label(&reader.process),
            program: reader.process.program,
            host: reader.process.host,
            pid: reader.process.pid,
            rank: reader.process.rank,
            visible_devices: reader.process.visible_devices,
            gpumem_version: reader.process.version,
            duration_ns: reader.time,
            ending: reader.ending,
            bytes_read: reader.offset,
            skipped_records: reader.skipped,
            leaked_bytes: (reader.ending == Ending::Exited).then_some(unfreed),
            figures,
        })
    }

    /// What a reader must know before trusting the figures.
    pub fn notes(&self) -> Vec<String> {
        let so_far = "its unfreed memory need not be a leak";
        let ending = match self.ending {
            Ending::Exited => None,
            Ending::Unfinished => Some(format!(
                "has no exit record: the process was killed or still runs, or tracing stopped; {so_far}"
            )),
            Ending::CutShort => Some(format!(
                "is cut short, and was read up to its last whole record; {so_far}"
            )),
            Ending::Damaged => Some(format!(
                "is damaged, and was read up to byte {}; {so_far}",
                text::count(self.bytes_read)
            )),
            Ending::OverLimit => Some(format!(
                "has more than {} blocks at once or {MAX_DEVICES} devices, and was read only up to there",
                text::count(MAX_BLOCKS as u64)
            )),
        };
        let skipped = (self.skipped_records > 0).then(|| {
            format!(
                "has {} that only a later gpumem can read",
                text::counted(self.skipped_records, "record")
            )
        });
        let notes = ending.into_iter().chain(skipped);
        notes.map(|note| format!("{} {note}.", self.file)).collect()
    }
}

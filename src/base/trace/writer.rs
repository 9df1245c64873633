//! One process's trace file: finding a name of its own, and appending whole records.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use rustix::io::Errno;

use crate::base::process::{PrivateFd, max_file_bytes};
use crate::base::{config, logging};
use gpumem_trace_format::{Process, Record, encode_preamble};

/// Processes of different nodes or containers can share a rank and a pid.
const NAMES_TO_TRY: u32 = 1000;

pub struct Writer {
    fd: PrivateFd,
    path: PathBuf,
    /// What `ulimit -f` still allows.
    room: u64,
    pending: Vec<u8>,
}

impl Writer {
    pub fn create(requested: &Path, started: Instant) -> Result<Writer, String> {
        let process = this_process(started);
        let (file, path) = create_file(requested, &process)
            .map_err(|error| format!("cannot create {}: {error}", requested.display()))?;
        let mut writer = Writer {
            fd: PrivateFd::new(file.into()),
            path,
            room: max_file_bytes(),
            pending: Vec::new(),
        };
        encode_preamble(&mut writer.pending);
        writer.push(&Record::Process(process));
        Ok(writer)
    }

    pub fn push(&mut self, record: &Record) {
        record.encode(&mut self.pending);
    }

    /// Writes the records that were pushed, with one system call.
    pub fn flush(&mut self) -> Result<(), String> {
        let written = self.write_pending();
        self.pending.clear();
        let path = self.path.display();
        written.map_err(|errno| format!("cannot write {path}: {}", io::Error::from(errno)))
    }

    fn write_pending(&mut self) -> Result<(), Errno> {
        let mut rest = &self.pending[..];
        self.room = self
            .room
            .checked_sub(rest.len() as u64)
            .ok_or(Errno::FBIG)?;
        while !rest.is_empty() {
            match rustix::io::retry_on_intr(|| rustix::io::write(self.fd.get()?, rest))? {
                0 => return Err(Errno::NOSPC),
                count => rest = &rest[count..],
            }
        }
        Ok(())
    }
}

pub fn this_process(started: Instant) -> Process {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let program = std::env::current_exe().unwrap_or_default();
    let visible_devices = std::env::var_os("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let since_1970 = (SystemTime::now() - started.elapsed()).duration_since(UNIX_EPOCH);
    Process {
        started: since_1970.unwrap_or_default().as_nanos() as u64,
        pid: std::process::id(),
        rank: logging::rank(),
        host: host.trim().into(),
        program: program
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        visible_devices: visible_devices.to_string_lossy().into(),
        version: env!("CARGO_PKG_VERSION").into(),
        records_gaps: true,
        is_caching: config::is_caching(),
    }
}

/// `job.trace`, or `job.rank3.trace` under a launcher; `job.rank3.pid812.trace` if that is taken.
fn create_file(requested: &Path, process: &Process) -> io::Result<(File, PathBuf)> {
    let base = match fs::metadata(requested) {
        Ok(found) if found.is_dir() => requested.join("gpumem.trace"),
        Ok(found) if !found.is_file() => return Err(io::Error::other("not a file or a folder")),
        _ => requested.to_owned(),
    };
    let rank = process
        .rank
        .map(|rank| format!(".rank{rank}"))
        .unwrap_or_default();
    let name = |attempt| match attempt {
        0 => tagged(&base, &rank),
        1 => tagged(&base, &format!("{rank}.pid{}", process.pid)),
        _ => tagged(&base, &format!("{rank}.pid{}-{attempt}", process.pid)),
    };
    for attempt in 0..NAMES_TO_TRY {
        let path = name(attempt);
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
            Ok(file) => {
                if attempt > 0 {
                    // Otherwise the user would go on to read the older trace.
                    log::warn!(
                        "GPUMEM_TRACE: {} exists; writing {}",
                        name(0).display(),
                        path.display()
                    );
                }
                return Ok((file, path));
            }
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}

fn tagged(base: &Path, tag: &str) -> PathBuf {
    let mut name = base.file_stem().unwrap_or_default().to_owned();
    name.push(tag);
    if let Some(extension) = base.extension() {
        name.push(".");
        name.push(extension);
    }
    base.with_file_name(name)
}

//! Collects one line from each of a job's processes on this node, for the last of them to exit.
//!
//! Each process holds a shared lock on the job's file, which the kernel releases however the process
//! ends. So no process waits for another, and the one that can lock the file alone is the last.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};

use crate::base::launcher::Placement;
use crate::base::process::{self, PrivateFd};

const FOLDER: &str = "/dev/shm";
/// Under a lower `ulimit -f`, the others' lines could make this process's write end it.
const LEAST_FILE_LIMIT: u64 = 16 << 20;
const LEAST_AGE: Duration = Duration::from_secs(60);

pub struct NodeFile {
    fd: PrivateFd,
    path: PathBuf,
}

/// Opens a file in the folder that all users share, unless another user has put it there.
fn open_own(path: &Path, may_create: bool) -> Option<File> {
    let mut options = File::options();
    options
        .read(true)
        .append(true)
        .create(may_create)
        .mode(0o600);
    let file = options
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
        .ok()?;
    let found = file.metadata().ok()?;
    (found.is_file() && found.uid() == rustix::process::geteuid().as_raw()).then_some(file)
}

fn is_linked(file: &File) -> bool {
    file.metadata().is_ok_and(|found| found.nlink() > 0)
}

fn lock_alone(file: &File) -> bool {
    flock(file, FlockOperation::NonBlockingLockExclusive).is_ok() && is_linked(file)
}

/// Removes this user's files that were left behind by jobs whose last process was killed.
fn remove_abandoned(prefix: &str) {
    // The last process to exit has no lock for a moment, just after it has written its line.
    let is_old = |file: &File| {
        let age = file
            .metadata()
            .and_then(|found| found.modified())
            .map(|time| time.elapsed());
        matches!(age, Ok(Ok(age)) if age > LEAST_AGE)
    };
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().to_string_lossy().starts_with(prefix)
            && let Some(file) = open_own(&path, false)
            && is_old(&file)
            && lock_alone(&file)
        {
            let _ = fs::remove_file(path);
        }
    }
}

impl NodeFile {
    /// Joins the file of the job at `place`. Gives `None` for a process that has to report by itself.
    pub fn join(place: Placement) -> Option<NodeFile> {
        if place.ranks < 2 || process::max_file_bytes() < LEAST_FILE_LIMIT {
            return None;
        }
        let prefix = format!("gpumem-summary-{}-", rustix::process::geteuid().as_raw());
        let path = Path::new(FOLDER).join(format!("{prefix}{:x}", place.job));
        remove_abandoned(&prefix);
        // Lines in a file that nobody holds are those of an earlier job that had the same name.
        let first = open_own(&path, true)?;
        if lock_alone(&first) {
            let _ = first.set_len(0);
        }
        drop(first);
        // Another process may lock and remove the file between its creation and this lock.
        let file = process::retry_briefly(|| {
            let file = open_own(&path, true)?;
            let is_locked = flock(&file, FlockOperation::NonBlockingLockShared).is_ok();
            (is_locked && is_linked(&file)).then_some(file)
        })?;
        let fd = PrivateFd::new(file.into());
        Some(NodeFile { fd, path })
    }

    /// Adds this process's `line`. Gives the lines that it must report: all if it is the last, only its
    /// own if the file cannot take it, and otherwise none.
    pub fn leave(&self, line: String) -> String {
        let file = self
            .fd
            .get()
            .ok()
            .and_then(|fd| fd.try_clone_to_owned().ok());
        let Some(mut file) = file.map(File::from).filter(is_linked) else {
            return line;
        };
        if file.write_all(line.as_bytes()).is_err() {
            return line;
        }
        let (_, mut lines) = (flock(&file, FlockOperation::Unlock), String::new());
        if lock_alone(&file) {
            let _ = open_own(&self.path, false).map(|mut file| file.read_to_string(&mut lines));
            let _ = fs::remove_file(&self.path);
        }
        let _ = flock(&file, FlockOperation::Unlock);
        lines
    }
}

//! Looks at the libraries of the job's other ranks on this node, before any of them can be asked.
//!
//! The ranks are found below the daemon that serves them PMI, which is Hydra's proxy or Slurm's step daemon.

use std::fs;
use std::time::{Duration, Instant};

use gpumem_callers::Family;

use super::launcher;
use super::loaded::file_name;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A rank that has not loaded MPICH by then may never do so, since it can have a static one.
const LATEST_START: Duration = Duration::from_secs(60);
/// A rank stays in `MPI_Init` for as long as this one does, but a tool that a rank's script runs first will end.
const LONGEST_TOOL: Duration = Duration::from_secs(3);

/// Whether a rank is seen to have MPICH without gpumem. Call this within `MPI_Init`: it waits for the other
/// ranks to load MPICH, as that call does anyway. Ranks that `/proc` does not show are taken to have gpumem.
pub fn has_mpich_without_gpumem() -> bool {
    let (Some(place), Some(daemon)) = (launcher::placement(), launcher::hydra_proxy()) else {
        return false;
    };
    let (began, mut seen_since) = (Instant::now(), None);
    while let Some(ranks) = mpich_processes_below(daemon).filter(|found| !found.is_empty()) {
        if !ranks.contains(&Rank::WithoutGpumem) {
            seen_since = None;
            if ranks.len() >= place.ranks || began.elapsed() >= LATEST_START {
                break;
            }
        } else if seen_since.get_or_insert_with(Instant::now).elapsed() >= LONGEST_TOOL {
            return true;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    false
}

/// Whether this library of gpumem's turns MPICH's handle cache off. The core alone does not.
fn turns_cache_off(file: &[u8]) -> bool {
    file.starts_with(b"libgpumem-preload") || file.starts_with(b"libgpumem-mpich-")
}

#[derive(PartialEq)]
enum Rank {
    WithGpumem,
    WithoutGpumem,
}

/// Gives the descendants of `parent` that have loaded MPICH, or `None` if one of them may not be read.
fn mpich_processes_below(parent: i32) -> Option<Vec<Rank>> {
    let mut found = Vec::new();
    for child in children_of(parent) {
        let maps = match fs::read(format!("/proc/{child}/maps")) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return None,
            maps => maps.unwrap_or_default(),
        };
        let files = || maps.split(|&byte| byte == b'\n').map(file_name);
        if !files().any(|file| Family::of_file(file) == Family::Mpich) {
            found.extend(mpich_processes_below(child)?);
        } else if files().any(turns_cache_off) {
            found.push(Rank::WithGpumem);
        } else {
            found.push(Rank::WithoutGpumem);
        }
    }
    Some(found)
}

fn children_of(parent: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    let all: String = lists.collect();
    all.split_whitespace().flat_map(str::parse).collect()
}

//! A request that failed for want of memory, and who had the memory then.

use std::rc::Rc;

use serde::Serialize;

use super::analysis::Analysis;
use super::site::Site;
use super::stacks::CallStack;
use crate::format::{Neighbour, OutOfMemory, UNKNOWN};

/// Another process that had memory on the device at a failure.
#[derive(Debug, Serialize)]
pub struct OtherProcess {
    pub pid: u32,
    pub name: String,
    pub bytes: u64,
    pub is_same_job: bool,
}

/// One failed request. The fields that are not skipped are part of `--json`.
#[derive(Debug, Serialize)]
pub struct Failure {
    pub time_ns: u64,
    /// The device, or [`OutOfMemory::NO_DEVICE`] or [`OutOfMemory::HOST`].
    pub device: i32,
    /// The size that was asked for; 0 for a call that names no size, such as a launch.
    pub requested_bytes: u64,
    pub capacity_bytes: u64,
    pub free_bytes: Option<u64>,
    pub in_use_bytes: u64,
    pub cached_bytes: u64,
    pub held_by_peers_bytes: u64,
    /// Whether the process allocated again, so that this failure did not end it.
    pub allocated_later: bool,
    /// The device's other processes; `None` if the driver did not list them.
    pub other_processes: Option<Vec<OtherProcess>>,
    /// What the device held at this process's first reading, beyond the process's own buffers.
    #[serde(skip)]
    in_use_at_first: Option<u64>,
    #[serde(flatten)]
    pub site: Rc<Site>,
    pub stack: CallStack,
}

impl From<Neighbour> for OtherProcess {
    fn from(neighbour: Neighbour) -> OtherProcess {
        OtherProcess {
            pid: neighbour.pid,
            name: neighbour.name,
            bytes: neighbour.bytes,
            is_same_job: neighbour.is_same_job,
        }
    }
}

impl Failure {
    /// Describes a failure at the point that `analysis` has reached. The caller sets `allocated_later`.
    pub fn new(
        time_ns: u64,
        failure: &OutOfMemory,
        neighbours: Option<Vec<Neighbour>>,
        analysis: &mut Analysis,
    ) -> Failure {
        let has_device = failure.device >= 0;
        let in_use_bytes = if has_device {
            analysis.in_use_on(failure.device)
        } else {
            0
        };
        let stacks = &analysis.stacks;
        Failure {
            time_ns,
            device: failure.device,
            requested_bytes: failure.requested,
            capacity_bytes: failure.capacity,
            free_bytes: Some(failure.free).filter(|&free| free != UNKNOWN),
            in_use_bytes,
            cached_bytes: failure.cached,
            held_by_peers_bytes: failure.held_by_peers,
            allocated_later: false,
            in_use_at_first: analysis.in_use_at_first(failure.device),
            other_processes: neighbours
                .map(|all| all.into_iter().map(OtherProcess::from).collect()),
            site: stacks.sites[stacks.site_of(failure.stack) as usize].clone(),
            stack: stacks.call_stack(failure.stack),
        }
    }

    /// Gives what was in use on the device, and was neither this process's buffers nor its peers' mappings.
    pub fn held_elsewhere(&self) -> Option<u64> {
        let own = self.in_use_bytes.saturating_add(self.held_by_peers_bytes);
        Some(
            self.capacity_bytes
                .saturating_sub(self.free_bytes?)
                .saturating_sub(own),
        )
    }

    /// Whether other jobs held over half of the device. If the driver did not list its processes, the
    /// memory that was in use when this process began, and still is, counts as other jobs'.
    pub fn was_crowded_out(&self) -> bool {
        let others = match &self.other_processes {
            Some(all) => all
                .iter()
                .filter(|it| !it.is_same_job)
                .map(|it| it.bytes)
                .fold(0, u64::saturating_add),
            None => self
                .held_elsewhere()
                .unwrap_or(0)
                .min(self.in_use_at_first.unwrap_or(u64::MAX)),
        };
        self.device >= 0 && others > self.capacity_bytes / 2
    }
}

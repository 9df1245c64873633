//! Compares what the driver says that a process holds on a device with what the trace explains.
//!
//! All that the buffers, their pages and the driver's pools leave over is the driver's own. A rise in that
//! belongs to a call if the device's free memory fell as far during the call, and is otherwise unexplained.

use serde::Serialize;

use super::growth::{Highs, Moment, Progress};
use super::holders::AccountIndex;
use crate::format::{Reading, UNKNOWN};

/// Unexplained memory that rises by this much at the last reading cannot be told from a leak.
const LATE_RISE: u64 = 32 << 20;
/// Unexplained memory counts as growing if this many of the last eight readings were new highs.
const STEADY_HIGHS: u32 = 6;
/// Larger sizes count as this, so that no sum can overflow.
const MAX_BYTES: u64 = 1 << 43;
const MAX_CHARGES: usize = 1 << 16;

/// One reading, split by owner. The sizes from `buffers_bytes` on add up to `process_bytes`, unless the
/// trace explains more than the driver shows.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Totals {
    pub time_ns: u64,
    pub capacity_bytes: u64,
    /// What all processes held on the device.
    pub device_bytes: Option<u64>,
    pub process_bytes: Option<u64>,
    /// The buffers in use, without managed memory, which the driver counts for no process.
    pub buffers_bytes: u64,
    pub cached_bytes: u64,
    pub page_waste_bytes: u64,
    pub unused_in_pools_bytes: u64,
    pub contexts_and_modules_bytes: Option<u64>,
    pub unexplained_bytes: Option<u64>,
}

/// What the trace shows on the device at a reading.
pub struct Known {
    pub buffers: u64,
    pub cached: u64,
    pub page_waste: u64,
    /// The part of `buffers` that graphs have allocated.
    pub in_graphs: u64,
    /// The part of `buffers` and `cached` that is stream-ordered memory.
    pub in_pools: u64,
    /// The calls so far in which the driver may have reserved memory for a pool or for graphs.
    pub pool_calls: u64,
}

/// What the driver had reserved for pools and for graphs, when the trace had seen `calls` of [`Known::pool_calls`].
#[derive(Clone, Copy)]
struct Reserved {
    for_pools: u64,
    for_graphs: u64,
    calls: u64,
}

/// The readings of one device. They are judged by the process's own figure where NVML gives it, and
/// otherwise by the whole device's.
#[derive(Default)]
pub struct Ledger {
    /// The reading at which the process, or failing that the device, held the most.
    pub highest: Option<Totals>,
    /// What the device held beyond all that the trace explains, at the first reading that had the
    /// device's figure.
    pub others_at_first: Option<u64>,
    /// Whether the driver had reserved less than half of what graphs had allocated, at the last
    /// reading.
    pub lacks_graphs: bool,
    /// The driver's own memory that calls have taken, oldest first, each with its caller's account.
    charges: Vec<(AccountIndex, u64)>,
    /// The sum of `charges`.
    charged: u64,
    /// The driver's own memory at the last reading.
    last_own: u64,
    /// The most of the driver's own memory after a measured call. Only a rise beyond this is charged,
    /// so memory that the driver returns unseen and takes again is charged once.
    most_own: u64,
    has_process_figure: bool,
    /// What the last reading that asked CUDA found reserved.
    reserved: Option<Reserved>,
    highs: Highs,
    unexplained: u64,
    most_unexplained: u64,
    /// Whether the unexplained memory rose by [`LATE_RISE`] at the last reading.
    has_just_risen: bool,
    /// One bit for each of the last eight readings, set if the unexplained memory was at a new high.
    recent_highs: u8,
    most_for_pools: u64,
    /// The pools' unused memory. It rises only with their reservation, and not as the program frees its blocks.
    idle_in_pools: u64,
    idle_highs: Highs,
}

/// What a reading changes in the accounts of the driver's own memory.
#[derive(Default)]
pub struct Change {
    /// The bytes to charge to the call that the reading measured.
    pub taken: u64,
    /// The earlier charges that the driver has given back, newest first.
    pub returned: Vec<Returned>,
}

/// Bytes of one earlier charge that the driver has given back.
pub struct Returned {
    pub account: AccountIndex,
    pub bytes: u64,
    /// Whether nothing is left of that charge.
    pub is_whole: bool,
}

/// Gives a reading's size, or `None` if the driver did not give it.
fn known(bytes: u64) -> Option<u64> {
    (bytes != UNKNOWN).then_some(bytes.min(MAX_BYTES))
}

impl Ledger {
    /// Splits a reading by owner, given what is `traced` on the device. If the change has bytes that
    /// were taken, the caller must pass them to [`Self::charge`] with the account of the measured call.
    pub fn read(&mut self, time: u64, now: Moment, reading: &Reading, traced: &Known) -> Change {
        let Some(reserved) = self.reserved_at(reading, traced) else {
            return Change::default();
        };
        let in_graphs = reserved.for_graphs;
        let spare_in_graphs = in_graphs.saturating_sub(traced.in_graphs);
        self.lacks_graphs = in_graphs < traced.in_graphs / 2;
        let unused = reserved.for_pools.saturating_sub(traced.in_pools) + spare_in_graphs;
        // A graph that has not been launched yet has no memory.
        let buffers = traced.buffers - traced.in_graphs.saturating_sub(in_graphs);
        let explained = [buffers, traced.cached, traced.page_waste, unused]
            .into_iter()
            .fold(0, u64::saturating_add);
        // NVML does not list a process whose last context has ended.
        let has_left = reading.ended_context && self.has_process_figure;
        let process = known(reading.process).or(has_left.then_some(0));
        if process.is_some() && !self.has_process_figure {
            // The earlier readings measured the whole device, and cannot be compared with this one.
            *self = Ledger {
                has_process_figure: true,
                ..Ledger::default()
            };
        }
        self.reserved = Some(reserved);
        let device = known(reading.used);
        self.others_at_first = self
            .others_at_first
            .or(device.map(|it| it.saturating_sub(explained)));
        let held = if self.has_process_figure {
            process
        } else {
            device
        };
        let Some(held) = held else {
            return Change::default();
        };
        let own = held.saturating_sub(explained);
        // Where the pools are only estimated, a fall may just mean that they have shrunk.
        if reading.unused_in_pools == UNKNOWN && own <= self.last_own {
            return Change::default();
        }
        let is_measured = self.has_process_figure && (reading.stack != 0 || reading.ended_context);
        let change = if is_measured {
            self.settle(own, reading.taken)
        } else {
            Change::default()
        };
        let charged = (self.charged + change.taken).min(own);
        self.last_own = own;
        // A free that is captured and never launched leaves memory that the trace takes for freed.
        self.note_unexplained(own - charged + spare_in_graphs, now);
        self.note_pools(reserved.for_pools, unused - spare_in_graphs, now);
        self.keep_if_highest(Totals {
            time_ns: time,
            capacity_bytes: reading.capacity,
            device_bytes: device,
            process_bytes: process,
            buffers_bytes: buffers,
            cached_bytes: traced.cached,
            page_waste_bytes: traced.page_waste,
            unused_in_pools_bytes: unused,
            contexts_and_modules_bytes: process.map(|_| charged),
            unexplained_bytes: process.map(|_| own - charged),
        });
        change
    }

    fn keep_if_highest(&mut self, totals: Totals) {
        let level = |totals: &Totals| totals.process_bytes.or(totals.device_bytes);
        if self
            .highest
            .as_ref()
            .is_none_or(|highest| level(highest) <= level(&totals))
        {
            self.highest = Some(totals);
        }
    }

    /// Gives what the driver had reserved at this reading. The reading at exit does not say, so the last
    /// figures stand in as an upper bound. Gives `None` if the pools may have grown since those.
    fn reserved_at(&self, reading: &Reading, traced: &Known) -> Option<Reserved> {
        let Some(unused) = known(reading.unused_in_pools) else {
            return self.reserved.filter(|last| last.calls == traced.pool_calls);
        };
        Some(Reserved {
            for_pools: traced.in_pools + unused,
            for_graphs: known(reading.reserved_for_graphs).unwrap_or(traced.in_graphs),
            calls: traced.pool_calls,
        })
    }

    /// Works out what a measured call took or returned. `own` is the driver's own memory after the
    /// call, and `taken` is how far the device's free memory fell during it.
    fn settle(&mut self, own: u64, taken: u64) -> Change {
        let mut change = Change::default();
        if self.charges.len() < MAX_CHARGES {
            change.taken = taken.min(own.saturating_sub(self.last_own.max(self.most_own)));
        }
        self.most_own = self.most_own.max(own);
        while self.charged > own
            && let Some((account, bytes)) = self.charges.last_mut()
        {
            let returned = (*bytes).min(self.charged - own);
            *bytes -= returned;
            self.charged -= returned;
            self.most_own = own;
            change.returned.push(Returned {
                account: *account,
                bytes: returned,
                is_whole: *bytes == 0,
            });
            self.charges.pop_if(|(_, bytes)| *bytes == 0);
        }
        change
    }

    /// Records the account to which the bytes that [`Self::read`] found taken were charged.
    pub fn charge(&mut self, account: AccountIndex, bytes: u64) {
        self.charges.push((account, bytes));
        self.charged += bytes;
    }

    fn note_unexplained(&mut self, bytes: u64, now: Moment) {
        // One rise counts only in the process's own figure, since other processes move the device's.
        self.has_just_risen = self.has_process_figure
            && self.highest.is_some()
            && bytes >= self.most_unexplained + LATE_RISE;
        self.recent_highs = self.recent_highs << 1 | u8::from(bytes > self.most_unexplained);
        self.unexplained = bytes;
        self.most_unexplained = self.most_unexplained.max(bytes);
        self.highs.note(bytes, now);
    }

    fn note_pools(&mut self, reserved: u64, unused: u64, now: Moment) {
        if reserved > self.most_for_pools || unused < self.idle_in_pools {
            self.idle_in_pools = unused;
        }
        self.most_for_pools = self.most_for_pools.max(reserved);
        self.idle_highs.note(self.idle_in_pools, now);
    }

    /// Gives the memory in no buffer that was still growing at the last reading: unexplained, or idle in pools.
    pub fn growing(&self, progress: &Progress) -> Option<u64> {
        let trend = self.highs.trend(self.unexplained, progress);
        let in_pools = self.idle_highs.trend(self.idle_in_pools, progress);
        // A program may do nothing else that the trace counts as progress.
        let keeps_rising = self.recent_highs.count_ones() >= STEADY_HIGHS;
        (trend.grown > 0 || trend.is_undecided || keeps_rising || self.has_just_risen)
            .then_some(self.unexplained)
            .or((in_pools.grown > 0).then_some(self.idle_in_pools))
    }
}

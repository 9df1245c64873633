//! What was opened through `cuIpcOpenMemHandle`, by the address that its close will name.
//!
//! An MPI's open is held: its mapping ends when the exporter frees the buffer, so its close may come
//! when the address is another mapping's. A program's own open is a counted use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::cache::CACHE;
use super::closing;
use super::exporter::Exporter;
use crate::base::sync::{Mutex, Rank};
use crate::driver::Context;

/// The opens of one address.
#[derive(Default)]
struct Opens {
    /// The oldest is first.
    held: Vec<(Arc<Exporter>, u64)>,
    counted: Vec<(Context, u64)>,
    counted_size: usize,
    /// These were passed on to the driver.
    by_driver: u64,
}

/// Which kind of open a close has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Closed {
    Held,
    Counted {
        was_last: bool,
    },
    ForDriver,
    /// It is a close too many, by which the driver would end the mapping cache's own open.
    Nothing,
}

static OPENS: Mutex<BTreeMap<usize, Opens>> = Mutex::new(Rank::Leaf, BTreeMap::new());
static EVER_COUNTED: AtomicBool = AtomicBool::new(false);

fn count<T>(counts: &mut Vec<(T, u64)>, new: T, is_same: impl Fn(&T, &T) -> bool) {
    match counts.iter_mut().find(|(old, _)| is_same(old, &new)) {
        Some((_, count)) => *count += 1,
        None => counts.push((new, 1)),
    }
}

fn uncount<T: Clone>(counts: &mut Vec<(T, u64)>, index: usize) -> Option<T> {
    let (value, count) = counts.get_mut(index)?;
    *count -= 1;
    Some(match count {
        0 => counts.remove(index).0,
        _ => value.clone(),
    })
}

/// The exporter has counted this open already.
pub(super) fn add_held(address: usize, exporter: Arc<Exporter>) {
    let mut all = OPENS.lock();
    let held = &mut all.entry(address).or_default().held;
    count(held, exporter, Arc::ptr_eq);
}

pub fn add_counted(range: Range<usize>, context: Context) {
    EVER_COUNTED.store(true, Relaxed);
    let mut all = OPENS.lock();
    let opens = all.entry(range.start).or_default();
    opens.counted_size = opens.counted_size.max(range.len());
    count(&mut opens.counted, context, Context::eq);
}

pub fn add_by_driver(address: usize) {
    OPENS.lock().entry(address).or_default().by_driver += 1;
}

/// Gives the counted open that covers `address`.
pub fn range_at(address: usize) -> Option<Range<usize>> {
    let all = EVER_COUNTED.load(Relaxed).then(|| OPENS.lock())?;
    let mut below = all.range(..=address).rev();
    let (&start, opens) = below.find(|(_, opens)| !opens.counted.is_empty())?;
    Some(start..start + opens.counted_size).filter(|range| range.contains(&address))
}

/// After a counted close, the caller must unmap.
pub fn close(address: usize, context: Context, is_mpi: impl FnOnce() -> bool) -> Closed {
    let is_unclear = |opens: &Opens| {
        !opens.held.is_empty() && (opens.by_driver > 0 || !opens.counted.is_empty())
    };
    let is_unclear = OPENS.lock().get(&address).is_some_and(is_unclear);
    let may_be_held = !is_unclear || is_mpi();
    let mut all = OPENS.lock();
    let Some(opens) = all.get_mut(&address) else {
        drop(all);
        return match CACHE.lock().has_mapping_at(address) {
            true => Closed::Nothing,
            false => Closed::ForDriver,
        };
    };
    let exporter = may_be_held.then(|| uncount(&mut opens.held, 0)).flatten();
    let own = opens.counted.iter().position(|&(one, _)| one == context);
    let closed = if exporter.is_some() {
        Closed::Held
    } else if uncount(&mut opens.counted, own.unwrap_or(0)).is_some() {
        let was_last = !opens.counted.iter().any(|&(one, _)| one == context);
        Closed::Counted { was_last }
    } else {
        opens.by_driver = opens.by_driver.saturating_sub(1);
        Closed::ForDriver
    };
    if !opens.is_needed() {
        all.remove(&address);
    }
    drop(all);
    if exporter.is_some_and(|exporter| CACHE.lock().end_open(&exporter)) {
        closing::request();
    }
    closed
}

impl Opens {
    fn is_needed(&mut self) -> bool {
        if self.counted.is_empty() {
            self.counted_size = 0;
        }
        !self.held.is_empty() || !self.counted.is_empty() || self.by_driver > 0
    }
}

/// Gives the address of each counted open that has gone with `context`, with its count.
pub(super) fn take_counted(context: Context) -> Vec<(usize, u64)> {
    let mut taken = Vec::new();
    OPENS.lock().retain(|&address, opens| {
        let own = opens.counted.extract_if(.., |(one, _)| *one == context);
        taken.extend(own.map(|(_, count)| (address, count)));
        opens.is_needed()
    });
    taken
}

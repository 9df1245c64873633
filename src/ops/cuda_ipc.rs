//! Sharing through CUDA's own IPC calls, on gpumem's exports, its mapping cache and its ledger.

use std::time::Instant;

use super::share;
use crate::alloc::malloc::device;
use crate::base::config::settings;
use crate::base::error::{Error, Result, invalid};
use crate::caller::{Caller, Family, Opens};
use crate::driver::sys::{CUDA_ERROR_ALREADY_MAPPED, CUDA_ERROR_INVALID_CONTEXT};
use crate::driver::{Context, Device, LARGEST_SMALL, PAGE, devices, pointer};
use crate::ipc::export::{self, Receivers};
use crate::ipc::import::{self, Holder, Terms, Until, lost};
use crate::ipc::neighbours::exporters;
use crate::ipc::{IpcHandle, ranks};
use crate::lifecycle::budget::{self, Budget};
use crate::lifecycle::{deferred, pressure};
use crate::order::{captures, contexts, launches};
use crate::patch::{self, Trust};
use crate::registry::{self, Entry};

/// Exports `cudaMalloc` memory for a known MPI, and gives the handle's bytes. They are the driver's, by which
/// an importer with gpumem can find this process, or gpumem's where a receiver must not open the driver's.
///
/// A cache may reuse the buffer only if its release will end the receivers' mappings. They would otherwise pile
/// up, since the cache spreads buffers over more addresses than the driver does.
pub fn export_malloc(buffer: &Entry, caller: &Caller) -> Result<[u8; 64]> {
    let handle = share::export_buffer(buffer)?;
    exporters::let_importers_ask();
    if let Opens::ForOneMessage { .. } = caller.opens {
        ranks::announce_added_mapping();
        return export::give_malloc(&handle, Receivers::OpenForEachMessage);
    }
    if caller.family == Family::Ucx {
        deferred::stop_taking_back();
    }
    let (is_small, may_be_cached) = (buffer.range.len() <= LARGEST_SMALL, may_be_cached(buffer));
    let receivers = match ranks::all_run_gpumem() {
        false => Receivers::Unknown,
        true if is_small && device::keeps_small_blocks() && may_be_cached => {
            Receivers::OfSmallBlock
        }
        true => Receivers::AllRunGpumem,
    };
    let bytes = export::give_malloc(&handle, receivers)?;
    if (is_small || receivers == Receivers::Unknown) && !IpcHandle::is_gpumems(&bytes) {
        registry::mark_exposed(buffer.range.clone());
        if is_small {
            device::stop_keeping_small_blocks();
        }
    } else if may_be_cached {
        ranks::announce_added_mapping();
    }
    Ok(bytes)
}

/// Whether `buffer` is a cache's, which has room for a small block and can have its mappings closed later.
fn may_be_cached(buffer: &Entry) -> bool {
    let has_room = |budget: &Budget| budget.cap(None) >= PAGE && budget.can_spare(PAGE);
    registry::buffer_at(buffer.range.start).is_some_and(|it| it.ownership.is_some())
        && launches::can_hold_back()
        && budget::of(buffer.location.device).is_some_and(has_room)
}

/// Opens a handle of gpumem's, and gives its address. A lasting handle is taken to be a known MPI's.
pub fn open(bytes: &[u8; 64], context: Context, device: Device) -> Result<usize> {
    let handle = IpcHandle::parse(bytes)?;
    if export::is_ours(&handle) {
        let (call, code) = (
            "opening this process's own handle",
            CUDA_ERROR_INVALID_CONTEXT,
        );
        return Err(Error::Driver { call, code });
    }
    if !handle.is_lasting() {
        return open_for_program(&handle, Holder::Program(context), device);
    }
    loop {
        let began = Instant::now();
        match open_for_mpi(&handle, context, device) {
            // A failure would end the job, and stock's copy through the host would have waited too.
            Err(error @ Error::Peer(_)) if began.elapsed() >= settings().ipc_timeout => {
                log::warn!("{error}; still waiting");
            }
            outcome => return outcome,
        }
    }
}

fn open_for_program(handle: &IpcHandle, holder: Holder, device: Device) -> Result<usize> {
    match share::map(handle, device.0, Terms::of(holder, Until::Unmap)) {
        Err(Error::StaleHandle) => {}
        outcome => return Ok(outcome?.start),
    }
    // The program named the run's first segment, which may have outlived the others.
    let base = import::map_remnant(handle, device, Terms::of(holder, Until::Free))?.start;
    if pointer::buffer_id(base)?.is_none() {
        import::unmap(base, holder)?;
        return Err(Error::StaleHandle);
    }
    Ok(base)
}

/// The terms on which an MPI's mapping in `context` lasts until the exporter's free.
fn mpi_terms(holder: Option<Holder>, context: Context) -> Terms {
    let own = contexts::find(context).filter(|known| !known.is_primary);
    Terms {
        holder,
        until: Until::Free,
        context: own.map(|known| known.context),
    }
}

/// Gives the present address of a peer's memory, if `address` lay in a mapping that ended with its context.
#[inline(always)]
pub fn follow_lost(address: usize) -> Option<usize> {
    let (handle, offset) = lost::find(address)?;
    // The reservation of the lost addresses may have failed, and they may now be another buffer's.
    if pointer::buffer_id(address) != Ok(None) {
        return None;
    }
    let (context, device) = contexts::owner_for(Context::current().ok()??).ok()?;
    let mapped = share::map(&handle, device.0, mpi_terms(None, context));
    let why = |error: &Error| log::error!("the MPI's mapping ended with its context: {error}");
    Some(mapped.inspect_err(why).ok()?.start + offset)
}

fn open_for_mpi(handle: &IpcHandle, context: Context, device: Device) -> Result<usize> {
    let terms = mpi_terms(Some(Holder::Mpi(handle.exporter())), context);
    let range = match share::map_warm(&handle.to_bytes(), device.0, terms) {
        Some(range) => range,
        None => {
            // A third rank may need the memory that this mapping holds after the exporter's free.
            if let Some(owner) = devices::with_uuid(&handle.device())? {
                pressure::let_neighbours_ask(owner);
            }
            share::map_or_hold_rest(handle, device.0, terms)?
        }
    };
    if handle.offset() >= range.len() {
        import::unmap(range.start, Holder::Mpi(handle.exporter()))?;
        return Err(invalid!(
            "the IPC handle is malformed: it opens beyond its memory"
        ));
    }
    Ok(range.start + handle.offset())
}

/// Which of an MPI's `cudaMalloc` buffers gpumem opens.
#[derive(PartialEq, Eq)]
pub enum Sizes {
    /// gpumem leaves a small buffer to the driver if it can. The next buffer in a small one's place gets the
    /// same handle, so stock's mapping of it can stay.
    Usual,
    All,
}

/// Opens a handle of the driver's so that its exporter's free ends the mapping. Gives `None` where
/// the driver must open it.
pub fn open_malloc(
    bytes: &[u8; 64],
    caller: &Caller,
    sizes: Sizes,
    context: Context,
    device: Device,
) -> Option<Result<usize>> {
    let handle = find_export(bytes, caller.opens)?;
    // UCX maps the buffer that it sends a block to, where stock does not. A small buffer of another size in that
    // one's place would force a close, unless its owner hears of the mapping and keeps the place until it ends.
    let maps_targets = caller.family == Family::Ucx && ranks::adds_mappings();
    let skips_small =
        caller.opens == Opens::WhileBytesMatch && sizes == Sizes::Usual && !maps_targets;
    if skips_small && import::size_of(&handle, device).ok()? <= LARGEST_SMALL {
        return None;
    }
    match open_for_mpi(&handle, context, device) {
        Err(error) if error.driver_code() != Some(CUDA_ERROR_ALREADY_MAPPED) => {
            log::debug!("leaving an open to the driver: {error}");
            None
        }
        outcome => Some(outcome),
    }
}

/// Gives gpumem's handle for one of the driver's, if gpumem may open it for this caller.
fn find_export(bytes: &[u8; 64], opens: Opens) -> Option<IpcHandle> {
    if !patch::trusts(Trust::SHARING) {
        return None;
    }
    let ask_around = match opens {
        Opens::UntilClosed => return None,
        // An exporter can replace a repeated handle only if every rank could open the replacement.
        Opens::WhileBytesMatch if !ranks::all_run_gpumem() => return None,
        Opens::WhileBytesMatch => true,
        Opens::ForOneMessage { .. } => !ranks::are_known() || ranks::all_run_gpumem(),
    };
    match import::find_export(bytes) {
        None if ask_around => exporters::find_exporter(bytes),
        found => found,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Closed {
    ByGpumem,
    /// The driver opened this address, or nobody did.
    ForDriver,
    /// No open matches this close. Forwarding it would close the cached mapping.
    Unmatched,
}

/// Ends one open of `address`, and says whether the driver must close it. `caller` is slow, and is asked
/// only where the ledger does not say who is closing.
pub fn close(address: usize, context: Context, caller: impl Fn() -> &'static Caller) -> Closed {
    let leases = import::leases_at(address);
    let holders = || leases.iter().map(|(lease, _)| lease.holder);
    let mpi = holders().find(|holder| matches!(holder, Holder::Mpi(_)));
    let others =
        holders().filter(|holder| matches!(holder, Holder::Program(_) | Holder::Driver(_)));
    let is_own =
        |holder: &Holder| [Holder::Program(context), Holder::Driver(context)].contains(holder);
    let holder = match (mpi, others.max_by_key(is_own)) {
        (Some(_), other @ Some(_)) if !caller().is_known_mpi() => other,
        (mpi, other) => mpi.or(other),
    };
    let Some(holder) = holder else {
        return match import::has_mapping_at(address) {
            true => Closed::Unmatched,
            false => Closed::ForDriver,
        };
    };
    if let Holder::Program(_) = holder {
        let own = leases.iter().filter(|(lease, _)| lease.holder == holder);
        // The driver's last close waits too, and programs take it for the end of their work there.
        if own.map(|(_, count)| count).sum::<u64>() == 1 {
            let _ = captures::while_none(Context::synchronize_current);
        }
        let _ = share::unmap(address, holder);
    } else {
        let _ = import::unmap(address, holder);
    }
    if lost::find(address).is_some() && !import::is_open_in_mpi(address) {
        lost::forget(address);
    }
    match holder {
        // Stock's MPI may not have closed the mapping now, since it would have had other handles.
        Holder::Driver(opener) if caller().opens == Opens::WhileBytesMatch => {
            match import::close_when_idle(address, opener) {
                Ok(()) => Closed::ByGpumem,
                Err(_) => Closed::ForDriver,
            }
        }
        Holder::Driver(_) => Closed::ForDriver,
        _ => Closed::ByGpumem,
    }
}

//! Mapping and unmapping peers' buffers, through the mapping cache.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attachment::Attachment;
use super::mapping::Refusal;
pub use super::mapping::Use;
use super::mappings::Mappings;
use super::peer::{Connection, Peer};
use super::ticket::Ticket;
use super::{exports, watcher, wire};
use crate::config::settings;
use crate::driver::sys::CUDA_ERROR_ALREADY_MAPPED;
use crate::driver::{Context, Device};
use crate::error::{Error, Result, invalid};
use crate::intercept::{self, contexts, fence, launches};
use crate::sync::{Mutex, ShortGuard, ShortMutex};
use crate::{process, registry};

const OVERLAP_PATIENCE: Duration = Duration::from_secs(2);

static MAPPINGS: ShortMutex<Mappings> = ShortMutex::new(Mappings::new());
/// Held while doomed attachments are let go, so that a first map can wait until they all are.
static CLOSING: Mutex<()> = Mutex::new(());

pub struct Mapped {
    pub range: Range<usize>,
    pub was_cached: bool,
}

/// Maps from the cache alone. Where this gives nothing, [`map`] maps or says why not.
#[inline(always)]
pub fn map_warm(ticket: &Ticket, device: Device, how: Use) -> Option<Range<usize>> {
    if !intercept::looks_intact() || !ticket.is_stamped() {
        return None;
    }
    count_hit(ticket, device, how, false).ok()
}

#[inline(always)]
fn count_hit(
    ticket: &Ticket,
    device: Device,
    how: Use,
    confirmed: bool,
) -> Result<Range<usize>, Refusal> {
    let mut mappings = MAPPINGS.lock();
    let range = mappings.acquire(ticket, device, how, confirmed)?;
    mappings.hits += 1;
    Ok(range)
}

fn acquire(ticket: &Ticket, device: Device, how: Use, confirmed: bool) -> Result<Option<Mapped>> {
    match count_hit(ticket, device, how, confirmed) {
        Ok(range) => Ok(Some(Mapped {
            range,
            was_cached: true,
        })),
        Err(Refusal::AskExporter) => Ok(None),
        Err(refusal) => Err(refusal.explain(ticket)),
    }
}

pub fn map(ticket: &Ticket, device: Device, how: Use) -> Result<Mapped> {
    if exports::is_ours(ticket) {
        let range = exports::buffer_of(ticket)?;
        MAPPINGS
            .lock()
            .owe_unmaps(range.start, u64::from(how != Use::Forever));
        return Ok(Mapped {
            range,
            was_cached: true,
        });
    }
    if !intercept::verify() {
        drop_if_vanished(ticket, device)?;
    }
    if let Some(mapped) = acquire(ticket, device, how, false)? {
        return Ok(mapped);
    }
    if MAPPINGS.lock().has(ticket, device) {
        Connection::open(ticket)?.ask(wire::CONFIRM, 0)?;
        if let Some(mapped) = acquire(ticket, device, how, true)? {
            return Ok(mapped);
        }
    }

    let peer = peer_of(ticket)?;
    let attachment = attach(&peer, ticket, device)?;
    let range = closing_what_it_dooms(|mappings| {
        mappings.misses += 1;
        mappings.adopt(peer, ticket, device, how, attachment)
    });
    range.map(|range| Mapped {
        range,
        was_cached: false,
    })
}

/// CUDA cannot open a `cudaMalloc` buffer while a freed one that overlaps it is open here, so this
/// gives another thread's use of that one a moment to end.
fn attach(peer: &Peer, ticket: &Ticket, device: Device) -> Result<Attachment> {
    let deadline = Instant::now() + settings().ipc_timeout.min(OVERLAP_PATIENCE);
    loop {
        let connection = Connection::open(ticket)?;
        let first = connection.ask(wire::REDEEM, 0)?;
        if matches!(first.0.outcome, wire::LEGACY | wire::POOL) {
            MAPPINGS.lock().catch_up(peer.id);
            close_doomed();
        }
        match Attachment::open(&connection, first, ticket, device) {
            // A free can overtake the import, which the driver then refuses in words of its own.
            Err(_) if !peer.board.is_current(ticket.backing, ticket.stamp) => {
                return Err(Error::StaleHandle);
            }
            Err(error) if error.driver_code() == Some(CUDA_ERROR_ALREADY_MAPPED) => {
                if Instant::now() >= deadline {
                    return Err(Error::Unsupported(format!(
                        "a buffer that the exporter has freed overlaps this one and is still mapped here; unmap it first ({error})"
                    )));
                }
                std::thread::sleep(Duration::from_micros(200));
            }
            outcome => return outcome,
        }
    }
}

/// Without the interception a device reset goes unseen, and takes cached mappings with it.
fn drop_if_vanished(ticket: &Ticket, device: Device) -> Result<()> {
    let mut mappings = MAPPINGS.lock();
    if let Some(attachment) = mappings.context_bound(ticket, device)
        && attachment.has_vanished()?
    {
        mappings.drop_vanished(|attachment| attachment.has_vanished() == Ok(true));
    }
    Ok(())
}

fn peer_of(ticket: &Ticket) -> Result<Arc<Peer>> {
    /// One for each exporter being greeted: a second doorbell would replace the first.
    static GREETINGS: Mutex<Vec<(u64, std::sync::Weak<Mutex<()>>)>> = Mutex::new(Vec::new());
    let greeting = {
        let mut greetings = GREETINGS.lock();
        greetings.retain(|(_, greeting)| greeting.strong_count() > 0);
        let ongoing = greetings
            .iter()
            .find(|(exporter, _)| *exporter == ticket.exporter);
        ongoing
            .and_then(|(_, greeting)| greeting.upgrade())
            .unwrap_or_else(|| {
                let greeting = Arc::default();
                greetings.push((ticket.exporter, Arc::downgrade(&greeting)));
                greeting
            })
    };
    let _greeting = greeting.lock();
    if let Some(peer) = MAPPINGS.lock().peer(ticket.exporter) {
        return Ok(peer);
    }
    let peer = Arc::new(Peer::watch(ticket)?);
    let mut mappings = MAPPINGS.lock();
    watcher::watch(&peer)?;
    mappings.add_peer(peer.clone());
    Ok(peer)
}

#[inline(always)]
pub fn unmap(base: usize) -> Result<()> {
    let idle_cap = settings().ipc_cache_max;
    match closing_what_it_dooms(
        #[inline(always)]
        |mappings| mappings.unmap(base, idle_cap),
    ) {
        true => Ok(()),
        false => Err(not_mapped(base)),
    }
}

#[cold]
fn not_mapped(base: usize) -> Error {
    invalid!("{base:#x} is not the base of an IPC mapping in use")
}

#[inline(always)]
fn closing_what_it_dooms<T>(change: impl FnOnce(&mut Mappings) -> T) -> T {
    let mut mappings = MAPPINGS.lock();
    let doomed_before = mappings.doomed.len();
    let outcome = change(&mut mappings);
    if mappings.doomed.len() > doomed_before {
        close_newly_doomed(mappings, doomed_before);
    }
    outcome
}

#[cold]
fn close_newly_doomed(mappings: ShortGuard<Mappings>, first: usize) {
    let waits = |attachment: &Attachment| attachment.context().is_some();
    let waits_anyway = mappings.doomed[first..].iter().any(waits);
    drop(mappings);
    close_doomed_where(|attachment| waits_anyway || !waits(attachment));
}

/// On a thread of the program's, where waiting for the GPU is what stock CUDA's unmap does too.
fn close_doomed() {
    close_doomed_where(|_| true);
}

fn close_doomed_where(may_close: impl Fn(&Attachment) -> bool) {
    let _closing = CLOSING.lock();
    close_doomed_locked(may_close);
}

fn close_doomed_locked(may_close: impl Fn(&Attachment) -> bool) {
    let doomed = std::mem::take(&mut MAPPINGS.lock().doomed);
    let is_watched = intercept::is_active();
    let mut left = Vec::new();
    for mut attachment in doomed {
        if !is_watched && attachment.has_vanished() == Ok(true) {
            attachment.orphan();
        } else if !may_close(&attachment) {
            left.push(attachment);
        }
    }
    MAPPINGS.lock().doomed.append(&mut left);
}

/// The watcher's first part: VMM mappings go without waiting for anything. True if there are
/// mappings left for [`close_legacy_if_idle`].
pub(super) fn close_vmm() -> bool {
    close_doomed_where(|attachment| attachment.context().is_none());
    fence::is_supported() && MAPPINGS.lock().doomed.iter().any(Attachment::is_legacy)
}

/// Closes CUDA's own IPC mappings, in an idle context only (see [`launches`]). Where that cannot be
/// told, they are left to the program's threads.
pub(super) fn close_legacy_if_idle() {
    let (Some(pin), Some(_closing)) = (contexts::pin(), CLOSING.try_lock()) else {
        return;
    };
    let Some(_held_back) = launches::hold_back() else {
        return;
    };
    let is_idle = |context| {
        let now = fence::now();
        fence::advance(&pin, |known| known.context == context, now).is_ok_and(|passed| now < passed)
    };
    close_doomed_locked(|attachment| {
        attachment.is_legacy() && attachment.context().is_some_and(is_idle)
    });
}

/// A doorbell rang. Gives the peer if it has gone.
pub(super) fn hear(exporter: u64) -> Option<Arc<Peer>> {
    let peer = MAPPINGS.lock().peer(exporter)?;
    let mut notices = Vec::new();
    if peer.answer_doorbell(&mut notices) {
        MAPPINGS.lock().catch_up(exporter);
        for hole in notices.iter().filter(|notice| notice.size > 0) {
            // Their reservation must outlast them, and is freed only under this lock.
            let _closing = CLOSING.lock();
            let segments = MAPPINGS.lock().punch(exporter, hole);
            let segments = std::mem::ManuallyDrop::new(segments);
            process::unless_exiting(|| {
                for segment in std::mem::ManuallyDrop::into_inner(segments) {
                    let range = segment.range();
                    drop(segment);
                    registry::forget(range);
                }
            });
        }
        return None;
    }
    MAPPINGS.lock().peer_gone(exporter);
    Some(peer)
}

/// Lets go of released memory now, for an allocation that needs the room.
pub fn close_released() {
    MAPPINGS.lock().catch_up_with_all();
    close_doomed();
}

pub fn trim() {
    MAPPINGS.lock().evict_beyond(0);
    close_released();
}

pub fn context_ended(context: Context) {
    MAPPINGS
        .lock()
        .drop_vanished(|attachment| attachment.context() == Some(context));
}

#[derive(Debug, Clone, Copy)]
pub struct Counts {
    pub in_use: usize,
    pub idle: usize,
    pub hits: u64,
    pub misses: u64,
}

pub fn counts() -> Counts {
    let mappings = MAPPINGS.lock();
    Counts {
        in_use: mappings.in_use(),
        idle: mappings.idle,
        hits: mappings.hits,
        misses: mappings.misses,
    }
}

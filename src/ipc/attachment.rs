//! A peer's memory, mapped into this process. Dropping it lets go.

use std::ops::Range;
use std::os::fd::AsFd;

use super::peer::Connection;
use super::source::MAX_SEGMENTS;
use super::ticket::Ticket;
use super::wire::{self, Reply, malformed_reply};
use crate::devices;
use crate::driver::device::format_uuid;
use crate::driver::loader::give_back;
use crate::driver::sharing::{self, Pool};
use crate::driver::stream::RelaxedCapture;
use crate::driver::vmm::{self, Mapping, Physical, Reservation};
use crate::driver::{Context, Device, pointer};
use crate::error::{Error, Result};
use crate::intercept::contexts;
use crate::process::PrivateFd;
use crate::registry::{self, imported};
use crate::sync::{Map, Mutex, new_map};

pub struct Attachment {
    pub range: Range<usize>,
    /// The driver's, for a mapping that a context's end would take away.
    buffer_id: Option<u64>,
    /// `None` once it has gone with its context.
    hold: Option<Hold>,
}

enum Hold {
    Legacy(Context),
    // Fields drop in this order.
    Vmm {
        segments: Vec<Mapping>,
        _reservation: Reservation,
    },
    Pool(Pool, Context),
}

/// For each imported pool, how often each address is attached. The driver does not count.
static POOLS: Mutex<Map<Pool, Map<usize, usize>>> = Mutex::new(new_map());

impl Attachment {
    /// `first` is the reply for segment 0.
    pub fn open(
        connection: &Connection,
        first: (Reply, Option<PrivateFd>),
        ticket: &Ticket,
        device: Device,
    ) -> Result<Attachment> {
        let owner = devices::with_uuid(&ticket.device)?;
        let mut accessors = owner.map_or(Ok(&[][..]), devices::accessors)?.to_vec();
        if !accessors.contains(&device) {
            accessors.push(device);
        }
        let size = first.0.total_size as usize;
        let _relaxed = RelaxedCapture::enter()?;
        let opened = match first.0.outcome {
            wire::LEGACY => open_legacy(&first.0, device),
            wire::POOL => open_pooled(&first, device, &accessors),
            _ => open_segments(connection, first, &accessors),
        };
        let (base, hold) = opened.map_err(|error| explain(error, ticket, owner, device))?;
        let range = base..base.saturating_add(size);
        if !matches!(hold, Hold::Legacy(_)) {
            imported::mark(range.clone());
        }
        registry::forget(range.clone());
        let mut attachment = Attachment {
            range,
            buffer_id: None,
            hold: Some(hold),
        };
        if attachment.context().is_some() {
            attachment.buffer_id = pointer::buffer_id(base)?;
        }
        Ok(attachment)
    }

    /// With no memory behind it.
    #[cfg(all(test, loom))]
    pub fn empty(range: Range<usize>) -> Attachment {
        Attachment {
            range,
            buffer_id: None,
            hold: None,
        }
    }

    /// Asks the driver whether it went with its context.
    pub fn has_vanished(&self) -> Result<bool> {
        Ok(self.buffer_id.is_some() && pointer::buffer_id(self.range.start)? != self.buffer_id)
    }

    /// CUDA wants an importer to let go of pool memory before the exporter frees it.
    pub fn may_stay_idle(&self) -> bool {
        !matches!(self.hold, Some(Hold::Pool(..)))
    }

    pub fn is_legacy(&self) -> bool {
        matches!(self.hold, Some(Hold::Legacy(_)))
    }

    /// The context that letting go waits for, and whose end takes the mapping with it.
    pub fn context(&self) -> Option<Context> {
        match self.hold {
            Some(Hold::Legacy(context) | Hold::Pool(_, context)) => Some(context),
            _ => None,
        }
    }

    /// Takes out the VMM segments that start at these offsets.
    pub fn punch(&mut self, offsets: &Range<usize>) -> Vec<Mapping> {
        let Some(Hold::Vmm { segments, .. }) = &mut self.hold else {
            return Vec::new();
        };
        let is_inside =
            |segment: &mut Mapping| offsets.contains(&(segment.range().start - self.range.start));
        segments.extract_if(.., is_inside).collect()
    }

    /// Its context has ended.
    pub fn orphan(&mut self) {
        if self.is_legacy() {
            self.hold = None;
        }
    }
}

fn explain(error: Error, ticket: &Ticket, owner: Option<Device>, device: Device) -> Error {
    match owner {
        _ if error.driver_code().is_none() || error.is_out_of_memory() => error,
        None => Error::Unsupported(format!(
            "the exporter's device {} is not visible to this process (see CUDA_VISIBLE_DEVICES): {error}",
            format_uuid(&ticket.device)
        )),
        Some(owner) if owner != device && device.can_access(owner) == Ok(false) => {
            Error::Unsupported(format!(
                "{device} has no peer access to the exporter's {owner}: {error}"
            ))
        }
        Some(_) => error,
    }
}

fn open_legacy(reply: &Reply, device: Device) -> Result<(usize, Hold)> {
    let context = contexts::primary(device)?;
    let _entered = context.enter()?;
    Ok((sharing::open_legacy(reply.handle())?, Hold::Legacy(context)))
}

fn open_pooled(
    (reply, fd): &(Reply, Option<PrivateFd>),
    device: Device,
    accessors: &[Device],
) -> Result<(usize, Hold)> {
    let context = contexts::primary(device)?;
    let _entered = context.enter()?;
    let mut pools = POOLS.lock();
    let pool = Pool::import(fd.as_ref().ok_or_else(malformed_reply)?.as_fd())?;
    match pool
        .grant_access(accessors)
        .and_then(|()| pool.import_pointer(reply.handle()))
    {
        Ok(base) => {
            *pools.entry(pool).or_default().entry(base).or_default() += 1;
            Ok((base, Hold::Pool(pool, context)))
        }
        Err(error) => {
            if !pools.contains_key(&pool) {
                give_back(|| pool.destroy());
            }
            Err(error)
        }
    }
}

fn close_pooled(pool: Pool, base: usize) {
    let mut pools = POOLS.lock();
    let attached = pools.entry(pool).or_default();
    let count = attached.entry(base).or_insert(1);
    *count -= 1;
    if *count > 0 {
        return;
    }
    attached.remove(&base);
    imported::unmark(base..base + 1);
    give_back(|| sharing::free_own(base));
    if attached.is_empty() {
        pools.remove(&pool);
        give_back(|| pool.destroy());
    }
}

/// One segment at a time, so that one descriptor is open at a time.
fn open_segments(
    connection: &Connection,
    first: (Reply, Option<PrivateFd>),
    accessors: &[Device],
) -> Result<(usize, Hold)> {
    let count = first.0.segment_count;
    if count as usize > MAX_SEGMENTS {
        return Err(malformed_reply());
    }
    let reservation = Reservation::new(first.0.total_size as usize, 0)?;
    let whole = reservation.range();
    let mut segments = Vec::new();
    let mut next = whole.start;
    let later = (1..count).map(|index| connection.ask(wire::REDEEM, index));
    for answer in [Ok(first)].into_iter().chain(later) {
        let (reply, fd) = answer?;
        let physical = match (reply.outcome, fd) {
            (wire::DESCRIPTOR, Some(fd)) => Physical::import_descriptor(fd.as_fd())?,
            (wire::FABRIC, _) => Physical::import_fabric(&reply.handle())?,
            _ => return Err(malformed_reply()),
        };
        let end = next
            .checked_add(reply.segment_size as usize)
            .filter(|&end| end <= whole.end);
        let end = end.ok_or_else(malformed_reply)?;
        segments.push(Mapping::new(next..end, &physical)?);
        next = end;
    }
    if next != whole.end {
        return Err(malformed_reply());
    }
    vmm::grant_access(whole.clone(), accessors)?;
    Ok((
        whole.start,
        Hold::Vmm {
            segments,
            _reservation: reservation,
        },
    ))
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Some(hold) = self.hold.take() else {
            return;
        };
        let _relaxed = RelaxedCapture::enter();
        let base = self.range.start;
        registry::departing(self.range.clone(), || match hold {
            Hold::Legacy(context) => give_back(|| {
                let _entered = context.enter()?;
                sharing::close_legacy(base)
            }),
            Hold::Pool(pool, context) => {
                let _entered = context.enter();
                close_pooled(pool, base);
            }
            Hold::Vmm { .. } => {
                imported::unmark(self.range.clone());
                drop(hold);
            }
        });
    }
}

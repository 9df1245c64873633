//! Claiming a buffer, so that exactly one thread frees it.

use std::ops::Range;

use super::entry::{Buffer, Kind, State};
use super::handles;
use super::pools::RecordId;
use super::writer::{Details, RegistryWriter, TREE, WRITER};
use crate::driver::pointer::Location;

const MAX_JUST_FREED: usize = 64;

/// The sole right to free one buffer, which is [`State::Freeing`] meanwhile.
#[must_use]
pub struct Claim {
    pub buffer: Buffer,
    record: Option<RecordId>,
    number: u32,
    was_recorded: bool,
}

pub enum Claimed {
    Won(Claim),
    /// The address is recorded, but is not the base of a live buffer.
    Refused,
    Unknown,
}

/// Claims the recorded buffer that starts at `base`. A record with no driver's id is given `driver_id`.
#[inline(always)]
pub fn claim_recorded(base: usize, driver_id: u64) -> Claimed {
    let mut writer = WRITER.lock();
    match writer.find(base) {
        None => Claimed::Unknown,
        Some((_, buffer)) if buffer.entry.kind == Kind::Pageable => Claimed::Unknown,
        Some((id, mut buffer))
            if buffer.entry.range.start == base && buffer.entry.state == State::Live =>
        {
            if buffer.driver_id == 0 {
                (buffer.driver_id, writer.details(id).driver_id) = (driver_id, driver_id);
            }
            Claimed::Won(Claim::new(&mut writer, Some(id), buffer))
        }
        Some(_) => Claimed::Refused,
    }
}

/// Claims a buffer that the driver has just described, unless its free has already begun.
#[cold]
pub fn claim_described(buffer: Buffer) -> Option<Claim> {
    let mut writer = WRITER.lock();
    let is_being_freed = |(_, recorded): (_, Buffer)| {
        recorded.entry.state == State::Freeing && recorded.driver_id == buffer.driver_id
    };
    let has_begun = writer.just_freed.contains(&buffer.driver_id)
        || writer
            .find(buffer.entry.range.start)
            .is_some_and(is_being_freed);
    (!has_begun).then(|| Claim::of_new_record(&mut writer, buffer))
}

/// Claims a buffer that the caller alone can be ending, whatever is recorded at its addresses.
pub fn claim_range(buffer: Buffer) -> Claim {
    Claim::of_new_record(&mut WRITER.lock(), buffer)
}

/// Claims each live buffer that is `wanted`. This looks at every record, so it is for rare events.
pub fn claim_where(wanted: impl Fn(&Buffer) -> bool) -> Vec<Claim> {
    let mut writer = WRITER.lock();
    let is_wanted = |(_, buffer): &(_, Buffer)| buffer.entry.state == State::Live && wanted(buffer);
    let found: Vec<_> = writer.buffers().filter(is_wanted).collect();
    let claim = |(id, buffer)| Claim::new(&mut writer, Some(id), buffer);
    found.into_iter().map(claim).collect()
}

/// Runs `unmap`, which ends a mapping of gpumem's own in `range`. Nothing is learned there meanwhile,
/// and a buffer that another thread is given at the same address straight after keeps its record.
pub fn departing<T>(range: Range<usize>, unmap: impl FnOnce() -> T) -> T {
    let claim = claim_range(Buffer::new(range, Location::UNREGISTERED, Kind::Foreign));
    let outcome = unmap();
    claim.complete();
    outcome
}

impl Claim {
    #[inline(always)]
    fn new(writer: &mut RegistryWriter, record: Option<RecordId>, mut buffer: Buffer) -> Claim {
        let number = writer.last_claim.checked_add(1).unwrap_or(1);
        writer.last_claim = number;
        buffer.entry.state = State::Freeing;
        if let Some(id) = record {
            TREE.set_state(&mut writer.tree, id, State::Freeing);
            writer.details(id).claim = number;
        }
        Claim {
            buffer,
            record,
            number,
            was_recorded: true,
        }
    }

    fn of_new_record(writer: &mut RegistryWriter, mut buffer: Buffer) -> Claim {
        buffer.entry.state = State::Freeing;
        let record = writer.insert(&buffer);
        Claim {
            was_recorded: false,
            ..Claim::new(writer, record, buffer)
        }
    }

    /// Drops the record of a buffer that has gone.
    #[inline(always)]
    pub fn complete(&self) {
        let mut writer = WRITER.lock();
        if self.buffer.driver_id != 0 {
            remember_freed(&mut writer, self.buffer.entry.kind, self.buffer.driver_id);
        }
        self.edit(&mut writer, RegistryWriter::hide);
    }

    /// Puts the registry back as it was, after a free that failed. A buffer that only the driver vouched for
    /// stays unrecorded, since another thread's free may have taken it.
    #[cold]
    pub fn cancel(&self) {
        match self.was_recorded {
            true => self.set_state(State::Live),
            false => self.edit(&mut WRITER.lock(), RegistryWriter::hide),
        }
    }

    /// Leaves the buffer [`State::Freeing`], with no owner, until other memory takes its place.
    pub fn leave_to_driver(&self) {
        self.edit(&mut WRITER.lock(), |writer, id| {
            writer.details(id).owner = None
        });
    }

    #[inline(always)]
    pub fn mark_cached(&self) {
        self.set_state(State::Cached);
    }

    /// Whether the program has no way left to reach the memory once it is freed.
    #[inline(always)]
    pub fn is_reusable(&self) -> bool {
        !self.buffer.is_exposed && !handles::is_retained(self.buffer.entry.range.start)
    }

    /// Reads again what can change while a buffer is claimed.
    pub fn refresh(&mut self) {
        let mut is_exposed = self.buffer.is_exposed;
        self.edit(&mut WRITER.lock(), |writer, id| {
            is_exposed = writer.details(id).is_exposed
        });
        self.buffer.is_exposed = is_exposed;
    }

    #[inline(always)]
    fn set_state(&self, state: State) {
        self.edit(
            &mut WRITER.lock(),
            #[inline(always)]
            |writer, id| TREE.set_state(&mut writer.tree, id, state),
        );
    }

    /// Changes the record if it is still this claim's. After the driver's free, it may be a new buffer's.
    #[inline(always)]
    fn edit(
        &self,
        writer: &mut RegistryWriter,
        change: impl FnOnce(&mut RegistryWriter, RecordId),
    ) {
        let is_ours = |details: &Details| details.claim == self.number;
        match self.record {
            Some(id) if writer.details_if_any(id).is_some_and(is_ours) => change(writer, id),
            _ => TREE.touch(&mut writer.tree),
        }
    }
}

#[inline(never)]
fn remember_freed(writer: &mut RegistryWriter, kind: Kind, driver_id: u64) {
    if matches!(
        kind,
        Kind::Malloc | Kind::Managed | Kind::Pooled | Kind::Vmm
    ) {
        writer.just_freed.truncate(MAX_JUST_FREED - 1);
        writer.just_freed.push_front(driver_id);
    }
}

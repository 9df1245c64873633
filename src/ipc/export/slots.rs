//! The exporter's side of the shared table: its slots, and the importers that map what is in them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use crate::base::error::{Error, Result};
use crate::base::process::PrivateFd;
use crate::driver::Device;
use crate::ipc::protocol::handle::ExportId;
use crate::ipc::protocol::messages::Notice;
use crate::ipc::protocol::socket;
use crate::ipc::protocol::table::{MAX_IMPORTERS, PeerUse, SLOTS, SharedExportTable};

struct Importer {
    socket: Arc<PrivateFd>,
    pid: u32,
}

/// Memory that this process has released and an importer still maps. Its slot stays taken, because
/// the importers' bits in it show when they have let go.
struct StillMapped {
    slot: u32,
    device: Device,
    range: Range<usize>,
}

/// What the importers have of some memory at the moment of its release.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerMappings {
    None,
    /// Importers map the memory but no longer touch it, and will close those mappings soon.
    Idle,
    InUse,
}

pub struct Slots {
    pub table: &'static SharedExportTable,
    taken: Slab<()>,
    /// An importer's key here is its bit in the table.
    importers: Slab<Importer>,
    still_mapped: VecDeque<StillMapped>,
    pub last_notice: Option<Instant>,
}

impl Slots {
    pub fn new(table: &'static SharedExportTable) -> Slots {
        Slots {
            table,
            taken: Slab::new(),
            importers: Slab::new(),
            still_mapped: VecDeque::new(),
            last_notice: None,
        }
    }

    /// Counts the slots whose memory has not been released.
    pub fn in_use(&self) -> usize {
        self.taken.len() - self.still_mapped.len()
    }

    /// Takes a vacant slot, and gives the id of its next export.
    pub fn take(&mut self) -> Result<ExportId> {
        // Checking two released slots for each one taken keeps their list short at a constant cost.
        self.reclaim(2);
        if self.taken.len() >= SLOTS {
            return Err(Error::Limit(format!(
                "{SLOTS} buffers and segments are exported already"
            )));
        }
        Ok(self.table.id_at(self.taken.insert(()) as u32))
    }

    fn reclaim(&mut self, count: usize) {
        for _ in 0..count.min(self.still_mapped.len()) {
            match self.still_mapped.pop_front() {
                Some(memory) if self.is_mapped(memory.slot) => self.still_mapped.push_back(memory),
                Some(memory) => self.taken.remove(memory.slot as usize),
                None => {}
            }
        }
    }

    fn importers_of(&self, slot: u32) -> impl Iterator<Item = &Importer> {
        let all = self.importers.iter();
        all.filter_map(move |(number, it)| self.table.has_importer(slot, number).then_some(it))
    }

    fn is_mapped(&self, slot: u32) -> bool {
        self.importers_of(slot).next().is_some()
    }

    /// Ends `id`, and tells its importers to let go. An importer sets its bit and then checks the
    /// handle, so it is either told or refused.
    pub fn release(&mut self, id: ExportId, device: Device, range: Range<usize>) -> PeerMappings {
        let (peer_use, slot) = (self.table.release(id), id.slot);
        let mut is_mapped = false;
        for importer in self.importers_of(slot) {
            is_mapped = true;
            let _ = socket::send(&importer.socket, &Notice::RELEASED, None);
        }
        if !is_mapped {
            self.taken.remove(slot as usize);
            return PeerMappings::None;
        }
        self.last_notice = Some(Instant::now());
        self.still_mapped.push_back(StillMapped {
            slot,
            device,
            range,
        });
        match peer_use {
            PeerUse::Unused => PeerMappings::Idle,
            PeerUse::InUse => PeerMappings::InUse,
        }
    }

    /// Gives the start of each piece of released memory that an importer still maps.
    pub fn still_mapped(&mut self) -> impl Iterator<Item = usize> {
        self.reclaim(usize::MAX);
        self.still_mapped.iter().map(|memory| memory.range.start)
    }

    /// Gives each importer that maps released memory on the chosen devices, with the bytes.
    fn holders(&self, chosen: impl Fn(Device) -> bool) -> Vec<(&Importer, usize)> {
        let bytes = |number| {
            let held = self.still_mapped.iter().filter(|memory| {
                chosen(memory.device) && self.table.has_importer(memory.slot, number)
            });
            held.map(|memory| memory.range.len()).sum()
        };
        let all = self.importers.iter();
        all.map(|(number, importer)| (importer, bytes(number)))
            .filter(|&(_, bytes)| bytes > 0)
            .collect()
    }

    pub fn held_by_peers(&self, device: Device) -> Vec<(u32, usize)> {
        let holders = self.holders(|other| other == device).into_iter();
        holders.map(|(holder, bytes)| (holder.pid, bytes)).collect()
    }

    pub fn hurry_importers(&mut self) {
        let holders = self.holders(|_| true);
        for (holder, _) in &holders {
            let _ = socket::send(&holder.socket, &Notice::OUT_OF_MEMORY, None);
        }
        if !holders.is_empty() {
            self.last_notice = Some(Instant::now());
        }
    }

    /// Adds a subscriber, and gives its number, which is its bit in the table's slots.
    pub fn add_importer(&mut self, socket: Arc<PrivateFd>, pid: u32) -> Result<usize> {
        if self.importers.len() >= MAX_IMPORTERS {
            return Err(Error::Limit(format!(
                "it has {MAX_IMPORTERS} importers already"
            )));
        }
        Ok(self.importers.insert(Importer { socket, pid }))
    }

    pub fn remove_importer(&mut self, number: usize) {
        self.importers.remove(number);
        for (slot, ()) in &self.taken {
            self.table.remove_importer(slot as u32, number);
        }
    }
}

//! What a caller is told of VMM memory. Its handle, its range and its buffer id all come from here.

use std::cell::Cell;
use std::ops::Range;

use crate::base::objects::Library;
use crate::base::{caller, config};
use crate::driver::devices;
use crate::driver::pointer::{self, Attributes, MemoryType};
use crate::driver::sys::CU_MEM_HANDLE_TYPE_FABRIC;
use crate::interpose::mpich_cache;
use crate::ipc;
use crate::ops::query;
use crate::patch::{self, Trust};
use crate::registry::{self, Buffer, Entry, Kind, State, imported};

/// A caller that gets gpumem's answers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Client {
    /// It keeps a handle until it sees an unmap, and its peers' mappings by their base.
    Ucx,
    /// It may be told only of `cudaMalloc` memory.
    OlderUcx,
    /// With its cache off, it takes the base's handle for each message.
    Mpich,
    /// It keeps mappings by their range, and compares the handle's bytes.
    OtherMpi,
    Program,
}

impl Client {
    /// Gives `None` for a caller that must have the driver's own answers.
    pub fn of_this_call() -> Option<Client> {
        match caller::identify()? {
            Library::Ucx => Some(Client::Ucx),
            Library::OlderUcx => Some(Client::OlderUcx),
            Library::Mpich(off) => mpich_cache::is_off(off).then_some(Client::Mpich),
            Library::Mpi => Some(Client::OtherMpi),
            Library::Other | Library::UcxHooks => Some(Client::Program),
            Library::Nccl | Library::MpiWithUnknownCache | Library::Relay => None,
        }
    }

    pub fn is_mpi_calling() -> bool {
        Client::of_this_call().is_some_and(|client| client != Client::Program)
    }
}

pub struct Extent {
    pub client: Client,
    /// The memory that its handle maps.
    pub buffer: Entry,
    pub range: Range<usize>,
    pub id: u64,
}

/// The answers are consistent only if every one of the calls is seen.
pub fn is_answering() -> bool {
    config::is_sharing() && patch::verify(Trust::SHARING) && devices::count().is_ok()
}

/// Gives the segment at `address`, if it is this process's own VMM memory on a device.
pub fn segment_at(address: usize) -> Option<Attributes> {
    let may_be_vmm = |entry: Entry| matches!(entry.kind, Kind::Vmm | Kind::Nccl);
    if !config::is_sharing() || !registry::find(address).is_none_or(may_be_vmm) {
        return None;
    }
    pointer::attributes(address).ok()?.filter(|found| {
        let is_on_device = found.location.memory == MemoryType::Device && !found.is_on_host;
        let is_vmm = found.context.is_none() && found.pool.is_none() && found.handle_types != 0;
        is_on_device && is_vmm && !imported::contains(address)
    })
}

impl Extent {
    /// Gives `None` where the driver's answers stand.
    pub fn at(address: usize) -> Option<Extent> {
        Extent::around(address, &segment_at(address)?)
    }

    pub fn around(address: usize, segment: &Attributes) -> Option<Extent> {
        let client = is_answering().then(Client::of_this_call)??;
        // UCX shares fabric memory by itself, and between nodes too.
        let is_fabric = segment.handle_types & CU_MEM_HANDLE_TYPE_FABRIC != 0;
        if client == Client::OlderUcx || (client == Client::Ucx && is_fabric) {
            return None;
        }
        // UCX keeps a handle while the memory around it changes, so it gets only whole blocks.
        let is_block = registry::find(address).is_some_and(|entry| entry.kind == Kind::Nccl);
        if client == Client::Ucx && !is_block {
            return None;
        }
        let buffer = shareable_buffer(address)?;
        let id = match buffer.entry.kind {
            // UCX hears of no free that the cache keeps, so to it a block stays one buffer.
            Kind::Nccl if client != Client::Ucx => buffer.own_id,
            _ if buffer.entry.range == segment.mapping => segment.buffer_id,
            _ => buffer.driver_id,
        };
        // UCX crashes if a mapping in use gives way to one that overlaps it from a higher base.
        let range = match client {
            Client::Ucx => segment.range.clone(),
            _ => buffer.range(),
        };
        Some(Extent {
            client,
            buffer: buffer.entry,
            range,
            id,
        })
    }
}

fn shareable_buffer(address: usize) -> Option<Buffer> {
    thread_local! {
        /// The verdict on the last run, by its id, because it takes a query for each segment.
        static LAST: Cell<(u64, bool)> = const { Cell::new((0, false)) };
    }
    query::buffer(address).ok()??;
    let described = || Some(registry::describe(address).ok()??).filter(|it| it.can_be_recorded);
    let recorded = registry::buffer_at(address).filter(|it| it.entry.state == State::Live);
    let buffer = recorded.or_else(|| Some(described()?.buffer))?;
    let is_shareable = match buffer.entry.kind {
        Kind::Nccl => true,
        Kind::Vmm if ipc::export::is_exported_whole(&buffer.entry.range) => true,
        Kind::Vmm if LAST.get().0 == buffer.driver_id => LAST.get().1,
        Kind::Vmm => {
            let verdict = ipc::why_not_exportable(&buffer.entry).is_none();
            LAST.set((buffer.driver_id, verdict));
            verdict
        }
        _ => false,
    };
    is_shareable.then_some(buffer)
}

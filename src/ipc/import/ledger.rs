//! The one ledger of leases: who owes an unmap or a close, by the address that the call will name.
//!
//! A lease that the exporter's free ends stays in the ledger until its holder's late call. By then the
//! address may be another mapping's, which that call must leave alone.

use std::collections::hash_map::Entry;

use smallvec::SmallVec;

use crate::base::sync::{Map, new_map};
use crate::driver::Context;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// A caller of gpumem's own API.
    Api,
    /// The program has opened a handle of gpumem's in this context.
    Program(Context),
    /// A known MPI has opened memory of the exporter with this id.
    Mpi(u64),
    /// The open was left to the driver in this context, and so is the matching close.
    Driver(Context),
}

/// What ends a holder's use of the memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Unmap,
    /// The holder unmaps late or never, and has finished with the memory when its exporter frees it.
    Free,
}

/// What a map asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    /// Who will unmap, or `None` if nobody will.
    pub holder: Option<Holder>,
    pub until: Until,
    /// The context to open `cudaMalloc` memory in, which no other can reach. `None` stands for the primary one.
    pub context: Option<Context>,
}

impl Terms {
    pub const COUNTED: Terms = Terms::of(Holder::Api, Until::Unmap);
    pub const HELD: Terms = Terms::of(Holder::Api, Until::Free);
    pub const FOREVER: Terms = Terms {
        holder: None,
        ..Terms::HELD
    };

    pub const fn of(holder: Holder, until: Until) -> Terms {
        Terms {
            holder: Some(holder),
            until,
            context: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lease {
    pub holder: Holder,
    /// The mapping in the cache that lasts until this lease's unmap, if one does.
    pub mapping: Option<usize>,
    /// Whether the memory is `cudaMalloc`'s, for whose unmap stock CUDA would wait for the GPU.
    pub is_malloc: bool,
}

/// The leases at one address, oldest first, each with the number of unmaps that it owes.
pub type Leases = SmallVec<[(Lease, u64); 1]>;

pub fn has_mpi_lease(leases: &Leases) -> bool {
    (leases.iter()).any(|(lease, _)| matches!(lease.holder, Holder::Mpi(_)))
}

pub struct Ledger(Map<usize, Leases>);

impl Ledger {
    pub const fn new() -> Ledger {
        Ledger(new_map())
    }

    #[inline(always)]
    pub fn add(&mut self, address: usize, lease: Lease) {
        let leases = self.0.entry(address).or_default();
        match leases.iter_mut().find(|(other, _)| *other == lease) {
            Some((_, count)) => *count += 1,
            None => leases.push((lease, 1)),
        }
    }

    pub fn at(&self, address: usize) -> Leases {
        self.0.get(&address).cloned().unwrap_or_default()
    }

    /// Counts off one unmap of the lease at `address` whose position `choose` gives.
    #[inline(always)]
    pub fn end_one(
        &mut self,
        address: usize,
        choose: impl FnOnce(&[(Lease, u64)]) -> Option<usize>,
    ) -> Option<Lease> {
        let Entry::Occupied(mut entry) = self.0.entry(address) else {
            return None;
        };
        let position = choose(entry.get())?;
        let (lease, count) = entry.get()[position];
        match (count, entry.get().len()) {
            (1, 1) => _ = entry.remove(),
            (1, _) => _ = entry.get_mut().remove(position),
            _ => entry.get_mut()[position].1 -= 1,
        }
        Some(lease)
    }

    /// Unties the leases at `address` from `mapping`, which has gone, so that their unmaps still succeed.
    pub fn detach(&mut self, address: usize, mapping: usize) {
        for (lease, _) in self.0.get_mut(&address).into_iter().flatten() {
            lease.mapping.take_if(|own| *own == mapping);
        }
    }

    /// Gives the address and the holder of each unmap that was owed in `context`.
    pub fn owed_in(&self, context: Context) -> Vec<(usize, Holder)> {
        let mut owed = Vec::new();
        for (&address, leases) in &self.0 {
            for &(Lease { holder, .. }, count) in leases {
                if holder == Holder::Program(context) || holder == Holder::Driver(context) {
                    owed.extend((0..count).map(|_| (address, holder)));
                }
            }
        }
        owed
    }
}

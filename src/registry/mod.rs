//! The one registry of the process's GPU memory: address to buffer. Reads take no lock.
//!
//! It is a cache of the driver's answers. Where it has no record, callers ask the driver, so a
//! record with no owner may always be forgotten. An insertion evicts whatever was at those addresses.

mod claim;
mod describe;
mod entry;
pub mod events;
pub mod handles;
pub mod imported;
mod learn;
mod pools;
mod records;
#[cfg(test)]
pub mod tests;
mod tree;
pub mod vmm;
mod writer;

pub use claim::{
    Claim, Claimed, claim_described, claim_range, claim_recorded, claim_where, departing,
};
pub use describe::{describe, merge_adjacent, run_around, segments};
pub use entry::{Buffer, Entry, Kind, OwnerId, Ownership, State};
pub use learn::{Answer, find_or_learn};
pub use records::*;
pub use tree::overlap;

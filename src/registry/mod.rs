//! The one registry of the process's GPU memory: address to buffer.
//!
//! Readers walk a radix tree (`tree.rs`) without a lock, and one writer at a time changes it. A free first
//! claims its record (`claim.rs`), so that of two threads only one ends a buffer.
//!
//! The registry is a cache of the driver's answers, and is true only while the interception sees every call.
//! Where it has no record, callers ask the driver, so a record with no owner may always be forgotten. An
//! insertion evicts whatever was at those addresses. There is room for about a million records.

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

//! Judges from a job's allocations whether gpumem helps it.
//!
//! `gpumem report` feeds a [`Tally`] from a trace, and `gpumem run --summary` feeds one as the program
//! runs, so the two always agree. Only the time inside the allocators' calls is counted: the page faults
//! of new managed memory, and the copies of a staged message, are named but not timed.

mod costs;
pub mod figures;
mod forecast;
mod savings;
mod tally;
mod verdict;

pub use tally::Tally;
pub use verdict::{Calls, Staged, Verdict};

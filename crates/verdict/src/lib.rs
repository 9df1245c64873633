//! Judges from a job's allocations whether gpumem helps it.
//!
//! A [`Tally`] takes one process's events in order and gives a [`Verdict`], which can be merged with
//! other processes' and put into words. `gpumem report` feeds the tally from a trace, and `gpumem run
//! --summary` feeds it as the program runs, so the two follow the same rules. For each event, `costs`
//! takes out the wait for kernels, `savings` estimates what the caches saved, and `forecast` what
//! `--cache` would save.
//!
//! Only the time inside the allocators' calls is counted. The page faults of new managed memory, and
//! the copies of a staged message, are named but not timed.

mod costs;
pub mod figures;
mod forecast;
mod savings;
mod tally;
mod verdict;

pub use tally::Tally;
pub use verdict::{Calls, Staged, Verdict};

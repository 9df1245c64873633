//! Random numbers, for names that must differ between processes.

use std::hash::{BuildHasher, RandomState};

pub fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

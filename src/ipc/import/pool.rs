//! Imported stream-ordered pools. The driver counts no imports of a pool or a pointer, so this file does.

use std::os::fd::BorrowedFd;

use crate::base::error::Result;
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::Device;
use crate::driver::loader::release_with_retry;
use crate::driver::sharing::{self, Pool};
use crate::registry::imported;

/// For each pool, the number of imports of each address.
static POOLS: Mutex<Map<Pool, Map<usize, usize>>> = Mutex::new(Rank::ImportedPools, new_map());

/// Imports a pool and one allocation in it, and gives both. A context must be current.
pub fn import(fd: BorrowedFd, pointer: [u8; 64], accessors: &[Device]) -> Result<(Pool, usize)> {
    let mut pools = POOLS.lock();
    let pool = Pool::import(fd)?;
    let granted = pool.grant_access(accessors);
    match granted.and_then(|()| pool.import_pointer(pointer)) {
        Ok(base) => {
            *pools.entry(pool).or_default().entry(base).or_default() += 1;
            Ok((pool, base))
        }
        Err(error) => {
            if !pools.contains_key(&pool) {
                release_with_retry(|| pool.destroy());
            }
            Err(error)
        }
    }
}

/// Ends one import of `base`. The last one frees the memory, which does not wait for the GPU.
pub fn close(pool: Pool, base: usize) {
    end_import(pool, base, || {
        release_with_retry(|| sharing::free_own(base))
    });
}

/// As [`close`] with no free, for a mapping that has gone: its address may be another buffer's by now.
pub fn forget(pool: Pool, base: usize) {
    end_import(pool, base, || ());
}

fn end_import(pool: Pool, base: usize, free: impl FnOnce()) {
    let mut pools = POOLS.lock();
    let pointers = pools.entry(pool).or_default();
    let count = pointers.entry(base).or_insert(1);
    *count -= 1;
    if *count > 0 {
        return;
    }
    pointers.remove(&base);
    imported::unmark(base..base + 1);
    free();
    if pointers.is_empty() {
        pools.remove(&pool);
        release_with_retry(|| pool.destroy());
    }
}

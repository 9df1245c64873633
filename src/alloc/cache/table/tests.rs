//! The table's own tests.

use super::find::address_beside;
use super::*;
use crate::alloc::cache::{BlockRequest, Fit};
use crate::base::sync::address_of;
use crate::lifecycle::owner::{Memory, Store};
use crate::order::fence;
use crate::registry::events::Timer;

const DEVICE: Device = Device(0);

struct NoStore;

impl Store for NoStore {
    fn shrink(&self, _: Memory, _: usize) {}
}

/// Gives a table for host memory, whose budget needs no driver.
fn new_table() -> Table {
    static OWNER: Registration = Registration::new(&NoStore, None);
    Table::new(Account {
        owner: &OWNER,
        is_host: true,
    })
}

fn request(size: usize) -> BlockRequest {
    BlockRequest::new(
        size,
        Fit::exactly(4096),
        DEVICE,
        Some(Context(8)),
        Timer::UNTIMED,
    )
}

fn cached(table: &mut Table, size: usize, epoch: Option<Epoch>, freed_at: u64) -> usize {
    let key = request(size).key;
    let block = Block {
        base: 4096 * table.entries.len(),
        size,
        requested: size,
        device: key.device,
        context: key.context,
        driver_id: 0,
        handle: 0,
    };
    let slot = table.add(key, block);
    table.slot(slot).put(epoch, Time(freed_at));
    slot
}

fn take(table: &mut Table, size: usize) -> Option<usize> {
    table.take(&request(size)).map(|slot| slot.index)
}

#[test]
fn the_newest_block_that_fits_is_reused_and_the_oldest_goes_first() {
    let mut table = new_table();
    let slots =
        [(4096, 1), (4096, 2), (3584, 3)].map(|(size, time)| cached(&mut table, size, None, time));
    assert_eq!(take(&mut table, 4000), Some(slots[1]));
    assert_eq!(table.pop_clean_since(DEVICE, Time(0)), None);
    assert_eq!(table.pop_clean_since(DEVICE, Time::MAX), Some(slots[0]));
    table.remove(slots[0]);
    let usage = table.usage();
    assert_eq!(
        (
            usage.cached_bytes,
            usage.live_bytes,
            usage.rounding_waste_bytes
        ),
        (3584, 4096, 96)
    );
}

#[test]
fn a_block_waits_until_the_fence_is_past_the_latest_epoch_before_it() {
    let (mut table, earlier, later) = (new_table(), fence::now(), fence::tick());
    let first = cached(&mut table, 4096, Some(later), 1);
    cached(&mut table, 4096, Some(earlier), 1);
    assert_eq!(table.newest_epoch(DEVICE), Some(later));
    assert_eq!(
        (table.pop_ready(DEVICE, later), take(&mut table, 4096)),
        (None, None)
    );
    assert_eq!(table.pop_ready(DEVICE, fence::tick()), Some(first));
    table.slot(first).push_clean();
    assert_eq!(take(&mut table, 4096), Some(first));
}

#[test]
fn one_prefetch_covers_each_part_of_a_warm_call() {
    let sizes = [
        size_of::<BlockRecord>(),
        size_of::<Bin>(),
        std::mem::offset_of!(Shelf, spent),
    ];
    assert!(sizes.iter().all(|&size| size <= 128), "{sizes:?}");
}

#[test]
fn an_entrys_address_is_found_from_anothers() {
    let mut table = new_table();
    let slots = [1, 2, 3].map(|time| cached(&mut table, 4096, None, time));
    for other in slots {
        let found = address_beside(&table.entries, slots[1], other);
        assert_eq!(found, address_of(&table.entries[other]));
    }
}

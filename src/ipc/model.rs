//! Revocation under loom: the exporter's real bookkeeping against the importer's real mapping cache.

use std::ops::Range;
use std::sync::Arc;

use super::export::exports::{Export, Exports};
use super::export::source::Source;
use super::export::{PeerMappings, PeerUse};
use super::import::cache::{Amount, MappingCache};
use super::import::exporter::Exporter;
use super::import::mapping::CheckedBy;
use super::import::memory::ImportedMemory;
use super::import::{Holder, Terms};
use super::protocol::handle::IpcHandle;
use super::protocol::socket;
use super::protocol::table::SharedExportTable;
use crate::base::sync::model::{self, race};
use crate::driver::Device;

const DEVICE: Device = Device(0);
const BUFFER: Range<usize> = 0x1000..0x2000;
const OTHER_BUFFER: Range<usize> = 0x2000..0x3000;

/// One exporter and one importer. Loom runs one thread at a time, and each side has only one.
struct Pair {
    exporter: &'static Arc<Exporter>,
    exports: std::sync::Mutex<Exports>,
    cache: loom::sync::Mutex<MappingCache>,
}

fn check(scenario: impl Fn(Pair) + Send + Sync + 'static) {
    let table = SharedExportTable::create().unwrap().0;
    let exporter: &'static _ = Box::leak(Box::new(Arc::new(Exporter::new(0, table, 0))));
    let notices = Arc::new(socket::new().unwrap());
    model::check(move || {
        let (mut exports, mut cache) = (Exports::new(&exporter.table), MappingCache::new());
        exports.slots.add_importer(notices.clone(), 1).unwrap();
        cache.add_exporter(exporter.clone());
        cache.idle_limit = Amount {
            count: 8,
            bytes: usize::MAX,
        };
        scenario(Pair {
            exporter,
            exports: exports.into(),
            cache: loom::sync::Mutex::new(cache),
        });
    });
}

impl Pair {
    fn exports(&self) -> std::sync::MutexGuard<'_, Exports> {
        self.exports.try_lock().unwrap()
    }

    fn cache(&self) -> loom::sync::MutexGuard<'_, MappingCache> {
        self.cache.lock().unwrap()
    }

    fn export(&self, range: Range<usize>) -> IpcHandle {
        let export = Export {
            range,
            device: DEVICE,
            driver_id: None,
            handle: IpcHandle::blank(0, [0; 16]),
            source: Source::Malloc([0; 64]),
        };
        self.exports().insert(export, Vec::new()).unwrap()
    }

    fn maps_first(&self, handle: &IpcHandle, how: Terms) -> bool {
        let memory = ImportedMemory::empty(BUFFER, self.exporter.record_import(handle.id));
        self.cache().insert(handle, DEVICE, how, memory).is_ok()
    }

    fn maps_again(&self, handle: &IpcHandle) -> bool {
        let mut cache = self.cache();
        cache.acquire(handle, DEVICE, Terms::COUNTED, CheckedBy::Table) == Ok(BUFFER)
    }

    fn unmap(&self) {
        assert!(self.cache().unmap(BUFFER.start, Holder::Api).is_some());
    }
}

#[test]
fn a_block_is_recycled_or_mapped_but_never_both() {
    for is_warm in [true, false] {
        check(move |pair| {
            let handle = pair.export(BUFFER);
            if is_warm {
                assert!(pair.maps_first(&handle, Terms::COUNTED));
                pair.unmap();
            }
            let map = || match is_warm {
                true => pair.maps_again(&handle),
                false => pair.maps_first(&handle, Terms::COUNTED),
            };
            let recycle = || {
                let mut exports = pair.exports();
                exports.revoke(BUFFER.start) == PeerUse::Unused && exports.issue(&BUFFER).is_some()
            };
            let (mapped, recycled) = race(map, recycle);
            assert!(!(mapped && recycled), "a peer maps the next owner's data");
            let is_used = pair.exports().revoke(BUFFER.start) == PeerUse::InUse;
            assert_eq!(is_used, mapped, "the count of users is wrong");
        });
    }
}

#[test]
fn memory_released_during_its_first_map_is_let_go() {
    for how in [Terms::COUNTED, Terms::HELD] {
        check(move |pair| {
            let handle = pair.export(BUFFER);
            let release = || {
                let left = pair.exports().release(&BUFFER);
                if left != PeerMappings::None {
                    pair.cache().catch_up(handle.exporter);
                }
                left
            };
            let (left, mapped) = race(release, || pair.maps_first(&handle, how));
            if mapped && how == Terms::COUNTED {
                assert_eq!(left, PeerMappings::InUse, "the memory could be reused");
                assert_eq!(pair.cache().to_close.len(), 0, "closed while in use");
                pair.unmap();
            }
            assert_eq!(pair.cache().to_close.len(), 1, "it stays mapped");
        });
    }
}

#[test]
fn a_release_is_not_missed_by_an_importer_that_is_awake_already() {
    check(|pair| {
        let handle = pair.export(BUFFER);
        pair.export(OTHER_BUFFER);
        assert!(pair.maps_first(&handle, Terms::COUNTED));
        pair.unmap();
        let catch_up = || pair.cache().catch_up(handle.exporter);
        race(catch_up, || pair.exports().release(&OTHER_BUFFER));
        catch_up();
        assert_eq!(pair.cache().to_close.len(), 0, "the wrong one ended");
        race(catch_up, || pair.exports().release(&BUFFER));
        catch_up();
        assert_eq!(pair.cache().to_close.len(), 1);
    });
}

#[test]
fn an_unmap_does_not_count_against_the_slots_next_buffer() {
    check(|pair| {
        let (handle, table) = (pair.export(BUFFER), &pair.exporter.table);
        assert!(pair.maps_first(&handle, Terms::COUNTED));
        // The exporter reuses a slot under a mapping only after it has lost the importer's connection.
        pair.exports().slots.remove_importer(0);
        let reuse_for_another_peer = || {
            pair.exports().release(&BUFFER);
            let next = pair.export(BUFFER).id;
            table.add_user(next);
            next
        };
        let ((), next) = race(|| pair.unmap(), reuse_for_another_peer);
        assert_eq!(next.slot, handle.id.slot);
        let peer_use = pair.exports().revoke(BUFFER.start);
        assert_eq!(peer_use, PeerUse::InUse, "a peer's use was lost");
    });
}

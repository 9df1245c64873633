//! Revocation under loom: the board and the importer's real mapping cache, against the
//! calls that `exports` makes.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;

use super::*;
use crate::driver::Device;
use crate::ipc::attachment::Attachment;
use crate::ipc::mapping::Use;
use crate::ipc::mappings::Mappings;
use crate::ipc::peer::Peer;
use crate::ipc::ticket::Ticket;
use crate::sync::model::{self, race};

const DEVICE: Device = Device(0);
const MAPPED: Range<usize> = 0x1000..0x2000;
const IDLE_CAP: usize = 8;

/// One exporter and one importer.
struct Pair {
    peer: Arc<Peer>,
    mappings: loom::sync::Mutex<Mappings>,
}

fn check(scenario: impl Fn(Pair) + Send + Sync + 'static) {
    let (board, doorbell) = Board::create().unwrap();
    let peer = Arc::new(Peer {
        id: 0,
        board,
        doorbell,
    });
    model::check(move || {
        let mut mappings = Mappings::new();
        mappings.add_peer(peer.clone());
        scenario(Pair {
            peer: peer.clone(),
            mappings: loom::sync::Mutex::new(mappings),
        });
    });
}

impl Pair {
    fn board(&self) -> &Board {
        &self.peer.board
    }

    fn mappings(&self) -> loom::sync::MutexGuard<'_, Mappings> {
        self.mappings.lock().unwrap()
    }

    fn export(&self, stamp: u64) -> Ticket {
        let backing = self.board().next_backing(0);
        self.board().publish(backing, stamp);
        Ticket {
            backing,
            stamp,
            ..Ticket::zeroed()
        }
    }

    fn map_first(&self, ticket: &Ticket, how: Use) -> bool {
        let (peer, attachment) = (self.peer.clone(), Attachment::empty(MAPPED));
        let mapped = self.mappings().adopt(peer, ticket, DEVICE, how, attachment);
        mapped.is_ok()
    }

    fn map_again(&self, ticket: &Ticket) -> bool {
        let mapped = self.mappings().acquire(ticket, DEVICE, Use::Counted, false);
        mapped == Ok(MAPPED)
    }

    fn unmap(&self) {
        assert!(self.mappings().unmap(MAPPED.start, IDLE_CAP));
    }
}

#[test]
fn a_block_is_recycled_or_mapped_but_never_both() {
    for is_warm in [true, false] {
        check(move |pair| {
            let ticket = pair.export(1);
            if is_warm {
                assert!(pair.map_first(&ticket, Use::Counted));
                pair.unmap();
            }
            let map = || match is_warm {
                true => pair.map_again(&ticket),
                false => pair.map_first(&ticket, Use::Counted),
            };
            let recycle = || {
                let is_unused = pair.board().retire(ticket.backing);
                if is_unused {
                    pair.export(2);
                }
                is_unused
            };
            let (mapped, recycled) = race(map, recycle);
            assert!(!(mapped && recycled), "a peer maps the next owner's data");
            let is_unused = pair.board().retire(ticket.backing);
            assert_eq!(is_unused, !mapped, "the count of users is wrong");
        });
    }
}

#[test]
fn memory_released_during_its_first_map_is_let_go() {
    for how in [Use::Counted, Use::Held] {
        check(move |pair| {
            let ticket = pair.export(1);
            let release_and_ring = || {
                pair.board().release(ticket.backing);
                pair.mappings().catch_up(ticket.exporter);
            };
            let ((), mapped) = race(release_and_ring, || pair.map_first(&ticket, how));
            if mapped && how == Use::Counted {
                assert!(pair.mappings().doomed.is_empty(), "closed while in use");
                pair.unmap();
            }
            assert_eq!(pair.mappings().doomed.len(), 1, "it stays mapped");
        });
    }
}

#[test]
fn a_release_is_not_missed_by_a_watcher_that_is_awake_already() {
    check(|pair| {
        let ticket = pair.export(1);
        assert!(pair.map_first(&ticket, Use::Counted));
        pair.unmap();
        let catch_up = || pair.mappings().catch_up(ticket.exporter);
        // Slot 0 of generation 0 is what an unwritten line of the log reads as.
        let other = pair.board().next_backing(1);
        race(catch_up, || pair.board().release(other));
        catch_up();
        assert!(pair.mappings().doomed.is_empty(), "the wrong one ended");
        race(catch_up, || pair.board().release(ticket.backing));
        catch_up();
        assert_eq!(pair.mappings().doomed.len(), 1);
    });
}

#[test]
fn an_unmap_does_not_count_against_the_slots_next_buffer() {
    check(|pair| {
        let ticket = pair.export(1);
        assert!(pair.map_first(&ticket, Use::Counted));
        let reuse_for_another_peer = || {
            pair.board().release(ticket.backing);
            let next = pair.export(2).backing;
            pair.board().enter(next);
            next
        };
        let ((), next) = race(|| pair.unmap(), reuse_for_another_peer);
        assert_ne!(next, ticket.backing);
        assert!(!pair.board().retire(next), "a peer's use was lost");
    });
}

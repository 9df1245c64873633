//! Which sizes an MPI sends, so that the driver's pool can have the others.
//!
//! A buffer that is kept for a whole job must be sendable from its allocation, before any send. So
//! each power of two starts with some credit. New blocks use it up, and an MPI's use restores it.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

/// Each size class starts with this credit. A new block costs 1, so this many can precede the first send.
const FULL_CREDIT: i32 = 128;
/// The further cost of a new block that is freed without having been sent.
const UNSENT_COST: i32 = 15;

struct Class {
    spent: AtomicI32,
    is_sent: AtomicBool,
}

static CLASSES: [Class; usize::BITS as usize] = [const {
    Class {
        spent: AtomicI32::new(0),
        is_sent: AtomicBool::new(false),
    }
}; usize::BITS as usize];

#[inline(always)]
fn class_of(size: usize) -> &'static Class {
    &CLASSES[size.max(1).ilog2() as usize]
}

#[inline(always)]
pub(super) fn has_credit(size: usize) -> bool {
    class_of(size).spent.load(Relaxed) < FULL_CREDIT
}

/// Whether an MPI has used a block of about this size since the credit last ran out.
pub(super) fn is_sent(size: usize) -> bool {
    class_of(size).is_sent.load(Relaxed)
}

pub(super) fn note_new_block(size: usize) {
    spend(size, 1);
}

pub(super) fn note_unsent_block(size: usize) {
    spend(size, UNSENT_COST);
}

fn spend(size: usize, cost: i32) {
    let class = class_of(size);
    if has_credit(size) && class.spent.fetch_add(cost, Relaxed) + cost >= FULL_CREDIT {
        class.is_sent.store(false, Relaxed);
    }
}

pub(super) fn note_sent(size: usize) {
    class_of(size).spent.store(0, Relaxed);
    class_of(size).is_sent.store(true, Relaxed);
}

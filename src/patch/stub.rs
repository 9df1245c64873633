//! What the driver's entry points have in common on every architecture.
//!
//! Each is a short stub that checks for shutdown and then branches through a writable slot.
//! Profilers rewrite the slots, so gpumem leaves those alone. It changes one field of the stub to
//! name a slot of its own, whose hook calls on through the driver's.

use std::ops::Range;

/// The branch lies within this many bytes of the entry.
pub const WINDOW: usize = 160;
/// Our slot is a multiple of this away from the driver's, so the low bits of its address stay.
pub const STRIDE: usize = 1 << 16;
/// The constant with which a stub's check for shutdown compares.
pub const SHUTDOWN_MARK: u32 = 0x321c_ba00;
/// Another library's jump, and the rest of the last instruction under it, end within this many bytes.
const LONGEST_OVERWRITE: usize = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stub {
    /// The address of the 32 bits that say where the slot is.
    pub field: usize,
    /// The driver's slot.
    pub slot: usize,
    /// Whether nothing but the shutdown check can lead a call away before the branch.
    pub is_straight: bool,
}

/// How one architecture's code is read and changed. `code` is what stands at `start`.
pub trait InstructionSet {
    const ALIGNMENT: usize;

    /// Follows the code, taking no conditional branch, to a branch through a slot.
    fn decode(start: usize, code: &[u8]) -> Option<Stub>;

    /// Where the code goes, if it starts with a jump of the kind that hooking libraries write.
    fn jump_target(start: usize, code: &[u8]) -> Option<usize>;

    /// The field for a slot that is `shift` bytes further on; `shift` is a multiple of [`STRIDE`].
    fn shifted(field: u32, shift: isize) -> Option<u32>;

    /// Finds the stub at `entry`, whose slot must be in `writable`. Under another library's jump
    /// the instructions' bounds are lost, so the result is then a guess for a probe to prove.
    fn recognise(entry: usize, code: &[u8], writable: &[Range<usize>]) -> Option<Stub> {
        let from = |offset: usize| {
            let stub = Self::decode(entry + offset, code.get(offset..)?)?;
            let is_writable = writable.iter().any(|range| range.contains(&stub.slot));
            (stub.slot % 8 == 0 && is_writable).then_some(stub)
        };
        if Self::jump_target(entry, code).is_none() {
            return from(0);
        }
        let offsets = (4..=LONGEST_OVERWRITE).step_by(Self::ALIGNMENT);
        let nearest = offsets.filter_map(from).min_by_key(|stub| stub.field)?;
        Some(Stub {
            is_straight: false,
            ..nearest
        })
    }
}

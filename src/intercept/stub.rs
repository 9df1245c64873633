//! The shape of the driver's entry points on x86-64. Nothing else in `intercept` reads code.
//!
//! Each is a short stub that checks for shutdown and then calls through a writable slot, with
//! `ff 15` and a 32-bit displacement. Profilers rewrite the slots, so gpumem leaves those alone and
//! changes the displacement to name a slot of its own, whose hook calls on through the driver's.

use std::ops::Range;

/// Whether this build can recognise and patch stubs.
pub const IS_SUPPORTED: bool = cfg!(target_arch = "x86_64");
/// The call lies within this many bytes of the entry.
pub const WINDOW: usize = 96;

const PROLOGUE: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
/// The constant that the shutdown check compares with.
const SHUTDOWN_MARK: [u8; 4] = [0x00, 0xba, 0x1c, 0x32];
const INDIRECT_CALL: [u8; 2] = [0xff, 0x15];
const CACHE_LINE: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stub {
    pub entry: usize,
    /// The address of the displacement.
    pub field: usize,
    /// The driver's slot.
    pub slot: usize,
}

impl Stub {
    /// `code` is what stands at `entry`, and `data` is the driver's writable memory.
    pub fn recognise(entry: usize, code: &[u8], data: &[Range<usize>]) -> Option<Stub> {
        let mark = code
            .windows(4)
            .take(24)
            .position(|bytes| bytes == SHUTDOWN_MARK)?;
        let call = (mark + 4..code.len()).find(|&at| code[at..].starts_with(&INDIRECT_CALL))?;
        let displacement = i32::from_le_bytes(code.get(call + 2..call + 6)?.try_into().ok()?);
        let field = entry + call + 2;
        let slot = (field + 4).checked_add_signed(displacement as isize)?;
        // Within one cache line, a running thread sees the old displacement or the new, never a mix.
        let changes_at_once = field % CACHE_LINE + 4 <= CACHE_LINE;
        let is_drivers_slot = slot % 8 == 0 && data.iter().any(|range| range.contains(&slot));
        (code.starts_with(&PROLOGUE) && changes_at_once && is_drivers_slot).then_some(Stub {
            entry,
            field,
            slot,
        })
    }

    pub fn displacement_to(&self, slot: usize) -> Option<u32> {
        let distance = (slot as isize).checked_sub(self.field as isize + 4)?;
        i32::try_from(distance).ok().map(i32::cast_unsigned)
    }
}

/// Writes a displacement with one store.
///
/// # Safety
/// `field` is a recognised stub's, and its page is writable.
pub unsafe fn write_displacement(field: usize, displacement: u32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!("xchg dword ptr [{}], {:e}", in(reg) field, inout(reg) displacement => _);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (field, displacement);
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: usize = 0x1000;
    const DATA: Range<usize> = 0x2000..0x3000;

    fn code(displacement: i32) -> Vec<u8> {
        // The first displacement looks like a call, and must not be taken for one.
        let check = [0x81, 0x3d, 0xff, 0x15, 0, 0];
        let branch = [0x74, 0x6a];
        let call = displacement.to_le_bytes();
        [
            &PROLOGUE[..],
            &check,
            &SHUTDOWN_MARK,
            &branch,
            &INDIRECT_CALL,
            &call,
        ]
        .concat()
    }

    #[test]
    fn finds_the_slot() {
        let stub = Stub::recognise(ENTRY, &code(0x1000 - 22), &[DATA]).unwrap();
        assert_eq!((stub.field, stub.slot), (ENTRY + 18, 0x2000));
        assert_eq!(stub.displacement_to(ENTRY + 14), Some(-8i32 as u32));
        assert_eq!(stub.displacement_to(1 << 40), None);
    }

    #[test]
    fn refuses_what_it_cannot_patch_safely() {
        let mut already_hooked = code(0x1000 - 22);
        already_hooked[0] = 0xe9;
        assert_eq!(Stub::recognise(ENTRY, &already_hooked, &[DATA]), None);
        assert_eq!(Stub::recognise(ENTRY, &code(0x4000 - 22), &[DATA]), None);
        let across_lines = ENTRY + 44;
        assert_eq!(
            Stub::recognise(across_lines, &code(0x1000 - 66), &[DATA]),
            None
        );
    }
}

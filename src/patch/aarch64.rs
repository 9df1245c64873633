//! The stubs on aarch64: `adrp xN, page; ldr xN, [xN, #offset]`, and then `br` or `blr`.
//!
//! The field is that `adrp`. It reaches 4 GiB, so gpumem needs no code of its own near the driver.

use super::stub::{InstructionSet, SHUTDOWN_MARK, Stub};

/// `adrp` counts in pages of this size, whatever the system's page size.
const ADRP_UNIT: isize = 4096;

pub struct Native;

#[derive(Clone, Copy)]
struct Instruction(u32);

impl Instruction {
    fn is(self, mask: u32, value: u32) -> bool {
        self.0 & mask == value
    }

    fn bits(self, lowest: u32, count: u32) -> usize {
        (self.0 >> lowest & ((1 << count) - 1)) as usize
    }

    fn register(self, lowest: u32) -> usize {
        self.bits(lowest, 5)
    }

    fn adrp_pages(self) -> isize {
        signed(self.bits(5, 19) << 2 | self.bits(29, 2), 21)
    }

    /// Gives every general register that the instruction may read or write, and perhaps others.
    fn registers(self) -> [usize; 4] {
        let (first, second) = (self.register(0), self.register(5));
        let is_wide_move = self.is(0x1f80_0000, 0x1280_0000);
        let has_immediate = self.is(0x1c00_0000, 0x1000_0000) // Arithmetic and logic.
            || self.is(0x3b00_0000, 0x3900_0000) // A load or store, with a scaled offset.
            || self.is(0x3b20_0000, 0x3800_0000); // The same, unscaled.
        let is_pair = self.is(0x3a00_0000, 0x2800_0000);
        match () {
            () if is_wide_move => [first; 4],
            () if has_immediate => [first, second, first, first],
            () if is_pair => [first, second, self.register(10), first],
            () => [first, second, self.register(10), self.register(16)],
        }
    }
}

fn signed(value: usize, bits: u32) -> isize {
    (value << (64 - bits)).cast_signed() >> (64 - bits)
}

fn instructions(code: &[u8]) -> impl Iterator<Item = Instruction> {
    let (words, _) = code.as_chunks();
    words
        .iter()
        .map(|word| Instruction(u32::from_le_bytes(*word)))
}

#[derive(Clone, Copy)]
enum Value {
    Unknown,
    /// A page's address from the `adrp` at `field`. Nothing has used it yet, so that `adrp` may be changed.
    Page {
        field: usize,
        page: usize,
    },
    /// A function's address, loaded from `slot` into the register that held the page's address.
    Function {
        field: usize,
        slot: usize,
    },
}

impl InstructionSet for Native {
    const ALIGNMENT: usize = 4;

    fn decode(start: usize, code: &[u8]) -> Option<Stub> {
        let mut values = [Value::Unknown; 32];
        let (mut is_straight, mut is_checking_shutdown) = (true, false);
        for (it, address) in instructions(code).zip((start..).step_by(4)) {
            let (target, source) = (it.register(0), it.register(5));
            let is_conditional = it.is(0xff00_0000, 0x5400_0000) || it.is(0x7c00_0000, 0x3400_0000);
            if it.is(0xffdf_fc1f, 0xd61f_0000) {
                // This is `br` or `blr`.
                let Value::Function { field, slot } = values[source] else {
                    break;
                };
                return Some(Stub {
                    field,
                    slot,
                    is_straight,
                });
            } else if is_conditional {
                // The other path could use a page's address for something else.
                values = [Value::Unknown; 32];
                is_straight &= std::mem::take(&mut is_checking_shutdown);
            } else if it.is(0xffff_f01f, 0xd503_201f) {
                // A hint, such as `bti` or `paciasp`, leaves these values alone.
            } else if it.is(0x1c00_0000, 0x1400_0000) || it.0 >> 16 == 0 {
                // Any other branch, system instruction or `udf` ends the search.
                break;
            } else if it.is(0x9f00_0000, 0x9000_0000) {
                let here = address & !(ADRP_UNIT as usize - 1);
                values[target] = Value::Page {
                    field: address,
                    page: here.checked_add_signed(it.adrp_pages() * ADRP_UNIT)?,
                };
            } else if it.is(0xffc0_0000, 0xf940_0000)
                && target == source
                && let Value::Page { field, page } = values[source]
            {
                let slot = page + it.bits(10, 12) * 8;
                values[target] = Value::Function { field, slot };
            } else if it.is(0xffe0_ffe0, 0xaa00_03e0)
                && let function @ Value::Function { .. } = values[it.register(16)]
            {
                // This is `mov`.
                values[target] = function;
            } else {
                // The check makes the mark's upper half with `movk`.
                is_checking_shutdown |= it.is(!0x1f, 0x72a0_0000 | SHUTDOWN_MARK >> 16 << 5);
                for register in it.registers() {
                    values[register] = Value::Unknown;
                }
            }
        }
        None
    }

    fn jump_target(start: usize, code: &[u8]) -> Option<usize> {
        let mut head = instructions(code);
        let (first, second) = (head.next()?, head.next()?);
        if first.is(0xfc00_0000, 0x1400_0000) {
            return start.checked_add_signed(signed(first.bits(0, 26), 26) * 4);
        }
        let loads_a_literal = first.is(0xff00_0000, 0x5800_0000);
        let jumps_there = second.0 == 0xd61f_0000 | (first.register(0) as u32) << 5;
        let literal = code.get(first.bits(5, 19) * 4..)?.first_chunk()?;
        (loads_a_literal && jumps_there).then(|| usize::from_le_bytes(*literal))
    }

    fn shifted(field: u32, shift: isize) -> Option<u32> {
        let pages = Instruction(field).adrp_pages() + shift / ADRP_UNIT;
        let (low, high) = (pages as u32 & 3, (pages >> 2) as u32 & 0x7_ffff);
        (signed(pages as usize, 21) == pages).then_some(field & 0x9f00_001f | low << 29 | high << 5)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: usize = 0x29_8e40;
    const SLOT: usize = 0x1ae_bd98;
    /// `adrp x2; mov w1; movk w1; ldr w2; cmp; b.eq`
    const CHECK: [u32; 6] = [
        0xd000ca02, 0x52974001, 0x72a64381, 0xb9499842, 0x6b01005f, 0x540000a0,
    ];
    const ADRP_X1: u32 = 0xf000c281;
    const LDR_X1: u32 = 0xf946cc21;
    const MOV_X16_X1: u32 = 0xaa0103f0;
    const BR_X16: u32 = 0xd61f0200;
    const BLR_X1: u32 = 0xd63f0020;

    fn recognise(head: &[u32], tail: &[u32]) -> Option<Stub> {
        let words = head.iter().chain(&CHECK[head.len()..]).chain(tail);
        let code: Vec<u8> = words.flat_map(|word| word.to_le_bytes()).collect();
        Native::recognise(ENTRY, &code, std::slice::from_ref(&(0..usize::MAX)))
    }

    fn stub(slot: usize, is_straight: bool) -> Option<Stub> {
        Some(Stub {
            field: ENTRY + 24,
            slot,
            is_straight,
        })
    }

    #[test]
    fn finds_the_slot_of_a_jump_or_a_call() {
        let jump = [ADRP_X1, LDR_X1, MOV_X16_X1, BR_X16];
        assert_eq!(recognise(&[], &jump), stub(SLOT, true));
        let ldp_x6_x7 = 0xa9411c66;
        let call = [ADRP_X1, ldp_x6_x7, LDR_X1, ldp_x6_x7, BLR_X1];
        assert_eq!(recognise(&[], &call), stub(SLOT, true));
        let other_librarys_jump = [0x5800004f, 0xd61f01e0, 0x1000, 0];
        assert_eq!(recognise(&other_librarys_jump, &jump), stub(SLOT, false));
    }

    #[test]
    fn refuses_a_page_that_has_another_use() {
        let (ldr_w2_from_x1, ldr_x16_from_x1, ret) = (0xb9400022, 0xf946cc30, 0xd65f03c0);
        assert_eq!(
            recognise(&[], &[ADRP_X1, ldr_w2_from_x1, LDR_X1, BLR_X1]),
            None
        );
        assert_eq!(recognise(&[], &[ADRP_X1, ldr_x16_from_x1, BR_X16]), None);
        assert_eq!(recognise(&[], &[ADRP_X1, CHECK[5], LDR_X1, BLR_X1]), None);
        assert_eq!(recognise(&[], &[ret, ADRP_X1, LDR_X1, BLR_X1]), None);
    }

    #[test]
    fn a_shift_moves_the_slot_while_it_reaches() {
        for shift in [-0x1a0_0000, 0x1_0000, 0x7000_0000] {
            let adrp = Native::shifted(ADRP_X1, shift).unwrap();
            let moved = stub(SLOT.wrapping_add_signed(shift), true);
            assert_eq!(recognise(&[], &[adrp, LDR_X1, BLR_X1]), moved);
        }
        assert_eq!(Native::shifted(ADRP_X1, 1 << 32), None);
    }
}

//! The stubs on x86-64, which end in `call [rip + slot]` or `jmp [rip + slot]`.
//!
//! The field is that displacement. Only its upper half changes, since the whole crosses a cache
//! line in some drivers, and a running thread could then see part of a store.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Instruction, Opcode, Operand, RegSpec};

use super::stub::{InstructionSet, SHUTDOWN_MARK, Stub};

pub struct Native;

/// Each instruction, with the offset of its end.
fn instructions(code: &[u8]) -> impl Iterator<Item = (Instruction, usize)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let instruction = InstDecoder::default().decode_slice(&code[end..]).ok()?;
        end += instruction.len().to_const() as usize;
        Some((instruction, end))
    })
}

fn displacement(instruction: &Instruction) -> Option<isize> {
    match instruction.operand(0) {
        Operand::Disp { base, disp } if base == RegSpec::RIP => Some(disp as isize),
        Operand::MemDeref { base } if base == RegSpec::RIP => Some(0),
        _ => None,
    }
}

fn immediate(operand: Operand) -> Option<isize> {
    match operand {
        Operand::ImmediateI8 { imm } => Some(imm.into()),
        Operand::ImmediateI32 { imm } => Some(imm as isize),
        Operand::ImmediateI64 { imm } => Some(imm as isize),
        Operand::ImmediateU64 { imm } => Some(imm as isize),
        _ => None,
    }
}

impl InstructionSet for Native {
    const ALIGNMENT: usize = 1;

    fn decode(start: usize, code: &[u8]) -> Option<Stub> {
        let (mut is_straight, mut is_checking_shutdown) = (true, false);
        for (instruction, end) in instructions(code) {
            match instruction.opcode() {
                Opcode::CALL | Opcode::JMP => {
                    let slot = (start + end).checked_add_signed(displacement(&instruction)?)?;
                    return Some(Stub {
                        field: start + end - 4,
                        slot,
                        is_straight,
                    });
                }
                Opcode::RETURN | Opcode::RETF | Opcode::INT | Opcode::UD2 | Opcode::HLT => break,
                Opcode::CALLF | Opcode::JMPF => break,
                Opcode::JRCXZ | Opcode::LOOP | Opcode::LOOPZ | Opcode::LOOPNZ => break,
                Opcode::CMP => {
                    is_checking_shutdown =
                        immediate(instruction.operand(1)) == Some(SHUTDOWN_MARK as isize);
                }
                opcode if opcode.is_jcc() => {
                    is_straight &= std::mem::take(&mut is_checking_shutdown);
                }
                _ => {}
            }
        }
        None
    }

    fn jump_target(start: usize, code: &[u8]) -> Option<usize> {
        let mut head = instructions(code).filter(|(it, _)| it.opcode() != Opcode::ENDBR64);
        let (first, end) = head.next()?;
        match first.opcode() {
            Opcode::JMP if displacement(&first) == Some(0) => {
                Some(usize::from_le_bytes(*code[end..].first_chunk()?))
            }
            Opcode::JMP => (start + end).checked_add_signed(immediate(first.operand(0))?),
            Opcode::MOV => {
                let (second, _) = head.next()?;
                let jumps_there =
                    second.opcode() == Opcode::JMP && second.operand(0) == first.operand(0);
                Some(immediate(first.operand(1)).filter(|_| jumps_there)? as usize)
            }
            _ => None,
        }
    }

    fn shifted(field: u32, shift: isize) -> Option<u32> {
        let displacement = field.cast_signed().checked_add(shift.try_into().ok()?)?;
        Some(displacement.cast_unsigned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: usize = 0x1000;
    const SLOT: usize = 0x2000;
    /// Its displacement looks like a call, and must not be taken for one.
    const CHECK: &[u8] = &[
        0x81, 0x3d, 0xff, 0x15, 0, 0, 0, 0xba, 0x1c, 0x32, 0x74, 0x6a,
    ];
    const FRAME: &[u8] = &[0x55, 0x48, 0x89, 0xe5];
    const CALL: &[u8] = &[0xff, 0x15];
    const JUMP: &[u8] = &[0xff, 0x25];

    fn code_at(entry: usize, parts: &[&[u8]]) -> Vec<u8> {
        let mut code = parts.concat();
        code.extend(((SLOT - entry - code.len() - 4) as u32).to_le_bytes());
        code
    }

    fn recognise(entry: usize, code: &[u8]) -> Option<Stub> {
        Native::recognise(entry, code, std::slice::from_ref(&(SLOT..SLOT + 8)))
    }

    fn stub(offset: usize, is_straight: bool) -> Option<Stub> {
        Some(Stub {
            field: ENTRY + offset,
            slot: SLOT,
            is_straight,
        })
    }

    #[test]
    fn finds_the_slot_in_each_shape() {
        let found = |parts| recognise(ENTRY, &code_at(ENTRY, parts));
        assert_eq!(found(&[CHECK, JUMP]), stub(14, true));
        assert_eq!(found(&[FRAME, CHECK, CALL]), stub(18, true));
        assert_eq!(found(&[CHECK, FRAME, CALL]), stub(18, true));
        let landing_pad = &[0xf3, 0x0f, 0x1e, 0xfa];
        let with_landing_pad = [landing_pad, CHECK, JUMP];
        assert_eq!(found(&with_landing_pad), stub(18, true));
        assert_eq!(found(&[CHECK, &[0x75, 0x20], JUMP]), stub(16, false));
    }

    #[test]
    fn finds_the_slot_behind_another_librarys_jump() {
        let near: &[u8] = &[0xe9, 0xfb, 0x0f, 0, 0];
        let far: &[u8] = &[0x48, 0xb8, 0, 0x20, 0, 0, 0, 0, 0, 0, 0xff, 0xe0];
        for jump in [near, far] {
            let mut code = code_at(ENTRY, &[CHECK, JUMP]);
            code[..jump.len()].copy_from_slice(jump);
            assert_eq!(Native::jump_target(ENTRY, &code), Some(0x2000));
            assert_eq!(recognise(ENTRY, &code), stub(14, false));
        }
    }

    #[test]
    fn refuses_what_it_cannot_patch_safely() {
        let found = |entry, parts| recognise(entry, &code_at(entry, parts));
        assert_eq!(found(ENTRY, &[CHECK, &[0xc3], JUMP]), None);
        assert_eq!(found(ENTRY, &[CHECK, &[0xe8, 0, 0, 0, 0], JUMP]), None);
        assert_eq!(recognise(ENTRY + 8, &code_at(ENTRY, &[CHECK, JUMP])), None);
    }

    #[test]
    fn a_shift_changes_the_upper_half_while_it_reaches() {
        assert_eq!(Native::shifted(0x1_2345, -0x2_0000), Some(0xffff_2345));
        assert_eq!(Native::shifted(0x1_2345, 0x7fff_0000), None);
    }
}

//! The recognisers of the driver's entry points. What they accept is patched while threads run it.

use std::ops::Range;

use super::runner::{Damage, Fuzzer};
use crate::patch::aarch64;
use crate::patch::stub::{InstructionSet, STRIDE, Stub};
use proptest::prelude::*;

const CODE: usize = 0x7f00_0000_0000;
const DATA: Range<usize> = CODE + 0x10_0000..CODE + 0x20_0000;
const SLOT: usize = DATA.start + 0x800;

fn recognise<I: InstructionSet>(entry: usize, code: &[u8]) -> Option<Stub> {
    I::recognise(entry, code, std::slice::from_ref(&DATA))
}

/// Whatever is accepted has a slot in the driver's data, which the patch moves and nothing else.
fn check_patch<I: InstructionSet>(entry: usize, mut code: Vec<u8>) -> Result<(), TestCaseError> {
    let Some(stub) = recognise::<I>(entry, &code) else {
        return Ok(());
    };
    prop_assert!(stub.slot % 8 == 0 && DATA.contains(&stub.slot));
    if stub.is_straight && DATA.contains(&(stub.slot + STRIDE)) {
        let field = code[stub.field - entry..].first_chunk_mut().unwrap();
        *field = I::shifted(u32::from_le_bytes(*field), STRIDE as isize)
            .unwrap()
            .to_le_bytes();
        let slot = stub.slot + STRIDE;
        prop_assert_eq!(recognise::<I>(entry, &code), Some(Stub { slot, ..stub }));
    }
    Ok(())
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn whatever_is_accepted_on_aarch64_can_be_patched() {
    let check = [
        0x9000_0802,
        0x5297_4001,
        0x72a6_4381,
        0xb940_0042,
        0x6b01_005f,
        0x5400_00a0,
    ];
    let branch = [0x9000_0801_u32, 0xf944_0021, 0xaa01_03f0, 0xd61f_0200];
    let code: Vec<u8> = check
        .into_iter()
        .chain(branch)
        .flat_map(u32::to_le_bytes)
        .collect();
    assert_eq!(
        recognise::<aarch64::Native>(CODE, &code).unwrap().slot,
        SLOT
    );
    Fuzzer::new().run(Damage::several(0..40), |damage| {
        check_patch::<aarch64::Native>(CODE, Damage::apply(&damage, &code))
    });
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use super::*;
    use crate::patch::x86_64::Native;

    /// A stub with `pushes` one-byte instructions before its call, and where its displacement is.
    fn stub_at(entry: usize, pushes: usize) -> (Vec<u8>, usize) {
        let check = [0x81, 0x3d, 1, 2, 3, 4, 0x00, 0xba, 0x1c, 0x32, 0x74, 0x6a];
        let mut code = [&check[..], &vec![0x50; pushes], &[0xff, 0x15]].concat();
        let field = entry + code.len();
        code.extend(((SLOT - field - 4) as u32).to_le_bytes());
        (code, field)
    }

    #[test]
    #[ignore = "needs a process of its own and the simulator: `make test-rust`"]
    fn a_stub_is_found_at_any_alignment() {
        Fuzzer::new().run((CODE..CODE + 64, 0..60usize), |(entry, pushes)| {
            let (code, field) = stub_at(entry, pushes);
            let found = recognise::<Native>(entry, &code).map(|stub| (stub.field, stub.slot));
            prop_assert_eq!(found, Some((field, SLOT)));
            Ok(())
        });
    }

    #[test]
    #[ignore = "needs a process of its own and the simulator: `make test-rust`"]
    fn whatever_is_accepted_can_be_patched() {
        let inputs = (CODE..CODE + 64, 0..8usize, Damage::several(0..30));
        Fuzzer::new().run(inputs, |(entry, pushes, damage)| {
            check_patch::<Native>(entry, Damage::apply(&damage, &stub_at(entry, pushes).0))
        });
    }
}

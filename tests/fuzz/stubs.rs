//! The recogniser of the driver's entry points. What it accepts is patched while other threads run it.

use std::ops::Range;

use gpumem::intercept::stub::Stub;
use proptest::prelude::*;

use crate::runner::{Damage, Fuzzer};

const CODE: usize = 0x7f00_0000_0000;
const DATA: Range<usize> = CODE + 0x10_0000..CODE + 0x20_0000;
const SLOT: usize = DATA.start + 0x800;
const PROLOGUE: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
const CALL: [u8; 2] = [0xff, 0x15];

/// A stub with `pushes` one-byte instructions before its call, and where its displacement is.
fn stub_at(entry: usize, pushes: usize) -> (Vec<u8>, usize) {
    let shutdown_check = [0x81, 0x3d, 1, 2, 3, 4, 0x00, 0xba, 0x1c, 0x32, 0x74, 0x6a];
    let mut code = [&PROLOGUE[..], &shutdown_check, &vec![0x50; pushes], &CALL].concat();
    let field = entry + code.len();
    code.extend(((SLOT - field - 4) as u32).to_le_bytes());
    (code, field)
}

fn is_in_one_cache_line(field: usize) -> bool {
    field / 64 == (field + 3) / 64
}

#[test]
fn a_stub_is_found_unless_its_displacement_crosses_a_cache_line() {
    Fuzzer::new().run((CODE..CODE + 64, 0..60usize), |(entry, pushes)| {
        let (code, field) = stub_at(entry, pushes);
        let found = Stub::recognise(entry, &code, &[DATA]).map(|stub| (stub.field, stub.slot));
        prop_assert_eq!(found, is_in_one_cache_line(field).then_some((field, SLOT)));
        Ok(())
    });
}

#[test]
fn whatever_is_accepted_is_a_call_through_the_drivers_data() {
    let inputs = (CODE..CODE + 64, 0..8usize, Damage::several(0..30));
    Fuzzer::new().run(inputs, |(entry, pushes, damage)| {
        let code = Damage::apply(&damage, &stub_at(entry, pushes).0);
        let Some(stub) = Stub::recognise(entry, &code, &[DATA]) else {
            return Ok(());
        };
        let displacement = stub.displacement_to(stub.slot).unwrap().to_le_bytes();
        let instruction = [&CALL[..], &displacement].concat();
        prop_assert!(code.starts_with(&PROLOGUE));
        prop_assert!(code[stub.field - entry - 2..].starts_with(&instruction));
        prop_assert!(is_in_one_cache_line(stub.field));
        prop_assert!(stub.slot % 8 == 0 && DATA.contains(&stub.slot));
        Ok(())
    });
}

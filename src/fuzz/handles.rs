//! The 64-byte IPC handle.

use super::exporter::{EXPORTER_ID, Exported, visit};
use super::runner::{Damage, Fuzzer};
use crate::capi::native::status::{GPUMEM_ERR_INVALID_ARGUMENT, GPUMEM_ERR_STALE_HANDLE};
use crate::ipc::IpcHandle;
use proptest::prelude::*;

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn only_our_magic_and_protocol_with_a_nonce_are_parsed() {
    let valid = [&b"GPM\x03"[..], &[0; 20], &[1], &[0; 39]].concat();
    Fuzzer::new().run(Damage::several(0..32), |damage| {
        let mut bytes = Damage::apply(&damage, &valid);
        bytes.resize(64, 0);
        let bytes: [u8; 64] = bytes.try_into().unwrap();
        let is_valid = bytes[..4] == valid[..4] && bytes[24..32] != [0; 8];
        let parsed = IpcHandle::parse(&bytes).map(IpcHandle::to_bytes);
        prop_assert_eq!(parsed.ok(), is_valid.then_some(bytes));
        Ok(())
    });
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn a_changed_handle_maps_nothing() {
    let fuzzer = Fuzzer::new();
    let exported = Exported::new(&fuzzer);
    fuzzer.run(Damage::several(0..64), |damage| {
        let mut bytes = Damage::apply(&damage, &exported.handle);
        bytes.resize(64, 0);
        bytes[EXPORTER_ID].copy_from_slice(&exported.handle[EXPORTER_ID]);
        let outcome = visit(bytes[..].try_into().unwrap());
        if exported.is_named_by(&bytes) {
            prop_assert_eq!(outcome, Ok(exported.buffer.clone()));
        } else {
            let refusals = [GPUMEM_ERR_INVALID_ARGUMENT, GPUMEM_ERR_STALE_HANDLE].map(Err);
            prop_assert!(refusals.contains(&outcome), "{outcome:x?}");
        }
        Ok(())
    });
}

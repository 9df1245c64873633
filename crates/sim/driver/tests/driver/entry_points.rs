//! Lookup, stubs and injected failures.

use crate::support::*;
use std::ffi::CStr;

fn look_up(name: &CStr, version: i32, flags: u32) -> *const u8 {
    let mut address = 1usize;
    ok!(cuGetProcAddress_v2(name, &mut address, version, flags, 0));
    address as *const u8
}

#[test]
fn lookup_follows_the_version_and_the_stream_flag() {
    assert_eq!(look_up(c"cuCtxCreate", 11030, 0), symbol!(cuCtxCreate_v2));
    assert_eq!(look_up(c"cuCtxCreate", 12000, 0), symbol!(cuCtxCreate_v3));
    assert_eq!(look_up(c"cuCtxCreate", 13000, 2), symbol!(cuCtxCreate_v4));
    assert_eq!(
        look_up(c"cuMemFreeAsync", 13000, 1),
        symbol!(cuMemFreeAsync)
    );
    assert_eq!(
        look_up(c"cuMemFreeAsync", 13000, 2),
        symbol!(cuMemFreeAsync_ptsz)
    );
    assert!(look_up(c"cuCtxRecordEvent", 12040, 0).is_null());
    assert!(look_up(c"cuMemFree_v2", 13000, 0).is_null());
}

#[test]
fn an_old_driver_lacks_new_calls() {
    on_gpu(&[("GPUMEM_SIM_DRIVER", "12000")], || {
        assert!(look_up(c"cuCtxRecordEvent", 12000, 0).is_null());
        assert_eq!(
            cu!(cuCtxRecordEvent(0, get!(cuEventCreate(0)))),
            NOT_SUPPORTED
        );
    });
}

#[test]
fn the_nth_call_fails_once_and_does_nothing() {
    on_gpu(&[], || {
        let name = c"cuMemAlloc_v2".as_ptr();
        // SAFETY: the name is a C string.
        assert_eq!(unsafe { gpumem_sim_fail(name, 2, UNKNOWN) }, 0);
        let allocate = |_| {
            ok!(cuCtxSynchronize());
            (
                cu!(cuMemAlloc_v2(&mut 0usize, 8)),
                gpumem_sim_fail_pending(),
            )
        };
        assert_eq!(
            std::array::from_fn(allocate),
            [(0, 1), (UNKNOWN, 0), (0, 0)]
        );
        assert_eq!(counts().allocations, 2);
        // SAFETY: as above.
        assert_eq!(unsafe { gpumem_sim_calls(name) }, 3);
    });
}

#[test]
fn arguments_on_the_stack_pass_through_stub_and_profiler() {
    on_gpu(&[], || {
        let (function, stream) = (
            get!(cuModuleGetFunction(get!(cuModuleLoadData(c"")), c"f")),
            get!(cuStreamCreate(0)),
        );
        gpumem_sim_profiler_attach();
        ok!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0));
        assert_eq!(
            cu!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 0, 0, stream, 0, 0)),
            INVALID_VALUE
        );
        assert_eq!(
            cu!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 99, 0, 0)),
            INVALID_HANDLE
        );
        gpumem_sim_profiler_detach();
        ok!(cuCtxSynchronize());
        assert_eq!(gpumem_sim_profiler_calls(), 3);
    });
}

#[cfg(target_arch = "x86_64")]
mod stubs {
    use super::*;

    fn code_of_free() -> [u8; 32] {
        // SAFETY: a stub is longer than this.
        unsafe { symbol!(cuMemFree_v2).cast::<[u8; 32]>().read_volatile() }
    }

    #[test]
    fn they_have_the_real_shape_until_displaced() {
        on_gpu(&[], || {
            let code = code_of_free();
            assert_eq!(
                code[..12],
                [
                    0x55, 0x48, 0x89, 0xe5, 0x41, 0x54, 0x48, 0x83, 0xec, 0x08, 0x81, 0x3d
                ]
            );
            assert_eq!(code[16..22], [0x00, 0xba, 0x1c, 0x32, 0x0f, 0x84]);
            assert_eq!(code[26..28], [0xff, 0x15]);
            gpumem_sim_profiler_attach();
            // SAFETY: the name is a C string.
            assert_eq!(unsafe { gpumem_sim_displace(c"cuMemFree_v2".as_ptr()) }, 0);
            ok!(cuMemFree_v2(get!(cuMemAlloc_v2(8))));
            assert_eq!((gpumem_sim_profiler_calls(), counts().allocations), (1, 0));
        });
    }

    #[test]
    fn an_old_driver_jumps_with_no_frame() {
        on_gpu(&[("GPUMEM_SIM_DRIVER", "12020")], || {
            let code = code_of_free();
            assert_eq!(
                (code[0], code[10], code[12], code[13]),
                (0x81, 0x74, 0xff, 0x25)
            );
            ok!(cuMemFree_v2(get!(cuMemAlloc_v2(8))));
        });
    }

    #[test]
    fn a_new_driver_checks_before_its_frame() {
        on_gpu(&[("GPUMEM_SIM_DRIVER", "13020")], || {
            let code = code_of_free();
            assert_eq!(
                (code[0], code[12], code[20], code[21]),
                (0x81, 0x55, 0xff, 0x15)
            );
            ok!(cuMemFree_v2(get!(cuMemAlloc_v2(8))));
        });
    }

    #[test]
    fn an_unknown_shape_has_no_slot() {
        on_gpu(&[("GPUMEM_SIM_STUBS", "unknown")], || {
            assert!(
                !code_of_free()[5..]
                    .windows(2)
                    .any(|pair| pair == [0xff, 0x15])
            );
            ok!(cuMemFree_v2(get!(cuMemAlloc_v2(8))));
        });
    }
}

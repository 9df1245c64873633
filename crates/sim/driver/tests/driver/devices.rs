//! What the settings make of the machine.

use crate::support::*;

#[test]
fn visible_devices_take_every_form() {
    // The list, whether devices are MIG instances, and the physical devices or cuInit's error.
    let cases: [(&str, &str, Status<&[u8]>); 9] = [
        ("2,0", "0", Ok(&[2, 0])),
        (" 1 , 3", "0", Ok(&[1, 3])),
        ("0,2,-1,1", "0", Ok(&[0, 2])),
        (
            "GPU-51a3,GPU-51a10000-0000-4000-8000-000000000002,9",
            "0",
            Ok(&[3, 1]),
        ),
        ("MIG-51a2", "1", Ok(&[2])),
        ("MIG-51a2", "0", Err(NO_DEVICE)),
        ("GPU-51a", "0", Err(NO_DEVICE)),
        ("", "0", Err(NO_DEVICE)),
        ("1,1", "0", Err(INVALID_DEVICE)),
    ];
    let Ok(case) = role().parse::<usize>() else {
        for (case, (list, mig, _)) in cases.into_iter().enumerate() {
            let settings = [
                ("CUDA_VISIBLE_DEVICES", list),
                ("GPUMEM_SIM_MIG", mig),
                ("GPUMEM_SIM_DEVICES", "4"),
            ];
            join(spawn(&case.to_string(), &settings));
        }
        return;
    };
    let physical = |device: usize| {
        let mut uuid = [0u8; 16];
        ok!(cuDeviceGetUuid_v2(&mut uuid, device));
        uuid[15] - 1
    };
    let code = cu!(cuInit(0));
    let seen = ensure(code == 0, code)
        .map(|()| Vec::from_iter((0..get!(cuDeviceGetCount())).map(physical)));
    assert_eq!(seen, cases[case].2.map(Vec::from));
}

#[test]
fn fabric_modes_differ_in_what_they_advertise_and_allow() {
    let modes = [
        ("unsupported", 0, NOT_SUPPORTED),
        ("not-permitted", 1, NOT_PERMITTED),
        ("not-supported", 1, NOT_SUPPORTED),
        ("working", 1, 0),
    ];
    let Some(&(_, advertised, code)) = modes.iter().find(|mode| mode.0 == role()) else {
        return modes
            .iter()
            .for_each(|mode| join(spawn(mode.0, &[("GPUMEM_SIM_FABRIC", mode.0)])));
    };
    ok!(cuInit(0));
    assert_eq!(get!(cuDeviceGetAttribute(128, 0)), advertised);
    assert_eq!(
        cu!(cuMemCreate(&mut 0usize, 2 * MIB, &properties(FABRIC), 0)),
        code
    );
}

#[test]
fn vmm_can_be_absent() {
    on_gpu(&[("GPUMEM_SIM_VMM", "0")], || {
        assert_eq!(get!(cuDeviceGetAttribute(102, 0)), 0);
        assert_eq!(
            cu!(cuMemCreate(&mut 0usize, 2 * MIB, &properties(0), 0)),
            NOT_SUPPORTED
        );
    });
}

#[test]
fn a_peer_writes_only_where_it_has_access() {
    on_gpu(
        &[("GPUMEM_SIM_DEVICES", "3"), ("GPUMEM_SIM_PEERS", "0,1")],
        || {
            assert_eq!(
                [
                    get!(cuDeviceCanAccessPeer(0, 1)),
                    get!(cuDeviceCanAccessPeer(0, 2))
                ],
                [1, 0]
            );
            let address = map(get!(cuMemCreate(2 * MIB, &properties(0), 0)), 2 * MIB);
            use_device(1);
            assert_eq!(cu!(cuMemsetD8_v2(address, 5, 8)), INVALID_VALUE);
            assert_eq!(
                [grant(address, 2 * MIB, 1), grant(address, 2 * MIB, 2)],
                [0, INVALID_DEVICE]
            );
            ok!(cuMemsetD8_v2(address, 5, 8));
            assert_eq!(byte_at(address), 5);
        },
    );
}

//! What each device can do, asked of the driver itself.

use anyhow::Result;
use serde::Serialize;

use super::check::{Check, Verdict};
use super::native::{Code, Driver};
use crate::sys::{self, CUmemAllocationProp, CUmemLocation};
use crate::text;

const ATTRIBUTE_COMPUTE_MODE: i32 = 20;

/// Whether a device can export memory by a fabric handle.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fabric {
    NotAdvertised,
    NotPermitted,
    /// The device advertises fabric handles, and refuses one for a reason other than permission.
    Refused,
    Working,
}

/// What the driver says of one device. The fields are part of `--json`.
#[derive(Debug, Clone, Serialize)]
pub struct Device {
    pub ordinal: i32,
    name: String,
    uuid: String,
    memory_bytes: usize,
    /// Whether the device supports virtual memory management.
    pub vmm: bool,
    fabric: Fabric,
    /// The devices whose memory this one can reach.
    pub peers: Vec<i32>,
    /// Whether the compute mode keeps a second process out.
    pub exclusive: bool,
}

/// Describes every visible device. CUDA must be initialised, but needs no context.
pub fn probe(driver: Driver) -> Result<Vec<Device>> {
    let count = driver.get(|count| driver.cuDeviceGetCount(count))?;
    (0..count)
        .map(|ordinal| probe_one(driver, ordinal, count))
        .collect()
}

fn probe_one(driver: Driver, ordinal: i32, count: i32) -> Result<Device> {
    // An older driver refuses an attribute that it does not know.
    let has = |attribute| {
        driver
            .get(|value| driver.cuDeviceGetAttribute(value, attribute, ordinal))
            .is_ok_and(|value| value != 0)
    };
    let mut peers = Vec::new();
    for peer in (0..count).filter(|&peer| peer != ordinal) {
        if driver.get(|can| driver.cuDeviceCanAccessPeer(can, ordinal, peer))? != 0 {
            peers.push(peer);
        }
    }
    let uuid = driver.get(|uuid| driver.cuDeviceGetUuid_v2(uuid, ordinal))?;
    let digits = format!("{:032x}", u128::from_be_bytes(uuid));
    let vmm = has(sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
    Ok(Device {
        ordinal,
        name: driver.device_name(ordinal)?,
        uuid: [0..8, 8..12, 12..16, 16..20, 20..32]
            .map(|part| &digits[part])
            .join("-"),
        memory_bytes: driver.get(|bytes| driver.cuDeviceTotalMem_v2(bytes, ordinal))?,
        vmm,
        fabric: match vmm && has(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) {
            true => try_fabric(driver, ordinal)?,
            false => Fabric::NotAdvertised,
        },
        peers,
        exclusive: has(ATTRIBUTE_COMPUTE_MODE),
    })
}

/// Creates and exports a small block, because a device advertises fabric handles even where they are
/// refused.
fn try_fabric(driver: Driver, ordinal: i32) -> Result<Fabric> {
    let kind = sys::CU_MEM_HANDLE_TYPE_FABRIC;
    let properties = CUmemAllocationProp {
        r#type: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: kind,
        location: CUmemLocation {
            r#type: sys::CU_MEM_LOCATION_TYPE_DEVICE,
            id: ordinal,
        },
        ..Default::default()
    };
    let (mut size, mut handle) = (0, 0);
    let mut code = driver.cuMemGetAllocationGranularity(
        &mut size,
        &properties,
        sys::CU_MEM_ALLOC_GRANULARITY_MINIMUM,
    )?;
    if code == Code(0) {
        code = driver.cuMemCreate(&mut handle, size, &properties, 0)?;
    }
    if code == Code(0) {
        code = driver.cuMemExportToShareableHandle(&mut [0; 64], handle, kind, 0)?;
        driver.ok(driver.cuMemRelease(handle))?;
    }
    Ok(match code.0 {
        sys::CUDA_SUCCESS => Fabric::Working,
        sys::CUDA_ERROR_NOT_PERMITTED => Fabric::NotPermitted,
        _ => Fabric::Refused,
    })
}

/// Gives a row for each device, and the checks of VMM, fabric handles and peer access.
pub fn checks(devices: &[Device]) -> Vec<Check> {
    let describe = |device: &Device| {
        let detail = format!(
            "{}, {}, {}",
            device.name,
            text::bytes(device.memory_bytes as u64),
            device.uuid
        );
        Check::ok(&format!("device {}", device.ordinal), detail)
    };
    let mut checks: Vec<Check> = devices.iter().map(describe).collect();
    checks.push(vmm(devices));
    checks.extend(fabric(devices));
    checks.extend((devices.len() > 1).then(|| peers(devices)));
    checks
}

/// Names the `wanted` devices as "every device" or "device 0, 2". Gives `None` if there is none.
fn which(devices: &[Device], wanted: impl Fn(&Device) -> bool) -> Option<String> {
    let found: Vec<_> = devices
        .iter()
        .filter(|device| wanted(device))
        .map(|device| device.ordinal.to_string())
        .collect();
    match found.len() {
        0 => None,
        all if all == devices.len() => Some("every device".into()),
        _ => Some(format!("device {}", found.join(", "))),
    }
}

fn vmm(devices: &[Device]) -> Check {
    match which(devices, |device| !device.vmm) {
        None => Check::ok("VMM", "supported on every device"),
        Some(which) => Check::warning(
            "VMM",
            format!("missing on {which}, so ncclMemAlloc gives plain cudaMalloc memory there"),
            "Use a GPU with virtual memory management; under a hypervisor, pass the whole GPU through.",
        ),
    }
}

fn fabric(devices: &[Device]) -> Vec<Check> {
    const NAME: &str = "fabric";
    let fallback = "gpumem uses descriptors, which serve one node";
    let note = |detail| Check::new(Verdict::Note, NAME, detail);
    let check = |state| {
        let which = which(devices, |device| device.fabric == state)?;
        Some(match state {
            Fabric::Working => Check::ok(NAME, format!("advertised and permitted on {which}")),
            Fabric::NotAdvertised => note(format!("not advertised on {which}; {fallback}")),
            Fabric::NotPermitted => note(format!("advertised but not permitted on {which}; {fallback}"))
                .fix("Only for NVLink between nodes: give this user a channel in /dev/nvidia-caps-imex-channels."),
            Fabric::Refused => note(format!("advertised but refused on {which}; {fallback}"))
                .fix("Only for NVLink between nodes: see that the nvidia-imex service runs."),
        })
    };
    [
        Fabric::Working,
        Fabric::NotAdvertised,
        Fabric::NotPermitted,
        Fabric::Refused,
    ]
    .into_iter()
    .filter_map(check)
    .collect()
}

fn peers(devices: &[Device]) -> Check {
    const NAME: &str = "peer access";
    let reached: usize = devices.iter().map(|device| device.peers.len()).sum();
    let possible = devices.len() * (devices.len() - 1);
    if reached == possible {
        return Check::ok(NAME, "every device reaches every other");
    }
    Check::new(Verdict::Note, NAME, format!("{reached} of {possible} directions; a buffer cannot be mapped across the others"))
        .fix("Place ranks that share buffers on devices that reach each other; `nvidia-smi topo -m` shows the links.")
}

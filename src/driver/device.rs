//! Devices, by their ordinal in this process.

use super::Device;
use super::loader::{entry_points, output};
use super::sys::{self, CUuuid};
use crate::base::error::Result;

entry_points! { unobserved;
    fn cuDeviceGetCount(count: &mut i32);
    fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: Device);
    fn cuDeviceGetUuid_v2(uuid: &mut CUuuid, device: Device);
    fn cuDeviceGetUuid(uuid: &mut CUuuid, device: Device);
    fn cuDeviceTotalMem_v2(bytes: &mut usize, device: Device);
    fn cuDeviceCanAccessPeer(can: &mut i32, device: Device, peer: Device);
}

impl Device {
    pub fn count() -> Result<usize> {
        Ok(output(cuDeviceGetCount)?.max(0) as usize)
    }

    pub fn attribute(self, attribute: i32) -> Result<i32> {
        output(|value| cuDeviceGetAttribute(value, attribute, self))
    }

    /// Whether the device advertises fabric handles. The process may still lack the permission to use them.
    pub fn advertises_fabric(self) -> Result<bool> {
        match self.attribute(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) {
            // A driver from before CUDA 12.3 does not know the attribute.
            Err(error) if error.driver_code() == Some(sys::CUDA_ERROR_INVALID_VALUE) => Ok(false),
            answer => Ok(answer? != 0),
        }
    }

    /// The device's UUID. A MIG instance has one of its own.
    pub fn uuid(self) -> Result<CUuuid> {
        output(|uuid| cuDeviceGetUuid_v2(uuid, self))
    }

    /// The UUID of the whole card, for a MIG instance too.
    pub fn card_uuid(self) -> Result<CUuuid> {
        output(|uuid| cuDeviceGetUuid(uuid, self))
    }

    pub fn total_memory(self) -> Result<usize> {
        output(|bytes| cuDeviceTotalMem_v2(bytes, self))
    }

    pub fn can_access(self, owner: Device) -> Result<bool> {
        Ok(output(|can| cuDeviceCanAccessPeer(can, self, owner))? != 0)
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "device {}", self.0)
    }
}

/// Formats a UUID as `nvidia-smi -L` prints it.
pub fn format_uuid(uuid: &CUuuid) -> String {
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex(&uuid[group]));
    format!("GPU-{}", groups.join("-"))
}

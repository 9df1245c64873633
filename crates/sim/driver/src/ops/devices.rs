//! Finds a device by its number, and says which devices reach each other.

use crate::model::Gpu;
use crate::model::devices::Device;
use gpumem_sim_common::status::*;

impl Gpu {
    /// Checks a caller's device number.
    pub fn ordinal(&self, device: i32) -> Status<usize> {
        usize::try_from(device)
            .ok()
            .filter(|&it| it < self.devices.len())
            .ok_or(INVALID_DEVICE)
    }

    pub fn device(&mut self, device: i32) -> Status<&mut Device> {
        let ordinal = self.ordinal(device)?;
        Ok(&mut self.devices[ordinal])
    }

    pub fn ordinal_of_physical(&self, physical: usize) -> Status<usize> {
        self.devices
            .iter()
            .position(|it| it.physical == physical)
            .ok_or(INVALID_DEVICE)
    }

    /// Whether `device` can be given access to the memory of `peer`. A device always reaches itself.
    pub fn can_reach(&self, device: usize, peer: usize) -> bool {
        let both = 1 << self.devices[device].physical | 1 << self.devices[peer].physical;
        let settings = &self.driver.settings;
        device == peer
            || !settings.mig
                && settings
                    .peer_groups
                    .iter()
                    .any(|group| group & both == both)
    }
}

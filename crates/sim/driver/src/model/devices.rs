//! The devices that a process sees.

use super::handle::{Handle, new_handle};
use gpumem_sim_common::settings::{Settings, uuid_text};
use gpumem_sim_common::status::*;

pub struct Device {
    pub physical: usize,
    /// The primary context's handle, which stays the same through every release and reset.
    pub primary: Handle,
    pub primary_retains: usize,
    pub primary_flags: u32,
    pub default_pool: Option<Handle>,
    pub current_pool: Option<Handle>,
}

pub fn visible(settings: &Settings) -> Status<Vec<Device>> {
    let physical = match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(list) => parse_list(settings, &list.to_string_lossy())?,
        None => (0..settings.devices).collect(),
    };
    ensure(!physical.is_empty(), NO_DEVICE)?;
    let device = |physical| Device {
        physical,
        primary: new_handle(),
        primary_retains: 0,
        primary_flags: 0,
        default_pool: None,
        current_pool: None,
    };
    Ok(physical.into_iter().map(device).collect())
}

/// Reads `CUDA_VISIBLE_DEVICES`. An invalid entry ends the list, and a repeated one is an error.
fn parse_list(settings: &Settings, list: &str) -> Status<Vec<usize>> {
    let mut devices = Vec::new();
    for device in list
        .split(',')
        .map_while(|entry| parse_entry(settings, entry.trim()))
    {
        ensure(!devices.contains(&device), INVALID_DEVICE)?;
        devices.push(device);
    }
    Ok(devices)
}

fn parse_entry(settings: &Settings, entry: &str) -> Option<usize> {
    // The older MIG form is MIG-GPU-<uuid>/<instance>/<instance>.
    let old_mig = entry
        .strip_prefix("MIG-GPU-")
        .and_then(|rest| rest.strip_suffix("/0/0"));
    let mig = old_mig
        .or(entry.strip_prefix("MIG-"))
        .filter(|_| settings.mig);
    if let Some(prefix) = mig.or(entry.strip_prefix("GPU-")) {
        let prefix = prefix.to_ascii_lowercase();
        let mut matches = (0..settings.devices).filter(|&it| uuid_text(it).starts_with(&prefix));
        return matches
            .next()
            .filter(|_| !prefix.is_empty() && matches.next().is_none());
    }
    let digits = entry.split(|c: char| !c.is_ascii_digit()).next()?;
    digits
        .parse()
        .ok()
        .filter(|&index| index < settings.devices)
}

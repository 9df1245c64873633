//! The devices that this process sees, and their ids across the ranks of a node.

use std::sync::OnceLock;

use crate::base::config::settings;
use crate::base::error::{Result, invalid};
use crate::base::sync::get_or_try_init;
use crate::driver::sys::CUuuid;
use crate::driver::{Context, Device, nvml};

#[derive(Debug)]
pub struct Info {
    pub uuid: CUuuid,
    pub total_memory: usize,
    accessors: OnceLock<Vec<Device>>,
}

static DEVICES: OnceLock<Vec<Info>> = OnceLock::new();

/// Gives the visible devices, which are listed once. The driver must be initialised.
#[inline]
pub fn all() -> Result<&'static [Info]> {
    let describe = |device: Device| {
        Ok(Info {
            uuid: device.uuid()?,
            total_memory: device.total_memory()?,
            accessors: OnceLock::new(),
        })
    };
    let list = || {
        (0..Device::count()? as i32)
            .map(Device)
            .map(describe)
            .collect()
    };
    get_or_try_init(&DEVICES, list).map(Vec::as_slice)
}

/// Whether [`all`] has succeeded: false until gpumem has started, and for good where there is no GPU.
#[inline]
pub fn are_listed() -> bool {
    DEVICES.get().is_some()
}

pub fn count() -> Result<usize> {
    Ok(all()?.len())
}

pub fn each() -> Result<impl Iterator<Item = Device>> {
    Ok((0..count()? as i32).map(Device))
}

#[inline]
pub fn get(device: Device) -> Result<&'static Info> {
    let all = all()?;
    let info = usize::try_from(device.0)
        .ok()
        .and_then(|index| all.get(index));
    info.ok_or_else(|| {
        invalid!(
            "there is no {device}: this process sees {} devices",
            all.len()
        )
    })
}

#[inline]
pub fn check(ordinal: i32) -> Result<Device> {
    get(Device(ordinal)).map(|_| Device(ordinal))
}

/// Gives the current device as `cudaGetDevice` does: device 0 on a thread with no context.
pub fn current() -> Result<Device> {
    match Context::current()? {
        Some(_) => Context::current_device(),
        None => Ok(Device(0)),
    }
}

pub fn with_uuid(uuid: &CUuuid) -> Result<Option<Device>> {
    let index = all()?.iter().position(|info| info.uuid == *uuid);
    Ok(index.map(|index| Device(index as i32)))
}

/// The devices that are given access to `owner`'s memory: itself, and its capable peers unless
/// `GPUMEM_PEER_ACCESS` is off.
pub fn accessors(owner: Device) -> Result<&'static [Device]> {
    let list = || {
        let mut accessors = vec![owner];
        for peer in each()?.filter(|&peer| peer != owner && settings().peer_access) {
            if peer.can_access(owner)? {
                accessors.push(peer);
            }
        }
        Ok(accessors)
    };
    get_or_try_init(&get(owner)?.accessors, list).map(Vec::as_slice)
}

/// For each device, a small id that is the same in every rank of the node.
pub fn global_ids() -> Result<&'static [i32]> {
    static IDS: OnceLock<Vec<i32>> = OnceLock::new();
    get_or_try_init(&IDS, find_global_ids).map(Vec::as_slice)
}

fn find_global_ids() -> Result<Vec<i32>> {
    let cards: Vec<CUuuid> = each()?.map(Device::card_uuid).collect::<Result<_>>()?;
    let visible = std::env::var_os("CUDA_VISIBLE_DEVICES");
    let visible = visible.as_ref().map(|list| list.to_string_lossy());
    // NVML is asked even for a list of numbers, since another rank may name the same card by its UUID.
    let ids = nvml::indices(&cards).filter(|ids| are_distinct(ids));
    let ids = ids.or_else(|| match &visible {
        Some(list) => listed_indices(list, cards.len()),
        None => Some((0..cards.len() as i32).collect()),
    });
    Ok(ids.unwrap_or_else(|| {
        log::warn!(
            "CUDA_VISIBLE_DEVICES names devices that NVML cannot number; global device ids are \
             this process's own ordinals and may differ between ranks"
        );
        (0..cards.len() as i32).collect()
    }))
}

/// Gives the first `count` entries of `list`, if each starts with a distinct number as the driver requires.
pub fn listed_indices(list: &str, count: usize) -> Option<Vec<i32>> {
    let index = |entry: &str| {
        let entry = entry.trim_start();
        let entry = entry.strip_prefix('+').unwrap_or(entry);
        let digits = entry.split(|c: char| !c.is_ascii_digit()).next()?;
        digits.parse::<u8>().ok().map(i32::from)
    };
    let ids: Vec<i32> = list
        .split(',')
        .take(count)
        .map(index)
        .collect::<Option<_>>()?;
    (ids.len() == count && are_distinct(&ids)).then_some(ids)
}

fn are_distinct(ids: &[i32]) -> bool {
    (0..ids.len()).all(|index| !ids[..index].contains(&ids[index]))
}

#[cfg(test)]
mod tests {
    use super::listed_indices;

    #[test]
    fn numbers_are_read_up_to_the_drivers_count() {
        assert_eq!(listed_indices(" 3, 1 ,-1,0", 2), Some(vec![3, 1]));
        assert_eq!(listed_indices("1gpu2,2ampere", 2), Some(vec![1, 2]));
        assert_eq!(listed_indices("", 0), Some(vec![]));
    }

    #[test]
    fn names_and_short_lists_give_no_ids() {
        assert_eq!(listed_indices("0,GPU-8932f937", 2), None);
        assert_eq!(listed_indices("MIG-1", 1), None);
        assert_eq!(listed_indices("0", 2), None);
    }
}

//! What the program asks for, and the defaults from the environment.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::str::FromStr;

use rustix::rand::{GetRandomFlags, getrandom};

use super::handle::HandleType;
use super::layout::MAX_DEVICES;
use crate::base::error::{Error, Result, invalid};
use crate::driver::Device;

const DEFAULT_CLOCK_BUFFER_SIZE: u16 = 1024;
/// The first of these variables that mentions fabric handles decides the handle type.
const PYTORCH_VARIABLES: [&str; 2] = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];

/// The ranks of this process's devices among all that the sanitizer watches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    ranks: BTreeMap<Device, usize>,
    devices: usize,
}

impl Topology {
    /// Checks and takes pairs of a device's ordinal and its rank. `devices` counts those of all processes.
    pub fn new(pairs: impl IntoIterator<Item = (i32, i32)>, devices: i32) -> Result<Topology> {
        let limit = MAX_DEVICES as i32;
        if !(1..=limit).contains(&devices) {
            return Err(invalid!("num_devices must be 1 to {limit}, not {devices}"));
        }
        let mut ranks = BTreeMap::new();
        for (ordinal, rank) in pairs {
            if !(0..limit).contains(&ordinal) {
                return Err(invalid!(
                    "a CUDA device must be in [0, {limit}), not {ordinal}"
                ));
            }
            if !(0..devices).contains(&rank) {
                return Err(invalid!("a rank must be in [0, {devices}), not {rank}"));
            }
            if ranks.values().any(|&taken| taken == rank as usize) {
                return Err(invalid!(
                    "rank {rank} is assigned to more than one CUDA device"
                ));
            }
            if ranks.insert(Device(ordinal), rank as usize).is_some() {
                return Err(invalid!("device {ordinal} is given more than one rank"));
            }
        }
        if ranks.is_empty() {
            return Err(invalid!("device_ranks must not be empty"));
        }
        let devices = devices as usize;
        Ok(Topology { ranks, devices })
    }

    /// Gives the topology in which each of `count` visible devices has its ordinal for a rank.
    pub fn of_visible(count: usize) -> Result<Topology> {
        match count as i32 {
            0 => Err(Error::NoDevice("no GPU is visible".into())),
            _ if count > MAX_DEVICES => Err(Error::Limit(format!(
                "{count} devices are visible, and GSan holds {MAX_DEVICES}: configure device_ranks"
            ))),
            count => Topology::new((0..count).zip(0..count), count),
        }
    }

    pub fn devices(&self) -> usize {
        self.devices
    }

    pub fn rank_of(&self, device: Device) -> Result<usize> {
        let rank = self.ranks.get(&device).copied();
        rank.ok_or_else(|| invalid!("no GSan device rank configured for CUDA {device}"))
    }

    pub fn check_rank(&self, rank: i32) -> Result<usize> {
        let checked = usize::try_from(rank).ok().filter(|&r| r < self.devices);
        checked.ok_or_else(|| invalid!("a rank must be in [0, {}), not {rank}", self.devices))
    }

    pub fn local_device(&self, rank: usize) -> Option<Device> {
        let mut pairs = self.ranks.iter();
        pairs.find_map(|(&device, &own)| (own == rank).then_some(device))
    }
}

/// The program's choices. In an update, `None` leaves a choice as it was.
#[derive(Debug, Clone)]
pub struct Options {
    pub topology: Option<Topology>,
    pub seed: Option<u32>,
    pub clock_buffer_size: Option<NonZeroU16>,
    pub handle_type: Option<HandleType>,
}

impl Options {
    pub const DEFAULTS: Options = Options {
        topology: None,
        seed: None,
        clock_buffer_size: None,
        handle_type: None,
    };

    pub fn update(&mut self, newer: Options) {
        self.topology = newer.topology.or(self.topology.take());
        self.seed = newer.seed.or(self.seed);
        self.clock_buffer_size = newer.clock_buffer_size.or(self.clock_buffer_size);
        self.handle_type = newer.handle_type.or(self.handle_type);
    }

    pub fn seed(&self) -> Result<u32> {
        if let Some(seed) = chosen(self.seed, "TRITON_GSAN_SEED", "0 to 4294967295")? {
            return Ok(seed);
        }
        let mut bytes = [0; 4];
        getrandom(&mut bytes, GetRandomFlags::empty()).map_err(Error::system("getrandom"))?;
        Ok(u32::from_ne_bytes(bytes))
    }

    pub fn clock_buffer_size(&self) -> Result<u16> {
        let variable = "TRITON_GSAN_CLOCK_BUFFER_SIZE";
        let size = chosen(self.clock_buffer_size, variable, "1 to 65535")?;
        Ok(size.map_or(DEFAULT_CLOCK_BUFFER_SIZE, NonZeroU16::get))
    }

    pub fn handle_type(&self) -> HandleType {
        let from_pytorch = |name| pytorch_handle_type(&std::env::var(name).ok()?);
        self.handle_type
            .or_else(|| PYTORCH_VARIABLES.into_iter().find_map(from_pytorch))
            .unwrap_or(HandleType::Descriptor)
    }
}

/// The configured value, or else the variable's.
fn chosen<T: FromStr>(configured: Option<T>, variable: &str, range: &str) -> Result<Option<T>> {
    let Some(text) = std::env::var_os(variable).filter(|_| configured.is_none()) else {
        return Ok(configured);
    };
    match text.to_string_lossy().trim().parse() {
        Ok(value) => Ok(Some(value)),
        Err(_) => Err(invalid!("{variable} must be {range}, not {text:?}")),
    }
}

fn pytorch_handle_type(options: &str) -> Option<HandleType> {
    let mut pairs = options.rsplit(',').filter_map(|pair| pair.split_once(':'));
    let (_, value) = pairs.find(|(key, _)| key.trim() == "fabric_handles")?;
    Some(match value.trim() {
        "True" => HandleType::Fabric,
        _ => HandleType::Descriptor,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use HandleType::{Descriptor, Fabric};

    #[test]
    fn pytorch_options_are_read_by_key() {
        for (options, expected) in [
            ("fabric_handles:True", Some(Fabric)),
            ("a:[1:2,3:4], fabric_handles : True ,b:1", Some(Fabric)),
            ("fabric_handles:True,fabric_handles:False", Some(Descriptor)),
            ("fabric_handles:Truely", Some(Descriptor)),
            ("no_fabric_handles:True", None),
            ("", None),
        ] {
            assert_eq!(pytorch_handle_type(options), expected, "{options}");
        }
    }
}

//! The simulated machine, as the `GPUMEM_SIM_*` variables describe it.

use crate::status::{INVALID_VALUE, Status};

/// The most devices that can be simulated, since a set of devices is a `u64` with one bit for each.
pub const MAX_DEVICES: usize = 64;
/// The unit of device memory.
pub const PAGE: usize = 2 << 20;
/// The version of the runtime, and of the driver unless a setting gives another.
pub const CUDA_VERSION: i32 = 13000;
const NEWEST_DRIVER: i32 = 13050;
pub const NODE_VARIABLE: &str = "GPUMEM_SIM_NODE";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fabric {
    Unsupported,
    NotPermitted,
    NotSupported,
    Working,
}

pub struct Settings {
    pub devices: usize,
    pub memory: usize,
    /// The device memory that each context takes.
    pub context: usize,
    /// Sets of physical devices that reach each other.
    pub peer_groups: Vec<u64>,
    pub fabric: Fabric,
    pub vmm: bool,
    pub mig: bool,
    pub driver: i32,
}

impl Settings {
    pub fn from_env() -> Status<Self> {
        let count = |text: &str| text.parse().ok().filter(|&count| count <= MAX_DEVICES);
        let modes = "unsupported, not-permitted, not-supported or working";
        Ok(Self {
            devices: read("DEVICES", 2, "0 to 64", count)?,
            memory: read("MEMORY", 8 << 30, "a size from 2M to 1T", memory)?,
            context: read("CONTEXT", 0, "a size from 2M to 1T", memory)?,
            peer_groups: read("PEERS", vec![u64::MAX], "all, none or like 0,1;2,3", groups)?,
            fabric: read("FABRIC", Fabric::NotPermitted, modes, fabric)?,
            vmm: read("VMM", true, "0 or 1", switch)?,
            mig: read("MIG", false, "0 or 1", switch)?,
            driver: driver_version()?,
        })
    }

    /// The name of a physical device in `CUDA_VISIBLE_DEVICES` and NVML.
    pub fn device_name(&self, physical: usize) -> String {
        format!(
            "{}-{}",
            if self.mig { "MIG" } else { "GPU" },
            uuid_text(physical)
        )
    }
}

pub fn driver_version() -> Status<i32> {
    let version = |text: &str| {
        text.parse()
            .ok()
            .filter(|v| (12000..=NEWEST_DRIVER).contains(v))
    };
    read("DRIVER", CUDA_VERSION, "12000 to 13050", version)
}

/// The shape of the entry points' code: A before CUDA 12.9, B before 13.2, and C from then on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stubs {
    A,
    B,
    C,
    Unknown,
}

pub fn stubs() -> Status<Stubs> {
    let chosen = read(
        "STUBS",
        None,
        "real, A, B, C or unknown",
        |text| match text {
            "real" => Some(None),
            "a" => Some(Some(Stubs::A)),
            "b" => Some(Some(Stubs::B)),
            "c" => Some(Some(Stubs::C)),
            "unknown" => Some(Some(Stubs::Unknown)),
            _ => None,
        },
    )?;
    Ok(chosen.unwrap_or(match driver_version()? {
        ..12090 => Stubs::A,
        12090..13020 => Stubs::B,
        13020.. => Stubs::C,
    }))
}

/// Puts this process and its descendants in a node of their own, unless they have one. Call this only at load
/// time, since it sets an environment variable.
pub extern "C" fn name_default_node() {
    if std::env::var_os(NODE_VARIABLE).is_none() {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let name = format!("{}-{}", std::process::id(), now.as_nanos());
        // SAFETY: a linked program has one thread while its libraries load. One that loads the
        // simulator later, beside threads that read the environment, must set the variable itself.
        unsafe { std::env::set_var(NODE_VARIABLE, name) };
    }
}

pub fn uuid(physical: usize) -> [u8; 16] {
    let first = 0x51a0_0000_0000_4000_8000_0000_0000_0001_u128;
    (first + physical as u128 * ((1 << 112) + 1)).to_be_bytes()
}

pub fn uuid_text(physical: usize) -> String {
    let mut text = format!("{:032x}", u128::from_be_bytes(uuid(physical)));
    for position in [20, 16, 12, 8] {
        text.insert(position, '-');
    }
    text
}

fn read<T>(name: &str, default: T, expected: &str, parse: fn(&str) -> Option<T>) -> Status<T> {
    let value = std::env::var_os(format!("GPUMEM_SIM_{name}")).unwrap_or_default();
    let text = value.to_string_lossy().trim().to_ascii_lowercase();
    if text.is_empty() {
        return Ok(default);
    }
    parse(&text).ok_or_else(|| {
        eprintln!("gpumem simulator: GPUMEM_SIM_{name} is {value:?}; expected {expected}");
        INVALID_VALUE
    })
}

fn memory(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let unit = unit.trim().trim_end_matches(['b', 'i']);
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&known| known == unit)?;
    let bytes = number
        .parse::<usize>()
        .ok()?
        .checked_mul(1 << (10 * power))?;
    (PAGE..=1 << 40)
        .contains(&bytes)
        .then_some(bytes / PAGE * PAGE)
}

fn groups(text: &str) -> Option<Vec<u64>> {
    let add = |set: u64, index: &str| Some(set | 1u64.checked_shl(index.trim().parse().ok()?)?);
    match text {
        "all" => Some(vec![u64::MAX]),
        "none" => Some(Vec::new()),
        _ => text
            .split(';')
            .map(|group| group.split(',').try_fold(0, add))
            .collect(),
    }
}

fn fabric(text: &str) -> Option<Fabric> {
    match text {
        "unsupported" => Some(Fabric::Unsupported),
        "not-permitted" => Some(Fabric::NotPermitted),
        "not-supported" => Some(Fabric::NotSupported),
        "working" => Some(Fabric::Working),
        _ => None,
    }
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "on" | "true" | "yes" => Some(true),
        "0" | "off" | "false" | "no" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_and_stay_in_range() {
        assert_eq!(memory("4 gib"), Some(4 << 30));
        assert_eq!(memory("5m"), Some(4 << 20));
        for bad in ["1m", "2t", "g", "4x", "-4g", "99999999999999999999t"] {
            assert_eq!(memory(bad), None, "{bad}");
        }
    }

    #[test]
    fn peer_groups_are_sets_of_devices() {
        assert_eq!(groups("0, 1;2,3"), Some(vec![0b11, 0b1100]));
        assert_eq!(groups("0,64"), None);
    }

    #[test]
    fn uuids_have_the_documented_form() {
        assert_eq!(uuid_text(1), "51a10000-0000-4000-8000-000000000002");
    }
}

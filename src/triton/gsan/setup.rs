//! The process's configuration, and the runtime state of each rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::handle::{self, Exported, HandleType, Received};
use super::layout::{LAYOUTS, Layout, StateShape};
use super::options::{Options, Topology};
use super::segment::Segment;
use super::space::Space;
use crate::base::error::{Error, Result, invalid};
use crate::base::sync::{Mutex, Rank};
use crate::driver::kernel::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use crate::driver::sys::{self, CUmemAllocationProp};
use crate::driver::{Context, Device, copy, devices, vmm};
use crate::order::contexts;
use crate::triton::context;

static SETUP: Mutex<Setup> = Mutex::new(
    Rank::GsanSetup,
    Setup {
        layout: &LAYOUTS[0],
        options: Options::DEFAULTS,
        is_frozen: false,
        space: None,
        sites: BTreeMap::new(),
    },
);
/// The state of other processes' ranks. This lock is taken after `SETUP`.
static PEERS: Mutex<BTreeMap<usize, Segment>> = Mutex::new(Rank::GsanPeers, BTreeMap::new());

struct Setup {
    layout: &'static Layout,
    options: Options,
    is_frozen: bool,
    space: Option<Arc<Space>>,
    sites: BTreeMap<Device, Arc<Site>>,
}

/// What the first use of any device settles for all of them.
#[derive(Debug, Clone)]
pub struct Runtime {
    topology: Topology,
    shape: StateShape,
    seed: u32,
    pub handle_type: HandleType,
    pub space: Arc<Space>,
}

/// A device of this process with its state mapped.
#[derive(Debug)]
pub struct Site {
    // The state drops before the runtime, which holds the reservation.
    state: Segment,
    pub properties: CUmemAllocationProp,
    pub granularity: usize,
    pub runtime: Runtime,
}

impl Setup {
    fn topology(&self) -> Result<Topology> {
        match &self.options.topology {
            Some(topology) => Ok(topology.clone()),
            None => Topology::of_visible(devices::count()?),
        }
    }

    fn space(&self) -> Result<Arc<Space>> {
        let existing = self.space.clone();
        existing.map_or_else(|| Space::reserve(self.layout), Ok)
    }

    fn runtime(&self) -> Option<&Runtime> {
        self.sites.values().next().map(|site| &site.runtime)
    }

    /// Makes the device's site without changing the setup. Dropping the site undoes it.
    fn prepare(&self, device: Device) -> Result<Site> {
        let topology = self.topology()?;
        let rank = topology.rank_of(device)?;
        let sms = device.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let runtime = match self.runtime() {
            Some(runtime) if i32::from(runtime.shape.sms) != sms => {
                return Err(Error::Unsupported(format!(
                    "{device} has {sms} SMs, but GSan's state is laid out for the {} of the first \
                     device used",
                    runtime.shape.sms
                )));
            }
            Some(runtime) => runtime.clone(),
            None => Runtime {
                shape: StateShape::new(sms, topology.devices(), self.options.clock_buffer_size()?)?,
                topology,
                seed: self.options.seed()?,
                handle_type: self.options.handle_type(),
                space: self.space()?,
            },
        };
        Site::new(device, rank, runtime)
    }
}

impl Site {
    fn new(device: Device, rank: usize, runtime: Runtime) -> Result<Site> {
        let _entered = context::enter(device)?;
        let properties = vmm::properties(device, runtime.handle_type as u32, false);
        let granularity = vmm::granularity(&properties, sys::CU_MEM_ALLOC_GRANULARITY_MINIMUM)?;
        let start = runtime.space.state_address(rank);
        let range = start..start + runtime.shape.size().next_multiple_of(granularity);
        let site = Site {
            state: handle::create(range, &properties)?,
            properties,
            granularity,
            runtime,
        };
        site.initialize_state()?;
        Ok(site)
    }

    fn initialize_state(&self) -> Result<()> {
        let Runtime { shape, space, .. } = &self.runtime;
        let seed = self.runtime.seed;
        let head = shape.global_state(space.reserve_base(), space.globals_base(), seed);
        copy::initialize(self.state.range(), &head)
    }
}

/// Runs `work` with the device's state mapped. A device's first use takes effect, and freezes the
/// configuration, only if `work` succeeds.
pub fn on_device<T>(device: Device, work: impl FnOnce(&Site) -> Result<T>) -> Result<T> {
    let mut setup = SETUP.lock();
    if let Some(site) = setup.sites.get(&device).cloned() {
        drop(setup);
        return work(&site);
    }
    let site = setup.prepare(device)?;
    let value = work(&site)?;
    setup.is_frozen = true;
    setup.space = Some(site.runtime.space.clone());
    setup.sites.insert(device, Arc::new(site));
    Ok(value)
}

/// Chooses Triton's layout. Fails if addresses are already reserved for another one.
pub fn select_layout(layout: &'static Layout) -> Result<()> {
    let mut setup = SETUP.lock();
    if setup.space.is_some() && setup.layout != layout {
        return Err(Error::Unsupported(format!(
            "addresses are already reserved with the layout of Triton {}, so it cannot become {}",
            setup.layout.release, layout.release
        )));
    }
    setup.layout = layout;
    Ok(())
}

pub fn layout() -> &'static Layout {
    SETUP.lock().layout
}

pub fn configure(options: Options) -> Result<()> {
    let mut setup = SETUP.lock();
    if setup.is_frozen {
        return Err(Error::Unsupported(
            "the GSan configuration is already frozen".into(),
        ));
    }
    setup.options.update(options);
    Ok(())
}

/// Fixes the topology, and makes every later [`configure`] fail.
pub fn freeze() -> Result<()> {
    let mut setup = SETUP.lock();
    setup.options.topology = Some(setup.topology()?);
    setup.is_frozen = true;
    Ok(())
}

/// Gives the reserved addresses, and reserves them if need be. That does not freeze the configuration.
pub fn space() -> Result<Arc<Space>> {
    let mut setup = SETUP.lock();
    let space = setup.space()?;
    Ok(setup.space.insert(space).clone())
}

pub fn rank_of(device: Device) -> Result<usize> {
    SETUP.lock().topology()?.rank_of(device)
}

/// The address and shape of a rank's state, whether it is local or imported.
pub fn state_of(rank: i32) -> Result<(usize, StateShape)> {
    let setup = SETUP.lock();
    let topology = setup.topology()?;
    let rank = topology.check_rank(rank)?;
    let is_mapped = match topology.local_device(rank) {
        Some(device) => setup.sites.contains_key(&device),
        None => PEERS.lock().contains_key(&rank),
    };
    let runtime = setup.runtime().filter(|_| is_mapped).ok_or_else(|| {
        Error::Unsupported(format!(
            "the runtime state of rank {rank} has not been mapped"
        ))
    })?;
    Ok((runtime.space.state_address(rank), runtime.shape))
}

/// Gives a handle of the device's state, and the state's size.
pub fn export_state(device: Device, wanted: HandleType) -> Result<(Exported, usize)> {
    on_device(device, |site| {
        let handle = site.runtime.handle_type.export(&site.state, wanted)?;
        Ok((handle, site.state.range().len()))
    })
}

/// Maps the state of another process's `rank` on `device`. Each rank can be imported only once.
pub fn import_state(handle: &Received, size: usize, rank: i32, device: Device) -> Result<()> {
    on_device(device, |site| {
        let rank = check_peer(site, rank, size)?;
        let mut peers = PEERS.lock();
        if peers.contains_key(&rank) {
            return Err(invalid!("the state of rank {rank} is already imported"));
        }
        let start = site.runtime.space.state_address(rank);
        peers.insert(rank, handle.map(start..start + size, device)?);
        Ok(())
    })
}

fn check_peer(site: &Site, rank: i32, size: usize) -> Result<usize> {
    let topology = &site.runtime.topology;
    let rank = topology.check_rank(rank)?;
    if let Some(owner) = topology.local_device(rank) {
        return Err(invalid!(
            "rank {rank} is not a peer: it is this process's {owner}"
        ));
    }
    let own_size = site.state.range().len();
    if size != own_size {
        return Err(invalid!(
            "the peer's state has {size} bytes and ours {own_size}: all ranks need the same \
             num_devices, clock_buffer_size and number of SMs"
        ));
    }
    Ok(rank)
}

/// Waits for each local device, and puts its state back as it was at first.
pub fn reset_states() -> Result<()> {
    let sites: Vec<Arc<Site>> = SETUP.lock().sites.values().cloned().collect();
    sites.iter().try_for_each(|site| {
        let _entered = contexts::primary(site.state.device())?.enter()?;
        Context::synchronize_current()?;
        site.initialize_state()
    })
}

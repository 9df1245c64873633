//! The driver's state in one process, behind one lock.
//!
//! Each entry point holds a [`Gpu`], which is that lock, and lets it go only while it waits. Streams put
//! their work into one graph of tasks (`work.rs`), so work ends in an order that CUDA allows. Device
//! addresses fault on the CPU (`space.rs`), and their bytes lie in the node's shared memory.

pub mod capture;
pub mod context;
pub mod devices;
pub mod endpoint;
mod free_list;
pub mod memory;
pub mod space;
pub mod stream;
pub mod ticket;
pub mod transfer;
pub mod work;

use crate::entry::{Access, Entry};
use crate::node::{self, Node};
use gpumem_sim_common::settings::{self, Settings};
use gpumem_sim_common::status::*;
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

/// A context, stream, event or any other object, as C sees it. Values are never reused.
pub type Handle = usize;

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x5100_0000_0000);
    NEXT.fetch_add(16, SeqCst)
}

/// Objects of one kind.
pub struct Table<T>(pub HashMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Status<&mut T> {
        self.0.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    pub fn remove(&mut self, handle: Handle) -> Status<T> {
        self.0.remove(&handle).ok_or(INVALID_HANDLE)
    }
}

#[derive(Default)]
pub struct Thread {
    pub contexts: Vec<Handle>,
    pub capture_mode: u32,
}

/// Gives this thread's id. Its state is kept by id, since programs call the driver from thread destructors.
pub fn thread_id() -> usize {
    thread_local!(static ID: Cell<usize> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(new_handle());
    }
    ID.get()
}

pub struct Module {
    /// The module's context, or `None` for a library, which belongs to no context.
    pub context: Option<Handle>,
    /// The globals' addresses, by context and name.
    pub globals: HashMap<(Handle, &'static str), usize>,
    pub functions: HashMap<String, Handle>,
    /// The values that were set, by function and `CUfunction_attribute`.
    pub attributes: HashMap<(Handle, u32), i32>,
}

#[derive(Default)]
pub struct State {
    pub devices: Vec<devices::Device>,
    pub threads: HashMap<usize, Thread>,
    pub contexts: Table<context::Context>,
    pub streams: Table<stream::Stream>,
    pub events: Table<stream::Event>,
    pub captures: capture::Captures,
    pub graphs: Table<Vec<work::Op>>,
    pub executables: Table<capture::Executable>,
    pub modules: Table<Module>,
    pub memory: memory::Memory,
    pub endpoints: endpoint::Endpoints,
    pub work: work::Work,
}

impl State {
    pub fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread_id()).or_default()
    }
}

/// What `cuInit` sets up.
pub struct Driver {
    pub settings: Settings,
    pub node: &'static Node,
    /// A random number that tells this process's handles from those of others.
    pub process: u64,
    state: Mutex<State>,
    progress: Condvar,
}

static DRIVER: OnceLock<Status<Driver>> = OnceLock::new();
/// As with the real driver, a child forked after `cuInit` cannot use it.
static FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_fork() {
    FORKED.store(true, SeqCst);
}

pub fn initialise() -> Status {
    ensure(!FORKED.load(SeqCst), NOT_INITIALIZED)?;
    DRIVER
        .get_or_init(start)
        .as_ref()
        .map(drop)
        .map_err(|&code| code)
}

fn start() -> Status<Driver> {
    let settings = Settings::from_env()?;
    settings::stubs()?;
    let devices = devices::visible(&settings)?;
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
    Ok(Driver {
        node: Node::home(&settings)?,
        settings,
        process: node::random(),
        state: Mutex::new(State {
            devices,
            ..State::default()
        }),
        progress: Condvar::new(),
    })
}

fn driver() -> Status<&'static Driver> {
    ensure(!FORKED.load(SeqCst), NOT_INITIALIZED)?;
    DRIVER
        .get()
        .and_then(|driver| driver.as_ref().ok())
        .ok_or(NOT_INITIALIZED)
}

pub fn driver_version() -> Status<i32> {
    driver()
        .map(|driver| driver.settings.driver)
        .or_else(|_| settings::driver_version())
}

/// The locked state, for the length of one call.
pub struct Gpu {
    pub driver: &'static Driver,
    /// The lock's guard, which is `None` only inside [`Gpu::wait_until`].
    state: Option<MutexGuard<'static, State>>,
    /// Whether stream 0 means the per-thread stream in this call.
    pub per_thread_stream: bool,
}

impl Gpu {
    pub fn lock() -> Status<Self> {
        let driver = driver()?;
        let state = driver.state.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Self {
            driver,
            state: Some(state),
            per_thread_stream: false,
        })
    }

    /// Lets the lock go until `done` holds. Other threads may change anything meanwhile.
    pub fn wait_until(&mut self, done: impl Fn(&State) -> bool) {
        let wait = |state| self.driver.progress.wait_while(state, |state| !done(state));
        self.state = self
            .state
            .take()
            .map(|state| wait(state).unwrap_or_else(PoisonError::into_inner));
    }
}

/// The calls that a GPU was seen to accept from a host function.
const FOR_HOST_FUNCTIONS: &[&str] = &[
    "cuEventQuery",
    "cuEventRecord",
    "cuMemsetD8Async",
    "cuStreamIsCapturing",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuThreadExchangeStreamCaptureMode",
];

impl Access for Gpu {
    fn enter(entry: &Entry) -> Status<Self> {
        let mut gpu = Self::lock()?;
        ensure(entry.since <= gpu.driver.settings.driver, NOT_SUPPORTED)?;
        let is_refused =
            work::IN_HOST_FUNCTION.get() && !FOR_HOST_FUNCTIONS.contains(&entry.base_name());
        ensure(!is_refused, NOT_PERMITTED)?;
        gpu.per_thread_stream = entry.per_thread_stream();
        Ok(gpu)
    }
}

impl std::ops::Deref for Gpu {
    type Target = State;

    fn deref(&self) -> &State {
        self.state.as_ref().expect("locked")
    }
}

impl std::ops::DerefMut for Gpu {
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("locked")
    }
}

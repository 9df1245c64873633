//! Starting the driver, and the lock on its state.

use super::devices;
use super::state::State;
use crate::node::Node;
use crate::random::random;
use gpumem_sim_common::settings::{self, Settings};
use gpumem_sim_common::status::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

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
        process: random(),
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

    /// Makes every thread in [`Gpu::wait_until`] test its condition again.
    pub fn wake_waiters(&self) {
        self.driver.progress.notify_all();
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

//! Device memory, shared by the processes of one node.
//!
//! One System V segment holds a ledger of pages and then the pages themselves. A process that imports memory
//! from another node joins that node too. As on a GPU, a killed process's memory comes back, once another
//! process sweeps the ledger. A node holds at most 256 processes.

mod backing;
mod block;
mod ledger;
mod lock;
mod segment;

pub use block::{Block, BlockName};

use gpumem_sim_common::settings::{NODE_VARIABLE, PAGE, Settings};
use gpumem_sim_common::status::*;
use ledger::{Header, Ledger};
use lock::Token;
use segment::Segment;
use std::collections::HashMap;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::sync::{Mutex, PoisonError};

pub struct Node {
    segment: Segment,
    token: Token,
    member: usize,
    /// How many [`Block`]s of this process share each hold in the ledger, by serial number.
    holds: Mutex<HashMap<u64, usize>>,
}

static JOINED: Mutex<Vec<&'static Node>> = Mutex::new(Vec::new());

pub fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Node {
    /// Joins the node that the environment names, making it if this process is the first.
    pub fn home(settings: &Settings) -> Status<&'static Self> {
        Self::join(attach_home(settings)?)
    }

    fn with_id(id: i32) -> Status<&'static Self> {
        let joined = JOINED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(node) = joined.iter().find(|node| node.segment.id == id) {
            return Ok(node);
        }
        drop(joined);
        let segment = Segment::attach(id).map_err(|_| INVALID_VALUE)?;
        ensure(Header::identity(&segment).is_some(), INVALID_VALUE)?;
        Self::join(segment)
    }

    fn join(segment: Segment) -> Status<&'static Self> {
        let token = Token::of_this_process().ok_or(OPERATING_SYSTEM)?;
        let member = Ledger::lock(&segment, token).admit(token)?;
        let node = Box::leak(Box::new(Self {
            segment,
            token,
            member,
            holds: Mutex::default(),
        }));
        JOINED
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(node);
        Ok(node)
    }

    fn ledger(&self) -> Ledger<'_> {
        Ledger::lock(&self.segment, self.token)
    }

    pub fn free_bytes(&self, physical: usize) -> usize {
        let mut ledger = self.ledger();
        ledger.sweep();
        ledger.free_pages(physical) * PAGE
    }
}

/// Gives the process that has the home node's ledger locked. Joining would wait for that process.
pub fn lock_holder(settings: &Settings) -> Status<Option<libc::pid_t>> {
    Ok(Header::lock_of(&attach_home(settings)?).holder())
}

/// Lists the home node's processes with their memory on a physical device, without joining the node.
pub fn processes(settings: &Settings, physical: usize) -> Status<Vec<(libc::pid_t, usize)>> {
    if let Some(home) = JOINED
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .first()
    {
        return Ok(home.ledger().processes(physical));
    }
    let (segment, token) = (attach_home(settings)?, Token::of_this_process());
    Ok(Ledger::lock(&segment, token.ok_or(OPERATING_SYSTEM)?).processes(physical))
}

fn attach_home(settings: &Settings) -> Status<Segment> {
    let name = std::env::var_os(NODE_VARIABLE).unwrap_or_else(|| random().to_string().into());
    let user = rustix::process::geteuid().as_raw();
    let identity = hash((name, user, settings.devices, settings.memory));
    // The keyed segment vanishes if a rival process gives it up before this one attaches.
    let attempt = || find_or_make(identity, settings.devices, settings.memory / PAGE);
    let segment = (0..100).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()));
    segment.map_err(|error| {
        eprintln!("gpumem simulator: no System V shared memory for the devices: {error}");
        OPERATING_SYSTEM
    })
}

/// Processes that start together meet at the key. Later ones make a keyed segment too, since the
/// key is freed at once, but then find the older segment by its size and give theirs up.
fn find_or_make(identity: u64, devices: usize, pages: usize) -> std::io::Result<Segment> {
    let size = ledger::segment_size(devices * pages) + identity as usize % PAGE;
    let keyed = Segment::open((identity >> 32) as i32 | 1, size)?;
    if keyed.size != size {
        return Err(std::io::ErrorKind::AlreadyExists.into());
    }
    let older = segment::with_size(size)
        .into_iter()
        .filter_map(|id| Segment::attach(id).ok())
        .find(|segment| Header::identity(segment) == Some(identity));
    let ready = older.is_some() || Header::initialise(&keyed, identity, devices, pages);
    segment::unlink(keyed.id);
    if !ready {
        return Err(std::io::ErrorKind::TimedOut.into());
    }
    Ok(older.unwrap_or(keyed))
}

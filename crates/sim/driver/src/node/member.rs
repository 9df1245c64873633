//! The nodes that this process has joined, and its place in the ledger of each.

use super::home::attach_home;
use super::ledger::{Header, Ledger};
use super::lock::Token;
use super::segment::Segment;
use gpumem_sim_common::settings::{PAGE, Settings};
use gpumem_sim_common::status::*;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

pub struct Node {
    pub(super) segment: Segment,
    token: Token,
    pub(super) member: usize,
    /// How many blocks of this process share each hold in the ledger, by serial number.
    pub(super) holds: Mutex<HashMap<u64, usize>>,
}

static JOINED: Mutex<Vec<&'static Node>> = Mutex::new(Vec::new());

impl Node {
    /// Joins the node that the environment names, making it if this process is the first.
    pub fn home(settings: &Settings) -> Status<&'static Self> {
        Self::join(attach_home(settings)?)
    }

    pub(super) fn with_id(id: i32) -> Status<&'static Self> {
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

    pub(super) fn ledger(&self) -> Ledger<'_> {
        Ledger::lock(&self.segment, self.token)
    }

    pub fn free_bytes(&self, physical: usize) -> usize {
        let mut ledger = self.ledger();
        ledger.sweep();
        ledger.free_pages(physical) * PAGE
    }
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

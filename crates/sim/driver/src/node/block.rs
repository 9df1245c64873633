//! One physical allocation: pages of one device, in no particular order.

use super::backing::{discard, expose};
use super::ledger::Ledger;
use super::member::Node;
use gpumem_sim_common::settings::PAGE;
use gpumem_sim_common::status::*;
use std::collections::HashMap;
use std::sync::{MutexGuard, PoisonError};

/// What another process needs to find a block.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct BlockName {
    serial: u64,
    node: i32,
    first_page: u32,
}

/// This process's hold on a block. The memory returns when every process has let go.
pub struct Block {
    node: &'static Node,
    serial: u64,
    pages: Vec<usize>,
    /// Where the node's page 0 is in this process.
    data: usize,
    pub physical_device: usize,
}

impl Block {
    /// Takes `size` bytes, which must not be 0, rounded up to whole pages. The pages read as zero.
    pub fn new(node: &'static Node, physical_device: usize, size: usize) -> Status<Self> {
        Self::hold(node, |ledger| {
            ledger.claim(node.member, physical_device, size.div_ceil(PAGE))
        })
    }

    pub fn import(name: BlockName) -> Status<Self> {
        let node = Node::with_id(name.node)?;
        Self::hold(node, |ledger| {
            Ok((
                name.serial,
                ledger.share(node.member, name.serial, name.first_page as usize)?,
            ))
        })
    }

    fn hold(
        node: &'static Node,
        take: impl FnOnce(&mut Ledger) -> Status<(u64, Vec<usize>)>,
    ) -> Status<Self> {
        let mut holds = holds(node);
        let mut ledger = node.ledger();
        let (serial, pages) = take(&mut ledger)?;
        *holds.entry(serial).or_default() += 1;
        let physical_device = ledger.device_of(pages[0]);
        let block = Self {
            node,
            serial,
            pages,
            data: ledger.address_of(0),
            physical_device,
        };
        drop((ledger, holds));
        ensure(
            block.runs().all(|(start, size)| expose(start, size, true)),
            OUT_OF_MEMORY,
        )?;
        Ok(block)
    }

    /// The host address and size of each run of adjacent pages.
    fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let runs = self.pages.chunk_by(|page, next| page + 1 == *next);
        runs.map(|run| (self.data + run[0] * PAGE, run.len() * PAGE))
    }

    pub fn name(&self) -> BlockName {
        BlockName {
            serial: self.serial,
            node: self.node.segment.id,
            first_page: self.pages[0] as u32,
        }
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn size(&self) -> usize {
        self.pages.len() * PAGE
    }

    /// The host address of the byte at `offset`, and how many bytes from it are in the same page.
    pub fn bytes_at(&self, offset: usize) -> (usize, usize) {
        (
            self.data + self.pages[offset / PAGE] * PAGE + offset % PAGE,
            PAGE - offset % PAGE,
        )
    }

    /// Gives back the pages beyond `size`. No other process may hold the block.
    pub fn truncate(&mut self, size: usize) {
        drop(Block {
            // The rest has no hold of its own, and no block has this serial.
            serial: 0,
            pages: self.pages.split_off(size.div_ceil(PAGE)),
            ..*self
        });
    }

    pub fn zero_page_at(&self, offset: usize) {
        discard(self.bytes_at(offset / PAGE * PAGE).0, PAGE);
    }
}

fn holds(node: &Node) -> MutexGuard<'_, HashMap<u64, usize>> {
    node.holds.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut holds = holds(self.node);
        let count = holds.remove(&self.serial).unwrap_or(1);
        if count > 1 {
            holds.insert(self.serial, count - 1);
            return;
        }
        let mut ledger = self.node.ledger();
        if ledger.retire_if_last(&self.pages) {
            // This can take long, and a process stopped in it must not stall the others.
            drop(ledger);
            for (start, size) in self
                .runs()
                .filter(|&(start, size)| expose(start, size, true))
            {
                discard(start, size);
            }
            ledger = self.node.ledger();
        }
        for (start, size) in self.runs() {
            expose(start, size, false);
        }
        for &page in &self.pages {
            ledger.let_go(self.node.member, page);
        }
    }
}

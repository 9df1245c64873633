//! A block, and a request for one.

use std::ops::Range;

use crate::driver::{Context, Device};
use crate::registry::events::{Operation, Timer};

/// Names a bin. Blocks whose keys differ only in the size class can stand in for each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BinKey {
    pub device: Device,
    /// The flags of the call that made the block.
    pub flags: u32,
    pub context: Option<Context>,
    pub size_class: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub base: usize,
    pub size: usize,
    /// The size that the block's present owner, or its last, asked for.
    pub requested: usize,
    pub device: Device,
    pub context: Option<Context>,
    /// The driver's buffer id, or 0 if the driver would not say.
    pub driver_id: u64,
    /// A value for the back end's own use. For a VMM block it is the handle, which stays open as NCCL's does.
    pub handle: u64,
}

impl Block {
    pub fn range(&self) -> Range<usize> {
        self.base..self.base + self.size
    }
}

/// Which blocks can serve a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fit {
    /// The size class, which names the bin.
    pub class: usize,
    pub least: usize,
    /// The size of a new block that is likely to be reused. Any other new block has `least` bytes.
    pub roomy: usize,
}

impl Fit {
    /// Only a block of `size` bytes will do.
    #[inline(always)]
    pub fn exactly(size: usize) -> Fit {
        Fit {
            class: size,
            least: size,
            roomy: size,
        }
    }
}

/// One allocation. `least` and `roomy` are those of its [`Fit`].
#[derive(Clone, Copy)]
pub struct BlockRequest {
    pub key: BinKey,
    pub least: usize,
    pub roomy: usize,
    /// The size that the program has asked for.
    pub size: usize,
    pub timer: Timer,
}

impl BlockRequest {
    /// Describes a request with no flags, for memory that `context` will own.
    #[inline(always)]
    pub fn new(
        size: usize,
        fit: Fit,
        device: Device,
        context: Option<Context>,
        timer: Timer,
    ) -> BlockRequest {
        let key = BinKey {
            device,
            flags: 0,
            context,
            size_class: fit.class,
        };
        BlockRequest {
            key,
            least: fit.least,
            roomy: fit.roomy,
            size,
            timer,
        }
    }
}

/// A live block that the program has yet to get.
#[derive(Clone, Copy)]
pub struct Taken {
    pub slot: usize,
    pub base: usize,
    /// Whether the request was a hit or a miss.
    pub operation: Operation,
}

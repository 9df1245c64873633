//! Device memory, shared by the processes of one node.
//!
//! One System V segment holds a ledger of pages and then the pages themselves. A process that imports memory
//! from another node joins that node too. As on a GPU, a killed process's memory comes back, once another
//! process sweeps the ledger. A node holds at most 256 processes.

mod backing;
mod block;
mod home;
mod ledger;
mod lock;
mod member;
mod segment;

pub use block::{Block, BlockName};
pub use home::lock_holder;
pub use member::{Node, processes};

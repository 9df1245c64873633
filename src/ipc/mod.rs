//! Sharing device memory between the processes of one node.
//!
//! An exporter hands out an [`IpcHandle`]. An importer subscribes once to each exporter, over a local socket,
//! and gets its shared export table. From then on the socket carries little but descriptors and notices of
//! frees, so a warm map needs no message. One thread, in `service.rs`, reads every socket.
//!
//! Both processes must belong to one user, speak the same protocol version, and share a network namespace or
//! `GPUMEM_SOCKET_DIR`. Host, managed and graph memory cannot be shared.

pub mod export;
pub mod import;
#[cfg(all(test, loom))]
mod model;
pub mod mpich_vote;
pub mod neighbours;
mod protocol;
pub mod ranks;
mod service;

pub use export::{export_fabric, why_not_exportable};
pub use protocol::handle::IpcHandle;

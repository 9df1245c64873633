//! Sharing device memory between the processes of one node.
//!
//! An exporter hands out an [`IpcHandle`]. An importer subscribes once to each exporter, over a local
//! socket, and gets its shared export table. From then on it needs the socket only for descriptors.

pub mod export;
pub mod import;
#[cfg(all(test, loom))]
mod model;
pub mod neighbours;
mod protocol;
pub mod ranks;
mod service;

pub use export::{export_fabric, why_not_exportable};
pub use protocol::handle::IpcHandle;

//! Sharing device memory between the processes of one node.
//!
//! An exporter hands out a [`Ticket`]. The first map redeems it with the exporter's [`service`]
//! over a local socket. After that the importer needs only the exporter's [`board`], a page of shared
//! memory that says which tickets are current.

mod attachment;
mod board;
mod export_table;
pub mod exports;
pub mod imports;
mod mapping;
mod mappings;
mod peer;
mod service;
mod socket;
mod source;
mod ticket;
mod watcher;
mod wire;

pub use source::{export_fabric, why_not_exportable};
pub use ticket::Ticket;

use crate::error::{Error, Result};

fn random<T: bytemuck::Pod>() -> Result<T> {
    let mut value = T::zeroed();
    let bytes = bytemuck::bytes_of_mut(&mut value);
    // Up to 256 bytes come whole, once the call is not interrupted.
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut *bytes, flags))
        .map_err(Error::system("getrandom"))?;
    Ok(value)
}

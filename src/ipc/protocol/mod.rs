//! What the processes agree on: the handle, the shared table, the sockets and their messages.
//!
//! Everything here is plain data of a fixed size, and is checked before use, since another process wrote it.
//! A change of any layout needs a new [`handle::PROTOCOL`]: processes of different versions refuse each
//! other's handles. Only processes of one user may connect.

pub mod description;
pub mod directory;
pub mod handle;
pub mod messages;
pub mod socket;
pub mod table;

use crate::base::error::{Error, Result};

/// Gives a value of at most 256 bytes from the kernel's random source.
pub fn random<T: bytemuck::Pod>() -> Result<T> {
    let mut value = T::zeroed();
    let bytes = bytemuck::bytes_of_mut(&mut value);
    // The kernel gives up to 256 bytes whole, once the call is not interrupted.
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut *bytes, flags))
        .map_err(Error::system("getrandom"))?;
    Ok(value)
}

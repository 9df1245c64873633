//! Counts the processes whose graphs allocate on a device. Those in other network namespaces are not seen.

use super::series;
use crate::base::error::{Error, Result};
use crate::driver::sys::CUuuid;
use crate::driver::{Device, devices};
use crate::ipc::service;

/// Names a series of sockets apart from the device's own, which lists the processes that cache.
fn series_name(device: Device) -> Result<CUuuid> {
    Ok(devices::get(device)?.uuid.map(|byte| !byte))
}

/// Lets [`count`] find this process. Call this once for each device.
pub fn join(device: Device) {
    let listen = || {
        let bound =
            series::listen(&series_name(device)?).map_err(Error::system("cannot listen"))?;
        service::start()?.add_listener(bound.1)
    };
    if let Err(error) = listen() {
        log::info!("other processes will not count this one's graphs on {device}: {error}");
    }
}

/// Counts the processes that have joined, without waiting for any of them. The caller always counts.
pub fn count(device: Device) -> usize {
    let connect = |name| series::connect_to_series(&name, None).len();
    series_name(device).map_or(0, connect).max(1)
}

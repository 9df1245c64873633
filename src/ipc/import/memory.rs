//! A peer's memory, mapped into this process. Dropping an [`ImportedMemory`] closes the mapping.

use std::ops::Range;
use std::sync::Arc;

use super::exporter::{Client, Exporter, ImportRecord};
use super::mirror::View;
use super::pool;
use crate::base::error::{Error, Result};
use crate::driver::loader::release_with_retry;
use crate::driver::sharing::{self, Pool};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, pointer};
use crate::ipc::protocol::description::Description;
use crate::ipc::protocol::handle::IpcHandle;
use crate::ipc::protocol::messages::{Fetched, Operation, malformed_reply};
use crate::order::contexts;
use crate::registry::{self, imported};

pub struct ImportedMemory {
    pub range: Range<usize>,
    /// The driver's id shows whether the end of a context has taken the mapping away.
    buffer_id: Option<u64>,
    backing: Backing,
    /// Whether a lease has been taken that only the exporter's free ends.
    pub is_held: bool,
    /// CUDA's own handle, for `cudaMalloc` memory.
    pub driver_handle: Option<[u8; 64]>,
    _record: Option<ImportRecord>,
}

enum Backing {
    /// A close waits for the work of this context.
    Malloc(Context),
    Pool(Context, Pool),
    Vmm(View),
    /// The mapping has gone with its context.
    Forgotten,
}

impl ImportedMemory {
    fn unchecked(
        range: Range<usize>,
        backing: Backing,
        record: Option<ImportRecord>,
    ) -> ImportedMemory {
        ImportedMemory {
            range,
            buffer_id: None,
            backing,
            is_held: false,
            driver_handle: None,
            _record: record,
        }
    }

    fn new(range: Range<usize>, backing: Backing, record: ImportRecord) -> Result<ImportedMemory> {
        registry::forget(range.clone());
        let mut memory = ImportedMemory::unchecked(range, backing, Some(record));
        memory.buffer_id = pointer::buffer_id(memory.range.start)?;
        Ok(memory)
    }

    pub fn open_malloc(
        exporter: &Arc<Exporter>,
        handle: &IpcHandle,
        description: &Description,
        driver_handle: [u8; 64],
        context: Context,
    ) -> Result<ImportedMemory> {
        let record = exporter.record_import(handle.id);
        let _entered = context.enter()?;
        let base = sharing::open_ipc_handle(driver_handle)?;
        let range = base..base.saturating_add(description.range().len());
        let mut memory = ImportedMemory::new(range, Backing::Malloc(context), record)?;
        memory.driver_handle = Some(driver_handle);
        Ok(memory)
    }

    /// Takes over one of the driver's own opens of `cudaMalloc` memory.
    pub fn opened_by_driver(base: usize, context: Context) -> Result<ImportedMemory> {
        let found = pointer::attributes(base)?.ok_or(Error::StaleHandle)?;
        let range = base..found.range.end;
        let mut memory = ImportedMemory::unchecked(range, Backing::Malloc(context), None);
        memory.buffer_id = Some(found.buffer_id);
        Ok(memory)
    }

    pub fn open_pool(
        exporter: &Arc<Exporter>,
        client: &mut Client,
        device: Device,
        accessors: &[Device],
    ) -> Result<ImportedMemory> {
        let (fetched, fd) = client.ask::<Fetched>(Operation::Fetch, 0)?;
        let fd = fd.as_ref().and_then(|fd| fd.get().ok());
        let fd = fd.ok_or_else(malformed_reply)?;
        let record = exporter.record_import(fetched.id);
        let context = contexts::primary(device)?;
        let _entered = context.enter()?;
        let (pool, base) = pool::import(fd, fetched.driver_handle, accessors)?;
        let range = base..base.saturating_add(fetched.size as usize);
        imported::mark(range.clone());
        ImportedMemory::new(range, Backing::Pool(context, pool), record)
    }

    pub fn of_view(view: View) -> ImportedMemory {
        ImportedMemory::unchecked(view.range.clone(), Backing::Vmm(view), None)
    }

    /// Makes a mapping with no memory behind it, for the loom models.
    #[cfg(all(test, loom))]
    pub fn empty(range: Range<usize>, record: ImportRecord) -> ImportedMemory {
        ImportedMemory::unchecked(range, Backing::Forgotten, Some(record))
    }

    /// Asks the driver whether the mapping went with its context.
    pub fn has_vanished(&self) -> Result<bool> {
        Ok(self.buffer_id.is_some() && pointer::buffer_id(self.range.start)? != self.buffer_id)
    }

    /// Whether the mapping may outlast its uses. CUDA wants pool memory closed before its exporter frees it.
    #[inline]
    pub fn may_stay_idle(&self) -> bool {
        !matches!(self.backing, Backing::Pool(..))
    }

    /// Whether this is `cudaMalloc` memory, whose close waits for the context's kernels and blocks launches.
    #[inline]
    pub fn is_malloc(&self) -> bool {
        matches!(self.backing, Backing::Malloc(..))
    }

    pub fn view(&self) -> Option<&View> {
        match &self.backing {
            Backing::Vmm(view) => Some(view),
            _ => None,
        }
    }

    /// Gives the context whose end takes the mapping with it.
    pub fn context(&self) -> Option<Context> {
        match self.backing {
            Backing::Malloc(context) | Backing::Pool(context, _) => Some(context),
            Backing::Vmm(_) | Backing::Forgotten => None,
        }
    }

    /// Drops our record without closing, because the mapping has gone with its context.
    pub fn forget(mut self) {
        // A pool's memory has no context of its own, and may have survived.
        if !self.is_malloc() && self.has_vanished() == Ok(false) {
            return;
        }
        if let Backing::Pool(_, pool) = std::mem::replace(&mut self.backing, Backing::Forgotten) {
            pool::forget(pool, self.range.start);
        }
    }
}

impl Drop for ImportedMemory {
    fn drop(&mut self) {
        let (backing, base) = (
            std::mem::replace(&mut self.backing, Backing::Forgotten),
            self.range.start,
        );
        let _relaxed = (!matches!(backing, Backing::Forgotten)).then(RelaxedCapture::enter);
        match backing {
            Backing::Malloc(context) => registry::departing(self.range.clone(), || {
                release_with_retry(|| {
                    let _entered = context.enter()?;
                    sharing::close_ipc_handle(base)
                })
            }),
            Backing::Pool(context, pool) => registry::departing(self.range.clone(), || {
                let _entered = context.enter();
                pool::close(pool, base);
            }),
            // A holder may go on using the segments that the exporter still has.
            Backing::Vmm(view) if self.is_held && view.is_run => view.hold_segments(),
            Backing::Vmm(view) => drop(view),
            Backing::Forgotten => {}
        }
    }
}

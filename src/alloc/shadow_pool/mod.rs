//! The shadow pool: stream-ordered device objects, each with a twin on the host.
//!
//! Small objects share pages from a private CUDA pool (`page.rs`), so that most calls allocate nothing. An
//! object and its twin both start as zero, and gpumem never copies between them. A pool belongs to one
//! context, takes only that context's streams, and refuses a stream that is being captured.

mod page;
mod table;

use crate::base::error::{Error, Result, invalid};
use crate::base::sync::{Mutex, Rank};
use crate::driver::context::{Entered, Lifetime};
use crate::driver::loader::log_failed_release;
use crate::driver::sharing::Pool;
use crate::driver::stream::{RelaxedCapture, Stream};
use crate::driver::{Context, Device, StreamRef};
use crate::lifecycle::pressure::{Request, make_room};
use crate::order::{captures, contexts};
use crate::patch::{self, Trust};
use page::{Layout, NamedStream, Page};
pub use table::Usage;
use table::{Table, Twin};

/// CUDA's legacy default stream.
const DEFAULT_STREAM: StreamRef = StreamRef(crate::driver::sys::CU_STREAM_LEGACY);

#[derive(Debug)]
pub struct ShadowPool {
    device: Device,
    lifetime: Lifetime,
    memory: Pool,
    /// This stream frees the pages that several streams have used. It is made early, since making a stream
    /// while an NCCL kernel runs can hang, and is `None` once the context has ended.
    spare_stream: Option<Stream>,
    /// This lock is never held while device memory is allocated or freed, since that can run the free hooks.
    table: Mutex<Table>,
}

/// An object's two addresses.
#[derive(Debug, Clone, Copy, Default)]
pub struct Pair {
    pub device: usize,
    pub host: usize,
}

impl ShadowPool {
    /// Makes a pool in the current context, or else in the current device's primary context.
    pub fn new() -> Result<ShadowPool> {
        let context = contexts::current_or_primary()?;
        let _entered = context.enter()?;
        let _relaxed = RelaxedCapture::enter()?;
        let device = Context::current_device()?;
        let spare_stream = Stream::new()?;
        Ok(ShadowPool {
            device,
            lifetime: Lifetime::of(context)?,
            memory: Pool::private(device)?,
            spare_stream: Some(spare_stream),
            table: Mutex::new(Rank::ShadowPool, Table::default()),
        })
    }

    /// Gives an object that is zero for later work on `stream`. Size 0 gives two null addresses.
    pub fn allocate(&self, size: usize, stream: StreamRef) -> Result<Pair> {
        if size == 0 {
            return Ok(Pair::default());
        }
        let (lane, _relaxed, _entered) = self.begin(stream)?;
        let no_room =
            |()| Error::OutOfMemory(format!("out of host memory for a twin of {size} bytes"));
        let mut twin: Twin =
            bytemuck::try_zeroed_vec(size.div_ceil(size_of::<u128>())).map_err(no_room)?;
        let host = twin.as_mut_ptr() as usize;
        let placed = self.table.lock().place(size, twin, lane)?;
        let device = placed.or_else(|twin| self.grow(size, twin, lane))?;
        Ok(Pair { device, host })
    }

    /// Frees the object at the device address `address`, after the work that is on `stream`.
    pub fn free(&self, address: usize, stream: StreamRef) -> Result<()> {
        let (lane, _relaxed, _entered) = self.begin(stream)?;
        let Some((page, twin)) = self.table.lock().remove(address, lane)? else {
            return Ok(());
        };
        let spare = self.spare_stream.as_deref().unwrap_or(&stream);
        let released = page.release(lane, *spare);
        if released.is_err() {
            self.table.lock().add_page(page, address, twin);
        }
        released
    }

    pub fn to_host(&self, address: usize) -> Result<usize> {
        Ok(self.table.lock().object(address)?.twin.as_ptr() as usize)
    }

    pub fn usage(&self) -> Usage {
        self.table.lock().usage()
    }

    /// Frees everything. After a failure, what is left is intact and the call can be repeated.
    pub fn release(&mut self) -> Result<()> {
        let has_context = !self.lifetime.has_ended()?;
        if !has_context {
            std::mem::forget(self.spare_stream.take());
        }
        let _relaxed = RelaxedCapture::enter()?;
        let mut table = std::mem::take(&mut *self.table.lock());
        let cleared = self.clear(&mut table, has_context);
        *self.table.lock() = table;
        cleared?;
        self.memory.destroy()
    }

    fn clear(&self, table: &mut Table, has_context: bool) -> Result<()> {
        if table.usage().objects == 0 {
            return Ok(());
        }
        if patch::trusts(Trust::FENCE) && captures::any_open() {
            return Err(Error::Unsupported(
                "waiting for the live objects would invalidate a capture: end it first".into(),
            ));
        }
        // A pool's memory outlives a context, but events and streams do not.
        let context = match has_context {
            true => self.lifetime.context,
            false => contexts::primary(self.device)?,
        };
        let _entered = context.enter()?;
        // Any stream may still be using the objects.
        Context::synchronize_current()?;
        table.clear(|page| {
            if !has_context {
                page.forget_fences();
            }
            DEFAULT_STREAM.free(page.base)
        })?;
        DEFAULT_STREAM.synchronize()
    }

    /// Checks the stream, and makes the pool's context current until the guards drop.
    fn begin(&self, stream: StreamRef) -> Result<(NamedStream, RelaxedCapture, Entered)> {
        if self.lifetime.has_ended()? {
            return Err(invalid!(
                "the pool's context has been reset or destroyed: destroy the pool"
            ));
        }
        let callers_context = Context::current()?;
        let entered = self.lifetime.context.enter()?;
        if stream.is_capturing()? {
            return Err(Error::Unsupported(
                "the stream is being captured, and a graph cannot replay a shadow pool".into(),
            ));
        }
        let owner = match callers_context {
            Some(context) if stream.is_default() => context,
            _ => stream.context()?,
        };
        if owner != self.lifetime.context {
            let device = self.device;
            return Err(invalid!(
                "the stream is not in the pool's context, on {device}"
            ));
        }
        let id = stream.id()?;
        Ok((
            NamedStream { stream, id },
            RelaxedCapture::enter()?,
            entered,
        ))
    }

    /// Puts an object on a new page.
    fn grow(&self, size: usize, twin: Twin, lane: NamedStream) -> Result<usize> {
        let layout = Layout::for_object(size);
        let base = make_room(Request::of(layout.bytes(), self.device), || {
            self.memory.allocate(layout.bytes(), lane.stream)
        })?;
        let page = Page::new(base, layout, lane)
            .inspect_err(|_| log_failed_release(lane.stream.free(base)))?;
        self.table.lock().add_page(page, base, twin);
        Ok(base)
    }
}

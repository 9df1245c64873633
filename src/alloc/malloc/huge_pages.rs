//! Makes a large pinned block several times faster than the driver does.
//!
//! The driver fills and pins 4 KiB pages, on one thread. Here the rank's CPUs fill huge pages together,
//! and the driver only registers them. The mapping is shared, as the driver's is, so that a forked
//! child has the same bytes. `MADV_COLLAPSE` gives huge pages whatever the system's default is.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::base::{host_memory, process};
use crate::driver::{Device, api, sys};

const HUGE_PAGE: usize = 2 << 20;
const SMALLEST: usize = 16 << 20;
/// A thread fills this much at a time.
const STEP: usize = 8 << 20;
const MAX_THREADS: usize = 16;
/// The driver takes about this long for one `STEP`. Huge pages can take far longer on a system that must
/// first compact its memory, so the attempt ends once it is `GRACE` behind the driver's pace.
const DRIVERS_STEP_TIME: Duration = Duration::from_micros(3500);
const GRACE: Duration = Duration::from_millis(20);
/// The libc crate has this constant only for some targets.
const MADV_COLLAPSE: c_int = 25;

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Gives memory that behaves as `cuMemHostAlloc`'s with `flags`, or `None` if the driver must make it.
pub fn create(size: usize, flags: u32, device: Device) -> Option<usize> {
    let is_suitable = size >= SMALLEST
        && flags & !(sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP) == 0
        && !HAS_FAILED.load(Relaxed)
        && rustix::param::page_size() == 4096
        && device.attribute(sys::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
            == Ok(1)
        && size < host_memory::measure().available;
    if !is_suitable {
        return None;
    }
    let base = map(size.next_multiple_of(HUGE_PAGE))?;
    // The two calls give these flags the same values.
    if fill(base, size.next_multiple_of(HUGE_PAGE))
        && api::cuMemHostRegister_v2(base, size, flags).is_ok()
    {
        return Some(base);
    }
    log::info!("huge pages are missing or slow, so the driver makes pinned memory from now on");
    HAS_FAILED.store(true, Relaxed);
    // SAFETY: nobody has been given the mapping.
    unsafe { unmap(base, size) };
    None
}

/// Unmaps a block through the C library, where UCX and libfabric hear of it and drop their registrations.
///
/// # Safety
/// [`create`] gave `base` for `size` bytes, and nothing uses that memory any more.
pub unsafe fn unmap(base: usize, size: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(base as *mut c_void, size.next_multiple_of(HUGE_PAGE)) };
}

fn map(size: usize) -> Option<usize> {
    use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED};
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the first call reserves new addresses, and the others change only those.
    unsafe {
        let room = libc::mmap(
            null_mut(),
            size + HUGE_PAGE,
            libc::PROT_NONE,
            MAP_PRIVATE | MAP_ANONYMOUS,
            -1,
            0,
        );
        if room == MAP_FAILED {
            return None;
        }
        let head = room.addr().next_multiple_of(HUGE_PAGE) - room.addr();
        let base = room.byte_add(head);
        if libc::mmap(
            base,
            size,
            access,
            MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED,
            -1,
            0,
        ) != base
        {
            libc::munmap(room, size + HUGE_PAGE);
            return None;
        }
        libc::munmap(room, head);
        libc::munmap(base.byte_add(size), HUGE_PAGE - head);
        Some(base.addr())
    }
}

/// The work that the threads share.
struct Filling {
    base: usize,
    size: usize,
    began: Instant,
    steps_begun: AtomicUsize,
    is_abandoned: AtomicBool,
}

impl Filling {
    fn work(&self) {
        while !self.is_abandoned.load(Relaxed) {
            let step = self.steps_begun.fetch_add(1, Relaxed);
            let Some(left @ 1..) = self.size.checked_sub(step * STEP) else {
                return;
            };
            let is_behind = self.began.elapsed() > GRACE + DRIVERS_STEP_TIME * step as u32;
            if is_behind || !fill_step(self.base + step * STEP, left.min(STEP)) {
                self.is_abandoned.store(true, Relaxed);
            }
        }
    }
}

/// A collapse needs one small page in each huge one. Unlike a write, these calls fail without a signal.
fn fill_step(start: usize, size: usize) -> bool {
    // SAFETY: the range is a new mapping of gpumem's, and neither advice changes its contents.
    let advise =
        |at: usize, size, advice| unsafe { libc::madvise(at as *mut c_void, size, advice) == 0 };
    let mut pages = (start..start + size).step_by(HUGE_PAGE);
    pages.all(|page| advise(page, 1, libc::MADV_POPULATE_WRITE))
        && advise(start, size, MADV_COLLAPSE)
}

fn fill(base: usize, size: usize) -> bool {
    extern "C" fn help(filling: *mut c_void) -> *mut c_void {
        // SAFETY: `fill` joins this thread before it drops the value.
        unsafe { &*filling.cast::<Filling>() }.work();
        null_mut()
    }

    prefer_this_threads_node(base, size);
    let filling = Filling {
        base,
        size,
        began: Instant::now(),
        steps_begun: AtomicUsize::new(0),
        is_abandoned: AtomicBool::new(false),
    };
    // A new thread inherits the CPUs that this one may use.
    let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize);
    // SAFETY: `help` takes a `Filling`, and each thread is joined below.
    let start =
        |_| unsafe { process::create_thread(help, (&raw const filling).cast_mut().cast()) }.ok();
    let helpers: Vec<_> = (1..cpus.min(MAX_THREADS).min(size / STEP))
        .map_while(start)
        .collect();
    filling.work();
    for helper in helpers {
        // SAFETY: the thread is joinable, and this is its only join.
        unsafe { libc::pthread_join(helper, null_mut()) };
    }
    !filling.is_abandoned.load(Relaxed)
}

/// Places the range on the calling thread's NUMA node, as the driver would, though the helpers may run on
/// other nodes. A program's own memory policy is left to apply, since the helpers inherit it.
fn prefer_this_threads_node(base: usize, size: usize) {
    const NODES: usize = 1024;
    let (mut policy, mut node, mut nodes) = (0 as c_int, 0u32, [0u64; NODES / 64]);
    // SAFETY: the calls write only to these locals, and set the policy of gpumem's own mapping.
    unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut policy,
            0usize,
            0usize,
            0usize,
            0usize,
        );
        libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize);
        if policy == libc::MPOL_DEFAULT
            && let Some(word) = nodes.get_mut(node as usize / 64)
        {
            *word = 1 << (node % 64);
            let preferred = libc::MPOL_PREFERRED as usize;
            libc::syscall(
                libc::SYS_mbind,
                base,
                size,
                preferred,
                nodes.as_ptr(),
                NODES,
                0usize,
            );
        }
    }
}

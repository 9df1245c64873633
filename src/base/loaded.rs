//! The one walk over the loader's list of the program and its libraries.
//!
//! The C library leaves that list locked in a child that is forked while another thread reads it,
//! and the child's first `dlopen` never returns. So forks and walks take turns.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::time::Duration;

use super::process::OnDrop;
use super::sync::retry_for;

static THREADS_WALKING: AtomicUsize = AtomicUsize::new(0);
static THREADS_FORKING: AtomicUsize = AtomicUsize::new(0);

/// The loader's description of one object. Nothing is unloaded while a record is borrowed.
pub struct Record<'a>(&'a libc::dl_phdr_info);

pub struct Segment {
    pub range: Range<usize>,
    /// The segment's `PF_` bits.
    pub flags: u32,
}

impl Record<'_> {
    /// The object's path, which is empty for the program.
    pub fn path(&self) -> &[u8] {
        // SAFETY: the loader's name is a C string.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }.to_bytes()
    }

    pub fn bias(&self) -> usize {
        self.0.dlpi_addr as usize
    }

    /// The number of objects that the process has loaded so far.
    pub fn loads(&self) -> u64 {
        self.0.dlpi_adds
    }

    pub fn unloads(&self) -> u64 {
        self.0.dlpi_subs
    }

    /// Gives the object's segments of `kind`, which is a `PT_` constant.
    pub fn segments(&self, kind: u32) -> impl Iterator<Item = Segment> {
        let (first, count) = (self.0.dlpi_phdr, self.0.dlpi_phnum.into());
        // SAFETY: the loader's record has that many headers.
        let headers = unsafe { std::slice::from_raw_parts(first, count) };
        let of_kind = headers.iter().filter(move |header| header.p_type == kind);
        of_kind.map(|header| {
            let start = self.bias().wrapping_add(header.p_vaddr as usize);
            Segment {
                range: start..start + header.p_memsz as usize,
                flags: header.p_flags,
            }
        })
    }

    /// The object's addresses, from its first loaded byte to its last.
    pub fn addresses(&self) -> Option<Range<usize>> {
        let ranges = self.segments(libc::PT_LOAD).map(|segment| segment.range);
        ranges.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
    }
}

pub fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Calls `visit` for each loaded object, until it gives a value. Unlike `dlsym` and `dladdr`, this
/// waits for no constructor, so it may run under a lock.
pub fn find<T>(mut visit: impl FnMut(&Record) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(&Record) -> bool;
    unsafe extern "C" fn call(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a whole record, and our own closure.
        unsafe { (*visit.cast::<Visit>())(&Record(&*info)).into() }
    }
    let mut found = None;
    let mut visit: Visit = &mut |record| {
        found = visit(record);
        found.is_some()
    };
    let _turn = keep_forks_out();
    // SAFETY: the callback has the type that the loader expects, and the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
    found
}

fn keep_forks_out() -> OnDrop<impl FnMut()> {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Relaxed) && !WATCHING.swap(true, AcqRel) {
        // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    let has_turn = wait_briefly(|| {
        THREADS_WALKING.fetch_add(1, SeqCst);
        let is_forking = THREADS_FORKING.load(SeqCst) > 0;
        if is_forking {
            THREADS_WALKING.fetch_sub(1, SeqCst);
        }
        !is_forking
    });
    OnDrop(move || _ = THREADS_WALKING.fetch_sub(has_turn.into(), SeqCst))
}

extern "C" fn before_fork() {
    THREADS_FORKING.fetch_add(1, SeqCst);
    wait_briefly(|| THREADS_WALKING.load(SeqCst) == 0);
}

extern "C" fn in_parent() {
    THREADS_FORKING.fetch_sub(1, SeqCst);
}

/// The threads that were counted are not in the child.
extern "C" fn in_child() {
    THREADS_FORKING.store(0, SeqCst);
    THREADS_WALKING.store(0, SeqCst);
}

/// Waits about half a second for `is_done`. The other side may need a program's lock that this thread holds.
fn wait_briefly(is_done: impl Fn() -> bool) -> bool {
    retry_for(Duration::from_millis(500), || is_done().then_some(())).is_some()
}

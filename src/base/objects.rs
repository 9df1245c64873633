//! Which kind of library a code address lies in.

use std::ffi::CStr;
use std::ops::Range;

use super::loaded::{self, Record, Segment};
use super::sync::{Mutex, Rank};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Library {
    /// gpumem, the driver and CUDA's runtime only pass a call on.
    Relay,
    /// It may be linked into another library, or into the program.
    Nccl,
    Ucx,
    /// Before 1.18, UCX hears of no unmap, so it would go on using a VMM handle after one.
    OlderUcx,
    /// The part of UCX that intercepts allocations and frees.
    UcxHooks,
    /// Its handle cache has a switch, which takes this word for "off".
    Mpich(&'static CStr),
    /// An MPI whose handle cache may miss an unmap, and has no known switch.
    MpiWithUnknownCache,
    Mpi,
    Other,
}

struct Object {
    addresses: Range<usize>,
    library: Library,
}

struct Known {
    /// Once a library has been unloaded, another may have its addresses.
    unloads: u64,
    objects: Vec<Object>,
}

static KNOWN: Mutex<Known> = Mutex::new(
    Rank::Leaf,
    Known {
        unloads: 0,
        objects: Vec::new(),
    },
);

/// Gives `None` for code that was generated at run time.
///
/// # Safety
/// The code at `address` is on this thread's stack, so that it stays loaded.
pub unsafe fn library_at(address: usize) -> Option<Library> {
    let unloads = loaded::find(|record| Some(record.unloads()))?;
    let mut known = KNOWN.lock();
    if std::mem::replace(&mut known.unloads, unloads) != unloads {
        known.objects.clear();
    }
    let mut all = known.objects.iter();
    if let Some(object) = all.find(|object| object.addresses.contains(&address)) {
        return Some(object.library);
    }
    drop(known);
    let layout = |record: &Record| {
        let segments = || record.segments(libc::PT_LOAD);
        segments().find(|segment| segment.range.contains(&address))?;
        let path = record.path().to_vec();
        Some((path, record.addresses()?, Vec::from_iter(segments())))
    };
    let (path, addresses, mut segments) = loaded::find(layout)?;
    // Text is usually in a segment with no code, which is therefore searched first.
    segments.retain(|segment| segment.flags & (libc::PF_R | libc::PF_W) == libc::PF_R);
    segments.sort_by_key(|segment| segment.flags & libc::PF_X);
    // SAFETY: the segments are readable and never written, and the caller keeps them loaded.
    let bytes = |Segment { range, .. }: &Segment| unsafe {
        std::slice::from_raw_parts(range.start as *const u8, range.len())
    };
    let constants: Vec<&[u8]> = segments.iter().map(bytes).collect();
    let library = classify(&path, &constants);
    KNOWN.lock().objects.push(Object { addresses, library });
    Some(library)
}

/// Gives what follows the words. They are joined here so that gpumem itself does not hold the text.
fn after<'a>(constants: &[&'a [u8]], words: &[&str]) -> Option<&'a [u8]> {
    let text = std::hint::black_box(words).join(" ");
    constants.iter().find_map(|bytes| {
        let (start, length) = (bytes.as_ptr(), bytes.len());
        // SAFETY: both ranges are readable.
        let found = unsafe { libc::memmem(start.cast(), length, text.as_ptr().cast(), text.len()) };
        (!found.is_null()).then(|| &bytes[found as usize - start as usize + text.len()..])
    })
}

fn classify(path: &[u8], constants: &[&[u8]]) -> Library {
    let file = loaded::file_name(path);
    let is = |starts: &[&str]| starts.iter().any(|one| file.starts_with(one.as_bytes()));
    if is(&["libgpumem", "libcuda.", "libcudart"]) {
        return Library::Relay;
    } else if is(&["libnccl"]) {
        return Library::Nccl;
    } else if is(&["libuct", "libucp"]) {
        return match after(constants, &["cuMemRetainAllocationHandle"]) {
            Some(_) => Library::Ucx,
            None => Library::OlderUcx,
        };
    } else if is(&["libucm"]) {
        return Library::UcxHooks;
    }
    // The switch's description tells its type, also in a static MPICH or one of another name.
    match after(constants, &["By default, we will cache ipc", "handle"]) {
        Some([b's', ..]) => Library::Mpich(c"disabled"),
        Some(_) => Library::Mpich(c"0"),
        None if is(&["libmpi_gtl"]) => Library::MpiWithUnknownCache,
        None if is(&["libmpi.", "libmpi_", "libmpi-", "libmpich"]) => {
            match after(constants, &["MPIR_CVAR_CH4_IPC_GPU"]) {
                Some(_) => Library::MpiWithUnknownCache,
                None => Library::Mpi,
            }
        }
        None if is(&["libopen-pal", "libmca_", "mca_"]) => Library::Mpi,
        None if after(constants, &["%s:%d NCCL", "WARN"]).is_some() => Library::Nccl,
        None => Library::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_known_by_name_or_by_their_text() {
        let with = |path: &str, words: &[&str]| {
            let text = std::hint::black_box(words).join(" ");
            classify(path.as_bytes(), &[b"", text.as_bytes()])
        };
        let switch = |rest| ["By default, we will cache ipc", rest];
        assert_eq!(with("/x/libcudart.so.13", &[]), Library::Relay);
        assert_eq!(with("/x/libnccl-net.so", &[]), Library::Nccl);
        assert_eq!(with("libtorch.so", &["%s:%d NCCL", "WARN"]), Library::Nccl);
        assert_eq!(with("ucx/libuct_cuda.so.0", &[]), Library::OlderUcx);
        assert_eq!(
            with("libuct_cuda.so", &["cuMemRetainAllocationHandle"]),
            Library::Ucx
        );
        assert_eq!(with("ucx/libucm_cuda.so.0", &[]), Library::UcxHooks);
        assert_eq!(with("", &switch("handle. To")), Library::Mpich(c"0"));
        assert_eq!(
            with("libmpi.so.12", &switch("handles using")),
            Library::Mpich(c"disabled")
        );
        assert_eq!(
            with("libmpi.so.12", &["MPIR_CVAR_CH4_IPC_GPU_P2P_THRESHOLD"]),
            Library::MpiWithUnknownCache
        );
        assert_eq!(with("mca_rcache_gpusm.so", &[]), Library::Mpi);
        assert_eq!(with("/libmpi/libmpir.so.23", &["NCCL"]), Library::Other);
    }

    #[test]
    fn a_program_that_holds_gpumem_is_no_other_library() {
        // SAFETY: the test's own code stays loaded.
        let own = unsafe { library_at(classify as *const () as usize) };
        assert_eq!(own, Some(Library::Other));
    }
}

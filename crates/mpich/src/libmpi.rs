//! The MPICH that loaded this adapter: its version, and its handle cache.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::RTLD_DEFAULT;

use crate::gpumem::{self, Level};
use crate::symbol::find;

const MPI_SUCCESS: c_int = 0;
const MPI_THREAD_MULTIPLE: c_int = 3;
const HANDLE_CACHE: &CStr = c"MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE";

static OWES_FINALIZE: AtomicBool = AtomicBool::new(false);

/// MPICH's release, or `None` in a process without libmpi, such as the launcher's proxy.
pub fn release() -> Option<String> {
    // SAFETY: in every MPICH this symbol is a constant C string.
    unsafe {
        let text = find::<*const c_char>(RTLD_DEFAULT, c"MPII_Version_string")?;
        Some(CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}

/// The calls of MPI's tool interface that set a control variable.
struct Tools {
    init: unsafe extern "C" fn(c_int, *mut c_int) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    index_of: unsafe extern "C" fn(*const c_char, *mut c_int) -> c_int,
    open: unsafe extern "C" fn(c_int, *mut c_void, *mut *mut c_void, *mut c_int) -> c_int,
    write: unsafe extern "C" fn(*mut c_void, *const c_void) -> c_int,
    close: unsafe extern "C" fn(*mut *mut c_void) -> c_int,
}

impl Tools {
    fn find() -> Option<Self> {
        // SAFETY: each field has the signature that the MPI standard gives its function.
        unsafe {
            Some(Self {
                init: find(RTLD_DEFAULT, c"PMPI_T_init_thread")?,
                finalize: find(RTLD_DEFAULT, c"PMPI_T_finalize")?,
                index_of: find(RTLD_DEFAULT, c"PMPI_T_cvar_get_index")?,
                open: find(RTLD_DEFAULT, c"PMPI_T_cvar_handle_alloc")?,
                write: find(RTLD_DEFAULT, c"PMPI_T_cvar_write")?,
                close: find(RTLD_DEFAULT, c"PMPI_T_cvar_handle_free")?,
            })
        }
    }

    /// Sets an integer variable to 0, and says whether that worked.
    fn clear(&self, name: &CStr) -> bool {
        let (mut index, mut unused, mut handle, zero): (c_int, c_int, _, c_int) =
            (0, 0, null_mut(), 0);
        // SAFETY: every pointer is to a live local of the type that the call expects.
        unsafe {
            // Initialising again would change the thread level of a tool that came first.
            if (self.index_of)(name.as_ptr(), &mut index) != MPI_SUCCESS
                && (self.init)(MPI_THREAD_MULTIPLE, &mut unused) == MPI_SUCCESS
            {
                // Finalising now would free the tables that MPI_Init is using.
                OWES_FINALIZE.store(true, Ordering::Relaxed);
            }
            if (self.index_of)(name.as_ptr(), &mut index) != MPI_SUCCESS
                || (self.open)(index, null_mut(), &mut handle, &mut unused) != MPI_SUCCESS
            {
                return false;
            }
            let status = (self.write)(handle, (&raw const zero).cast());
            (self.close)(&mut handle);
            status == MPI_SUCCESS
        }
    }
}

/// Turns off the handle cache of 4.0 and 4.1, unless the user has set it.
///
/// That cache tells a receiver to remap only in the first message from a buffer. A receiver that
/// matches a later message first reads through its old mapping, however promptly the sender's hook
/// ran. With the cache off each message carries its handle, and gpumem's cache does the work.
pub fn turn_off_handle_cache() {
    let names =
        ["MPIR_CVAR", "MPIR_PARAM", "MPICH"].map(|it| format!("{it}_CH4_IPC_GPU_HANDLE_CACHE"));
    let set_by_user = (names.iter()).find_map(|name| Some((name, env::var_os(name)?)));
    let warning = match set_by_user {
        Some((name, value)) if value.to_string_lossy().trim() != "0" => format!(
            "MPICH's handle cache is on, so a reallocated buffer can deliver old data: unset {name}"
        ),
        None if Tools::find().is_some_and(|tools| !tools.clear(HANDLE_CACHE)) => {
            "cannot turn off MPICH's handle cache: set MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE=0".into()
        }
        _ => return,
    };
    gpumem::log(Level::Warning, &warning);
}

/// Undoes what `turn_off_handle_cache` left open.
pub fn finalize() {
    if OWES_FINALIZE.swap(false, Ordering::Relaxed)
        && let Some(tools) = Tools::find()
    {
        // SAFETY: this balances our own initialisation.
        unsafe { (tools.finalize)() };
    }
}

//! Opens libraries and finds their symbols. Each call takes the dynamic loader's lock, and so waits for any
//! constructor that is running. None leaves an error behind for the program's next `dlerror`.

use std::ffi::{CStr, c_void};

use super::sync::assert_no_lock_is_held;

/// A place to look for symbols: a shared library that stays loaded for the life of the process, or a search order.
#[derive(Debug, Clone, Copy)]
pub struct Library(*mut c_void);

// SAFETY: any thread may pass the loader's handles to it.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// This finds the definition that comes first in the process.
    pub const FIRST: Library = Library(libc::RTLD_DEFAULT);
    /// This finds the definition that comes after gpumem's.
    pub const NEXT: Library = Library(libc::RTLD_NEXT);

    pub fn load(name: &CStr) -> Result<Library, String> {
        Library::open(name, libc::RTLD_NOW)
    }

    pub fn if_loaded(name: &CStr) -> Option<Library> {
        Library::open(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()
    }

    fn open(name: &CStr, flags: i32) -> Result<Library, String> {
        assert_no_lock_is_held("dlopen");
        // SAFETY: the name is a C string.
        let handle = unsafe { libc::dlopen(name.as_ptr(), flags) };
        if handle.is_null() {
            return Err(take_loader_error());
        }
        Ok(Library(handle))
    }

    pub fn symbol(self, name: &CStr) -> Option<usize> {
        assert_no_lock_is_held("dlsym");
        // SAFETY: the handle is open or an `RTLD_` constant, and the name is a C string.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) } as usize;
        if address == 0 {
            take_loader_error();
        }
        (address != 0).then_some(address)
    }

    /// # Safety
    /// `F` is the function pointer type that the library's header gives `name`.
    pub unsafe fn function<F: Copy>(self, name: &CStr) -> Option<F> {
        // SAFETY: the caller's promise.
        Some(unsafe { std::mem::transmute_copy(&self.symbol(name)?) })
    }
}

/// The definition of `name` in a loaded `library` or its dependencies. The library is not kept loaded.
pub fn definition_seen_by(library: &CStr, name: &CStr) -> Option<usize> {
    let library = Library::if_loaded(library)?;
    let address = library.symbol(name);
    // SAFETY: this gives back only the reference taken above.
    unsafe { libc::dlclose(library.0) };
    address
}

fn take_loader_error() -> String {
    // SAFETY: `dlerror` gives NULL or a C string that lasts until this thread's next loader call.
    unsafe {
        let text = libc::dlerror();
        if text.is_null() {
            return "not loaded".into();
        }
        CStr::from_ptr(text).to_string_lossy().into_owned()
    }
}

//! Finds the function that an interposed symbol stands in front of.

use std::cell::Cell;
use std::ffi::{CStr, c_void};

use crate::base::symbols::{self, Library};
use crate::base::sync::{Map, Rank, RwLock, new_map};

const MAX_CALL_SITES: usize = 4096;
const RUNTIMES: [&CStr; 4] = [
    c"libcudart.so.13",
    c"libcudart.so.12",
    c"libcudart.so.11.0",
    c"libcudart.so",
];

/// A loaded library, or the program itself.
pub struct Object {
    pub base: usize,
    pub path: &'static CStr,
}

impl Object {
    /// Gives the object that holds `address`. This takes the loader's lock.
    pub fn containing(address: usize) -> Option<Object> {
        // SAFETY: all-zero is a valid `Dl_info`, and on success its name is the loader's C string,
        // which lasts while the object that we are called from, or are about to call, is loaded.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            let found = libc::dladdr(address as *const c_void, &mut info) != 0;
            (found && !info.dli_fname.is_null()).then(|| Object {
                base: info.dli_fbase as usize,
                path: CStr::from_ptr(info.dli_fname),
            })
        }
    }

    /// Finds `name` in this object or in a library that it depends on.
    fn symbol(&self, name: &CStr) -> Option<usize> {
        symbols::definition_seen_by(self.path, name)
    }
}

/// Whether `address` lies in the same object as gpumem's core.
pub fn is_ours(address: usize) -> bool {
    let base = |address| Object::containing(address).map(|object| object.base);
    base(address) == base(is_ours as *const () as usize)
}

/// Gives the `cudaFree` that the code at `call_site` would have reached without gpumem, or `None` if no
/// runtime is loaded.
#[inline]
pub fn runtime_free(call_site: usize) -> Option<usize> {
    thread_local!(static LAST: Cell<(usize, Option<usize>)> = const { Cell::new((0, None)) });
    match LAST.get() {
        (last, function @ Some(_)) if last == call_site => function,
        _ => remembered_free(call_site).inspect(|&function| LAST.set((call_site, Some(function)))),
    }
}

#[cold]
fn remembered_free(call_site: usize) -> Option<usize> {
    // This lock is only ever tried, since a forked child may have inherited it locked.
    static BY_CALL_SITE: RwLock<Map<usize, usize>> = RwLock::new(Rank::Leaf, new_map());
    let remembered = BY_CALL_SITE.try_read();
    if let Some(function) = remembered.and_then(|map| map.get(&call_site).copied()) {
        return Some(function);
    }
    let function = resolve(c"cudaFree", call_site)?;
    // This reference keeps the runtime loaded, so that the remembered address stays valid.
    Library::if_loaded(Object::containing(function)?.path);
    if let Some(mut map) = BY_CALL_SITE.try_write()
        && map.len() < MAX_CALL_SITES
    {
        map.insert(call_site, function);
    }
    Some(function)
}

fn resolve(name: &CStr, call_site: usize) -> Option<usize> {
    let foreign = |address: &usize| !is_ours(*address);
    let next = Library::NEXT.symbol(name).filter(foreign);
    // The next definition wins if it is another interposer's. If it is a runtime's, the caller's own runtime
    // comes first, since a process can have several.
    next.filter(|&next| !is_in_runtime(next))
        .or_else(|| {
            let caller = Object::containing(call_site)?;
            let runtime = Object::containing(caller.symbol(c"cudaRuntimeGetVersion")?)?;
            runtime.symbol(name).filter(foreign)
        })
        .or(next)
        .or_else(|| {
            let mut loaded = RUNTIMES
                .iter()
                .filter_map(|soname| Library::if_loaded(soname));
            loaded.find_map(|runtime| runtime.symbol(name).filter(foreign))
        })
}

fn is_in_runtime(address: usize) -> bool {
    Object::containing(address).is_some_and(|object| {
        let version = object.symbol(c"cudaRuntimeGetVersion");
        version
            .and_then(Object::containing)
            .is_some_and(|owner| owner.base == object.base)
    })
}

/// Gives the path of the library whose `ncclMemAlloc` the program's calls reach, if it is not gpumem.
pub fn rival_nccl() -> Option<String> {
    let winner = Library::FIRST
        .symbol(c"ncclMemAlloc")
        .filter(|&f| !is_ours(f))?;
    Some(
        Object::containing(winner)?
            .path
            .to_string_lossy()
            .into_owned(),
    )
}

/// Whether gpumem was linked or preloaded, and not opened privately, so that its symbols can interpose.
pub fn is_in_global_scope() -> bool {
    // The search uses the program's handle, because `RTLD_DEFAULT` would search gpumem's own scope too.
    symbols::definition_seen_by(c"", c"gpumem_version").is_some()
}

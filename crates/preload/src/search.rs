//! Where the dynamic loader looks for a library on another object's behalf.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

const RTLD_DL_LINKMAP: c_int = 2;

/// glibc's `Dl_serpath`.
#[repr(C)]
struct Folder {
    name: *const c_char,
    flags: c_uint,
}

/// glibc's `Dl_serinfo`. The folders and their names follow it.
#[repr(C)]
#[derive(Default)]
struct Header {
    size: usize,
    count: c_uint,
    folders: [Folder; 0],
}

/// The folders that `caller`'s run path adds, with all that are searched before them, in order.
/// What remains, the loader's cache included, is the same for every caller.
pub fn folders_first_for(caller: usize) -> Vec<Vec<u8>> {
    let mut folders = searched_by(caller).unwrap_or_default();
    let mut common = searched_by(libc::dlinfo as *const () as usize).unwrap_or_default();
    while common
        .pop()
        .is_some_and(|last| folders.last() == Some(&last))
    {
        folders.pop();
    }
    folders
}

fn searched_by(address: usize) -> Option<Vec<Vec<u8>>> {
    // SAFETY: all-zero is a valid `Dl_info`; a link map is a handle in glibc; and the buffer is
    // aligned, has the size that the loader asked for, and holds the names that it points to.
    unsafe {
        let (mut info, mut object) = (std::mem::zeroed(), null_mut());
        let found = libc::dladdr1(
            address as *const c_void,
            &mut info,
            &mut object,
            RTLD_DL_LINKMAP,
        );
        let mut header = Header::default();
        if found == 0
            || libc::dlinfo(object, libc::RTLD_DI_SERINFOSIZE, (&raw mut header).cast()) != 0
        {
            return None;
        }
        let mut buffer = vec![
            0usize;
            header
                .size
                .max(size_of::<Header>())
                .div_ceil(size_of::<usize>())
        ];
        let (list, count) = (buffer.as_mut_ptr().cast::<Header>(), header.count as usize);
        list.write(header);
        if libc::dlinfo(object, libc::RTLD_DI_SERINFO, list.cast()) != 0 {
            return None;
        }
        let folders = std::slice::from_raw_parts(list.add(1).cast::<Folder>(), count);
        let name = |folder: &Folder| CStr::from_ptr(folder.name).to_bytes().to_vec();
        Some(folders.iter().map(name).collect())
    }
}

//! The driver's loaded segments, and room for our slots within reach of its code.

use std::ffi::c_void;
use std::ops::Range;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::error::{Error, Result};

/// A displacement spans 2 GiB; the rest is left for the size of the driver itself.
const REACH: usize = 0x7000_0000;

#[derive(Debug, Default)]
pub struct Image {
    pub code: Vec<Range<usize>>,
    pub data: Vec<Range<usize>>,
    end: usize,
}

impl Image {
    /// The loaded object that has code at `address`.
    pub fn containing(address: usize) -> Option<Image> {
        type Search = (usize, Option<Image>);

        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> i32 {
            // SAFETY: the loader passes a valid description, and the `Search` given to it below.
            let (info, (address, found)) = unsafe { (&*info, &mut *search.cast::<Search>()) };
            // SAFETY: the loader's description has that many headers.
            let headers =
                unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            let mut image = Image::default();
            for header in headers
                .iter()
                .filter(|header| header.p_type == libc::PT_LOAD)
            {
                let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                let range = start..start + header.p_memsz as usize;
                image.end = image.end.max(range.end);
                if header.p_flags & libc::PF_X != 0 {
                    image.code.push(range);
                } else if header.p_flags & libc::PF_W != 0 {
                    image.data.push(range);
                }
            }
            if image.code.iter().any(|range| range.contains(address)) {
                *found = Some(image);
            }
            found.is_some().into()
        }

        let mut search: Search = (address, None);
        // SAFETY: `visit` uses its last argument as the `Search` that it is.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    /// Up to `most` bytes of code from `address`.
    pub fn code_at(&self, address: usize, most: usize) -> &'static [u8] {
        let Some(segment) = self.code.iter().find(|range| range.contains(&address)) else {
            return &[];
        };
        // SAFETY: the bytes lie in a readable segment of a library that is never unloaded.
        unsafe { std::slice::from_raw_parts(address as *const u8, most.min(segment.end - address)) }
    }

    /// Writable memory near the code, for good. The unused end of the image's last page is always
    /// in reach, where a process crowded with libraries may have no free address that is.
    pub fn room_nearby(&self, bytes: usize) -> Option<usize> {
        let start = self.end.next_multiple_of(8);
        let ends_in_data = self.data.iter().any(|range| range.end == self.end);
        if ends_in_data && start + bytes <= self.end.next_multiple_of(page_size()) {
            return Some(start);
        }
        map_page_near(self.code.first()?.start)
    }
}

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn map_page_near(code: usize) -> Option<usize> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let page = page_size();
    let map_at = |address: usize| {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: without `MAP_FIXED` the address is only a hint, so nothing is replaced.
        let got =
            unsafe { mm::mmap_anonymous(address as *mut c_void, page, access, flags) }.ok()?;
        if (got as usize).abs_diff(code) < REACH {
            return Some(got as usize);
        }
        // SAFETY: the page was mapped just above, and nothing refers to it.
        unsafe { mm::munmap(got, page) }.ok().and(None)
    };
    let end_of = |line: &str| usize::from_str_radix(line.split(['-', ' ']).nth(1)?, 16).ok();
    String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(end_of)
        .filter(|end| end.abs_diff(code) < REACH)
        .find_map(map_at)
}

/// Runs `change` while the code in `range` is writable. It stays executable throughout.
pub fn with_writable_code(range: Range<usize>, change: impl FnOnce()) -> Result<()> {
    let start = range.start & !(page_size() - 1);
    let protect = |extra: MprotectFlags| {
        let access = MprotectFlags::READ | MprotectFlags::EXEC | extra;
        // SAFETY: the range is the driver's code, which keeps every permission that it needs.
        unsafe { mm::mprotect(start as *mut c_void, range.end - start, access) }
            .map_err(Error::system("the driver's code cannot be made writable"))
    };
    protect(MprotectFlags::WRITE)?;
    change();
    // A security policy may refuse this for modified pages; they then stay as they are, and work.
    let _ = protect(MprotectFlags::empty());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_found_when_the_image_has_no_room() {
        let code = libc::getpid as *const () as usize;
        let image = Image::containing(code).unwrap();
        let room = image.room_nearby(page_size()).unwrap();
        assert!(room.abs_diff(code) < REACH);
        assert!(!image.data.iter().any(|range| range.contains(&room)));
    }
}

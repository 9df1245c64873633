//! The driver's loaded segments, and room for our slots within reach of its code.

use std::ffi::c_void;
use std::ops::Range;

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use super::stub::STRIDE;
use crate::base::loaded;

/// How far our slots may lie from the driver's. A field spans 2 GiB, or 4 on aarch64, less the driver's size.
const REACH: usize = if cfg!(target_arch = "aarch64") {
    0xf000_0000
} else {
    0x7000_0000
};

#[derive(Debug, Default)]
pub struct Image {
    pub code: Vec<Range<usize>>,
    /// The ranges that are still writable after relocation.
    pub data: Vec<Range<usize>>,
    /// The object's path, which is empty for the program itself.
    pub path: String,
}

impl Image {
    /// The loaded object that has code at `address`.
    pub fn containing(address: usize) -> Option<Image> {
        loaded::find(|record| {
            let read_only = record.segments(libc::PT_GNU_RELRO);
            let read_only_end = read_only.map(|it| it.range.end).max().unwrap_or(0);
            let mut image = Image::default();
            for loaded::Segment { range, flags } in record.segments(libc::PT_LOAD) {
                if flags & libc::PF_X != 0 {
                    image.code.push(range);
                } else if flags & libc::PF_W != 0 {
                    image.data.push(range.start.max(read_only_end)..range.end);
                }
            }
            image.code.iter().find(|range| range.contains(&address))?;
            image.path = String::from_utf8_lossy(record.path()).into();
            Some(image)
        })
    }

    /// Names, for a message, whoever has the code at `address`.
    pub fn owner_of(address: usize) -> String {
        match Image::containing(address) {
            Some(image) if image.path.is_empty() => "the program".into(),
            Some(image) => image.path,
            None => format!("code at {address:#x}, which is in no library,"),
        }
    }

    /// Up to `most` bytes of code from `address`.
    pub fn code_at(&self, address: usize, most: usize) -> &'static [u8] {
        let Some(segment) = self.code.iter().find(|range| range.contains(&address)) else {
            return &[];
        };
        // SAFETY: the bytes lie in a readable segment of a library that is never unloaded.
        unsafe { std::slice::from_raw_parts(address as *const u8, most.min(segment.end - address)) }
    }

    /// Maps memory, for good, that has a place for each of `slots` at one common distance, and gives that
    /// distance: a multiple of [`STRIDE`].
    pub fn mirror(slots: Range<usize>) -> Option<isize> {
        let page = page_size();
        let pages = slots.start / page * page..slots.end.next_multiple_of(page);
        let map_at = |hint: usize, size: usize| {
            let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
            // SAFETY: without `MAP_FIXED` the address is only a hint, so nothing is replaced.
            let got =
                unsafe { mm::mmap_anonymous(hint as *mut c_void, size, access, flags) }.ok()?;
            place_in(got as usize..got as usize + size, &pages).or_else(|| {
                // SAFETY: the memory was mapped just above, and nothing refers to it.
                unsafe { mm::munmap(got, size) }.ok().and(None)
            })
        };
        // In a process that is crowded with libraries, only small gaps may be within reach.
        let place = map_at(0, pages.len() + STRIDE).or_else(|| {
            let mut places = gaps().into_iter().filter_map(|gap| place_in(gap, &pages));
            places.find_map(|place| map_at(place, pages.len()))
        })?;
        Some(place.wrapping_sub(pages.start).cast_signed())
    }
}

/// The lowest start in `room` for a mirror of `pages`.
fn place_in(room: Range<usize>, pages: &Range<usize>) -> Option<usize> {
    let lowest = room.start.max(pages.start.saturating_sub(REACH));
    let place = lowest + pages.start.wrapping_sub(lowest) % STRIDE;
    (place + pages.len() <= room.end && place <= pages.start + REACH).then_some(place)
}

/// The free ranges between this process's mappings.
fn gaps() -> Vec<Range<usize>> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let range_of = |line: &str| {
        let mut bounds = line
            .split(['-', ' '])
            .map(|it| usize::from_str_radix(it, 16).ok());
        Some(bounds.next()??..bounds.next()??)
    };
    let mapped: Vec<_> = String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(range_of)
        .collect();
    mapped
        .windows(2)
        .map(|pair| pair[0].end..pair[1].start)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    static WRITABLE: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
    static RELOCATED: &&str = &"This pointer is written once, by the loader.";

    #[test]
    fn only_what_stays_writable_can_hold_a_slot() {
        let image = Image::containing(gaps as *const () as usize).unwrap();
        let is_data = |address| image.data.iter().any(|range| range.contains(&address));
        assert!(is_data(WRITABLE.as_ptr() as usize));
        assert!(!is_data(std::ptr::from_ref(RELOCATED) as usize));
    }

    #[test]
    fn a_gap_serves_if_it_has_the_pages_at_the_right_offset() {
        let base = 1 << 40;
        let pages = base + 0x3000..base + 0x5000;
        let place = |gap: Range<usize>| place_in(gap, &pages);
        assert_eq!(place(base - 0xd000..base - 0xb000), Some(base - 0xd000));
        assert_eq!(place(base - 0xc000..base), None);
        assert_eq!(place(0..base), Some(pages.start - REACH));
        assert_eq!(place(base + REACH + STRIDE..usize::MAX), None);
    }

    #[test]
    fn a_mirror_is_found_far_from_where_new_mappings_go() {
        let slots = WRITABLE.as_ptr() as usize..WRITABLE.as_ptr() as usize + 8000;
        let shift = Image::mirror(slots.clone()).unwrap();
        assert!(shift % STRIDE as isize == 0 && shift.unsigned_abs() < REACH + STRIDE);
        for slot in [slots.start, slots.end - 8] {
            // SAFETY: the mirror has a place for each slot.
            let content = unsafe { *(slot.wrapping_add_signed(shift) as *const usize) };
            assert_eq!(content, 0);
        }
    }
}

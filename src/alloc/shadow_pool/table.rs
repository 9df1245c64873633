//! Which objects and pages a pool has, and which pages have free slots.

use std::collections::BTreeMap;

use super::page::{Layout, NamedStream, Page};
use crate::base::error::{Result, invalid};
use crate::base::sync::Map;

/// The host side of an object: zeroed memory, aligned to 16 bytes, that only the program reads and writes.
pub type Twin = Vec<u128>;

#[derive(Debug)]
pub struct Object {
    page: usize,
    pub twin: Twin,
}

#[derive(Debug, Default)]
pub struct Table {
    objects: Map<usize, Object>,
    pages: Map<usize, Page>,
    /// The pages with a free slot, by slot size and by the turn of their last use.
    open: BTreeMap<(usize, u64), usize>,
    turn: u64,
    device_bytes: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Usage {
    pub objects: usize,
    pub pages: usize,
    pub device_bytes: usize,
}

impl Table {
    pub fn usage(&self) -> Usage {
        Usage {
            objects: self.objects.len(),
            pages: self.pages.len(),
            device_bytes: self.device_bytes,
        }
    }

    pub fn object(&self, address: usize) -> Result<&Object> {
        let object = self.objects.get(&address);
        object.ok_or_else(|| invalid!("no object of this pool starts at {address:#x}"))
    }

    /// Takes a slot in a page that exists, or hands the twin back. The latest page is tried
    /// first, since a stream can always use the slots that it has just freed.
    pub fn place(
        &mut self,
        size: usize,
        twin: Twin,
        lane: NamedStream,
    ) -> Result<Result<usize, Twin>> {
        let slot_size = Layout::for_object(size).slot_size;
        let open = self.open.range((slot_size, 0)..=(slot_size, u64::MAX));
        for (_, &page) in open.rev() {
            if let Some(address) = page_at(&mut self.pages, page).take(size, lane)? {
                self.objects.insert(address, Object { page, twin });
                self.refile(page);
                return Ok(Ok(address));
            }
        }
        Ok(Err(twin))
    }

    /// Adds a page whose only object is at `address`.
    pub fn add_page(&mut self, page: Page, address: usize, twin: Twin) {
        let base = page.base;
        self.device_bytes += page.layout.bytes();
        self.objects.insert(address, Object { page: base, twin });
        self.pages.insert(base, page);
        self.refile(base);
    }

    /// Frees the object's slot. For a page's last object, gives the page and twin for the caller to release.
    pub fn remove(&mut self, address: usize, lane: NamedStream) -> Result<Option<(Page, Twin)>> {
        let base = self.object(address)?.page;
        let page = page_at(&mut self.pages, base);
        if page.has_one_object() {
            let twin = self.objects.remove(&address).map(|object| object.twin);
            return Ok(self.remove_page(base).zip(twin));
        }
        page.give_back(address, lane)?;
        self.objects.remove(&address);
        self.refile(base);
        Ok(None)
    }

    /// Drops each page, and its objects, that `release` accepts. Stops at the first failure.
    pub fn clear(&mut self, mut release: impl FnMut(&mut Page) -> Result<()>) -> Result<()> {
        let bases: Vec<usize> = self.pages.keys().copied().collect();
        let result = bases.into_iter().try_for_each(|base| {
            release(page_at(&mut self.pages, base))?;
            self.remove_page(base);
            Ok(())
        });
        self.objects
            .retain(|_, it| self.pages.contains_key(&it.page));
        result
    }

    fn remove_page(&mut self, base: usize) -> Option<Page> {
        let page = self.pages.remove(&base)?;
        self.open.remove(&(page.layout.slot_size, page.turn));
        self.device_bytes -= page.layout.bytes();
        Some(page)
    }

    fn refile(&mut self, base: usize) {
        let page = page_at(&mut self.pages, base);
        self.open.remove(&(page.layout.slot_size, page.turn));
        self.turn += 1;
        page.turn = self.turn;
        if !page.is_full() {
            self.open.insert((page.layout.slot_size, page.turn), base);
        }
    }
}

fn page_at(pages: &mut Map<usize, Page>, base: usize) -> &mut Page {
    pages.get_mut(&base).expect("a page outlives its objects")
}

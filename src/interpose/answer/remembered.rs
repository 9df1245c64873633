//! Repeats the driver's answers to pointer queries, until the registry next changes.
//!
//! The registry says which buffer an address is in, or that it is ordinary host memory. Each thread
//! keeps the driver's last answers for that buffer byte for byte, so this file assumes nothing about them.

use std::cell::RefCell;
use std::ffi::c_void;

use crate::driver::Context;
use crate::driver::sys::*;
use crate::ops::query;
use crate::patch::{self, Trust};
use crate::registry::{self, Kind};

/// The attributes that are remembered. Each is the same all over a buffer, and no call changes it.
const NAMES: [i32; 8] = [
    CU_POINTER_ATTRIBUTE_CONTEXT,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
    CU_POINTER_ATTRIBUTE_HOST_POINTER,
    CU_POINTER_ATTRIBUTE_BUFFER_ID,
    CU_POINTER_ATTRIBUTE_IS_MANAGED,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
];
/// For each attribute's number, its index in [`NAMES`], or `u8::MAX` if it is not remembered.
const PLACES: [u8; 32] = {
    let (mut places, mut index) = ([u8::MAX; 32], 0);
    while index < NAMES.len() {
        places[NAMES[index] as usize] = index as u8;
        index += 1;
    }
    places
};
const RECORDS: usize = 8;
/// Fills a result before the driver's call. No answer ends in these bytes, so they show how many it wrote.
const UNWRITTEN: u64 = 0xa5a5_a5a5_a5a5_a5a5;

/// `cuPointerGetAttribute` or `cuPointerGetAttributes`. Only the first fails for an unknown address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    One,
    Several,
}

/// One call's arguments.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub form: Form,
    pub names: &'a [i32],
    pub places: &'a [*mut c_void],
    pub address: usize,
}

#[derive(Clone, Copy)]
struct Reply {
    value: u64,
    width: u8,
    /// Whether the value is stored as an offset from the address that was asked about.
    is_offset: bool,
    code: i32,
}

/// What a record's answers are about, and the version of the registry for which they hold.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Subject {
    version: u64,
    context: usize,
    /// The buffer's start, or 0 for all ordinary host memory.
    base: usize,
}

#[derive(Clone, Copy)]
struct Record {
    key: Subject,
    is_steady: bool,
    replies: [[Option<Reply>; NAMES.len()]; 2],
}

impl Record {
    /// This record matches no query, since the registry's version is even whenever it can be read.
    const NONE: Record = Record {
        key: Subject {
            version: 1,
            context: 0,
            base: 0,
        },
        is_steady: false,
        replies: [[None; NAMES.len()]; 2],
    };
}

thread_local! {
    static KEPT: RefCell<[Record; RECORDS]> = const { RefCell::new([Record::NONE; RECORDS]) };
}

impl Subject {
    #[inline(always)]
    fn of(address: usize) -> Option<(Subject, Kind)> {
        let version = registry::version();
        let entry = query::peek(address)?;
        let base = match entry.kind {
            Kind::Pageable if patch::trusts(Trust::HOST_ADDRESSES) => 0,
            Kind::Pinned | Kind::Malloc | Kind::Managed => entry.range.start,
            _ => return None,
        };
        // This fails wherever the query would: in a stream's host function, and at exit.
        let context = Context::current().ok()?.map_or(0, |context| context.0);
        let key = Subject {
            version,
            context,
            base,
        };
        Some((key, entry.kind))
    }

    #[inline(always)]
    fn place(self) -> usize {
        match self.base {
            0 => 0,
            base => 1 + (base.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) % (RECORDS - 1),
        }
    }

    /// Whether the answers last. They do not for another context's memory, which peer access can change, or
    /// for VMM memory, which a grant of access can.
    fn is_steady(self, kind: Kind) -> bool {
        let owner = || registry::buffer_at(self.base)?.context;
        match kind {
            Kind::Pageable => true,
            Kind::Pinned => owner().is_some(),
            _ => owner() == Some(Context(self.context)),
        }
    }
}

#[inline(always)]
fn index_of(name: i32) -> Option<usize> {
    let index = usize::from(*PLACES.get(name as usize)?);
    (index < NAMES.len()).then_some(index)
}

impl Reply {
    fn new(name: i32, written: u64, code: i32, address: usize) -> Reply {
        let width = match written ^ UNWRITTEN {
            0 => 0,
            1..=0xff => 1,
            0x100..=0xffff_ffff => 4,
            _ => 8,
        };
        let pointers = [
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            CU_POINTER_ATTRIBUTE_HOST_POINTER,
        ];
        let is_offset = pointers.contains(&name) && width == 8 && written != 0;
        Reply {
            value: written.wrapping_sub(if is_offset { address as u64 } else { 0 }),
            width,
            is_offset,
            code,
        }
    }

    /// # Safety
    /// `place` has room for this attribute.
    #[inline(always)]
    unsafe fn write(self, place: *mut c_void, address: usize) {
        let value = (self.value).wrapping_add(if self.is_offset { address as u64 } else { 0 });
        // SAFETY: the caller's promise; the driver wrote as many bytes.
        unsafe {
            match self.width {
                8 => place.cast::<u64>().write_unaligned(value),
                4 => place.cast::<u32>().write_unaligned(value as u32),
                1 => place.cast::<u8>().write(value as u8),
                _ => {}
            }
        }
    }
}

/// Writes the remembered answers and gives the call's code, or gives `None` if any answer is unknown.
///
/// # Safety
/// Each place is NULL or has room for its attribute.
#[inline(always)]
pub unsafe fn recall(question: Question) -> Option<i32> {
    let (key, _) = Subject::of(question.address)?;
    KEPT.with(|kept| {
        let kept = kept.try_borrow().ok()?;
        let record = Some(&kept[key.place()]).filter(|record| record.key == key)?;
        let mut code = None;
        for (&name, &place) in question.names.iter().zip(question.places) {
            let reply = record.replies[question.form as usize][index_of(name)?];
            let reply = reply.filter(|_| !place.is_null())?;
            // SAFETY: the caller's promise. If a later answer is unknown, the driver writes this again.
            unsafe { reply.write(place, question.address) };
            code = Some(reply.code);
        }
        code
    })
}

/// Has `ask` put the question to the driver with other places, and keeps the answers. Gives `None`
/// if they cannot be kept, and the call must then go to the driver as it is.
///
/// # Safety
/// As [`recall`].
#[inline(never)]
pub unsafe fn learn(question: Question, ask: impl FnOnce(&[*mut c_void]) -> i32) -> Option<i32> {
    let Question {
        form,
        names,
        places,
        address,
    } = question;
    let is_plain = (1..=NAMES.len()).contains(&names.len())
        && names.iter().all(|&name| index_of(name).is_some())
        && !places.iter().any(|place| place.is_null());
    if !is_plain {
        return None;
    }
    let (key, kind) = Subject::of(address)?;
    KEPT.with(|kept| {
        let mut kept = kept.try_borrow_mut().ok()?;
        let record = &mut kept[key.place()];
        if record.key != key {
            *record = Record {
                key,
                is_steady: key.is_steady(kind),
                ..Record::NONE
            };
        }
        let mut values = record.is_steady.then_some([UNWRITTEN; NAMES.len()])?;
        let first = values.as_mut_ptr();
        let own: [_; NAMES.len()] = std::array::from_fn(|index| first.wrapping_add(index).cast());
        let code = ask(&own);
        let is_lasting =
            code == CUDA_SUCCESS || (form == Form::One && code == CUDA_ERROR_INVALID_VALUE);
        for ((&name, &place), written) in names.iter().zip(places).zip(values) {
            let reply = Reply::new(name, written, code, address);
            record.replies[form as usize][index_of(name)?] = is_lasting.then_some(reply);
            // SAFETY: the caller's promise.
            unsafe { reply.write(place, address) };
        }
        Some(code)
    })
}

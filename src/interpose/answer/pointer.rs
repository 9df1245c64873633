//! Pointer attributes: remembered where they cannot change, and otherwise the driver's.

use std::ffi::c_void;

use super::remembered::{self, Form, Question};
use super::{handle, stream_ordered};
use crate::base::config;
use crate::driver::api::*;
use crate::driver::devices;
use crate::driver::sys::*;
use crate::interpose::call::Call;
use crate::interpose::track::staging;
use crate::lifecycle::sync_memops;
use crate::ops::query;
use crate::patch::{self, Trust};
use crate::registry::{self, vmm};

/// Answers `cuPointerGetAttribute` with no call to the driver's entry point, if it can.
///
/// # Safety
/// `place` is NULL or has room for the attribute.
#[inline(always)]
pub unsafe fn recall_one(place: *mut c_void, name: i32, address: usize) -> Option<i32> {
    let question = Question {
        form: Form::One,
        names: &[name],
        places: &[place],
        address,
    };
    if !patch::trusts(Trust::ANSWERS) || !config::is_sharing() {
        return None;
    }
    // SAFETY: the caller's promise.
    unsafe { remembered::recall(question) }
}

#[inline(always)]
pub fn get_one(call: &Call<cuPointerGetAttribute>) -> i32 {
    let (place, name, address) = call.arguments;
    if !config::is_sharing() {
        return call.forward();
    }
    let question = Question {
        form: Form::One,
        names: &[name],
        places: &[place],
        address,
    };
    answer(question, |places| {
        call.forward_with((places[0], name, address))
    })
}

#[inline(always)]
pub fn get_several(call: &Call<cuPointerGetAttributes>) -> i32 {
    let (count, names, places, address) = call.arguments;
    let are_arrays =
        !names.is_null() && !places.is_null() && names.is_aligned() && places.is_aligned();
    if !config::is_sharing() || !are_arrays {
        return call.forward();
    }
    // SAFETY: the program gave two arrays of this length, which the driver would read.
    let question = unsafe {
        Question {
            form: Form::Several,
            names: std::slice::from_raw_parts(names, count as usize),
            places: std::slice::from_raw_parts(places, count as usize),
            address,
        }
    };
    answer(question, |places| {
        call.forward_with((count, names, places.as_ptr(), address))
    })
}

#[inline(always)]
fn answer(question: Question, forward: impl Fn(&[*mut c_void]) -> i32) -> i32 {
    // SAFETY: the program gave each place for its attribute.
    unsafe { remembered::recall(question) }.unwrap_or_else(|| ask_driver(question, &forward))
}

#[inline(never)]
fn ask_driver(question: Question, forward: &dyn Fn(&[*mut c_void]) -> i32) -> i32 {
    stream_ordered::note_query(question.address);
    staging::note_query(question.address);
    // SAFETY: the program gave each place for its attribute.
    if let Some(code) = unsafe { remembered::learn(question, forward) } {
        return code;
    }
    let code = forward(question.places);
    if is_unknown_to_driver(question, code) {
        // The registry learns a host page here, but no VMM run, which could be long.
        if registry::find(question.address).is_none() && devices::count().is_ok() {
            let _ = query::locate(question.address);
        }
    } else if code == CUDA_SUCCESS {
        correct(question);
    }
    code
}

fn answers(question: Question<'_>) -> impl Iterator<Item = (i32, *mut c_void)> {
    let all = question.names.iter().zip(question.places);
    all.filter_map(|(&name, &place)| (!place.is_null()).then_some((name, place)))
}

fn is_unknown_to_driver(question: Question, code: i32) -> bool {
    // SAFETY: the driver has just written the type there.
    let has_no_type = |(name, place): (i32, *mut c_void)| unsafe {
        name == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && place.cast::<u32>().read_unaligned() == 0
    };
    match question.form {
        Form::One => code == CUDA_ERROR_INVALID_VALUE,
        Form::Several => code == CUDA_SUCCESS && answers(question).any(has_no_type),
    }
}

/// Replaces the flags that the driver has just written where gpumem has changed what they describe.
fn correct(question: Question) {
    let address = question.address;
    for (name, place) in answers(question) {
        if name == CU_POINTER_ATTRIBUTE_RANGE_SIZE {
            let size = place.cast::<usize>();
            // SAFETY: the driver has just written the size there.
            unsafe {
                size.write_unaligned(stream_ordered::own_size(address, size.read_unaligned()))
            };
        }
        let value = match name {
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
                if handle::is_promised_to_ucx(address) =>
            {
                1
            }
            CU_POINTER_ATTRIBUTE_SYNC_MEMOPS if sync_memops::is_kept_by_gpumem(address) => 1,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES if vmm::has_added_type(address) => 0,
            _ => continue,
        };
        // SAFETY: the driver has written a number below 256 there, whose first byte is the lowest.
        unsafe { place.cast::<u8>().write(value) };
    }
}

//! CUDA's checkpoints. A checkpoint or a restore may map its target's memory into the caller until it is
//! completed, so the registry forgets what it knew of such addresses.
//!
//! The target may be this process, whose other CUDA calls then wait. So these handlers only forward.

use crate::interpose::call::{Arguments, Call};
use crate::registry;

pub fn begin(call: &Call<impl Arguments>) -> i32 {
    let code = call.forward();
    registry::forget_pageable();
    code
}

pub fn complete(call: &Call<impl Arguments>) -> i32 {
    registry::forget_foreign();
    let code = call.forward();
    registry::forget_foreign();
    code
}

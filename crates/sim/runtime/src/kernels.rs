//! What nvcc's output imports, so that a library with kernels in it, such as libmpi, loads.
//!
//! Its kernels cannot run here. A launch fails, because success would leave wrong data behind.
//! No argument is read, so none is declared: in the C ABI the caller cleans up after a call.

use crate::call::Call;
use gpumem_sim_common::status::{Code, NOT_SUPPORTED};

/// The handle is only ever passed back to the functions below.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary() -> &'static usize {
    &0
}

#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule() -> bool {
    true
}

macro_rules! ignore {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {}
    )*};
}

macro_rules! refuse {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Code {
            Call::run(stringify!($name), |_| Err(NOT_SUPPORTED))
        }
    )*};
}

ignore!(
    __cudaRegisterFatBinaryEnd,
    __cudaRegisterFunction,
    __cudaRegisterVar,
    __cudaUnregisterFatBinary
);
refuse!(
    __cudaGetKernel,
    __cudaLaunchKernel,
    __cudaPopCallConfiguration,
    __cudaPushCallConfiguration,
    cudaGetSymbolAddress,
    cudaGetSymbolSize,
    cudaLaunchKernel
);

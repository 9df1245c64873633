//! `cuda-driver-sys` and `cuda-runtime-sys` bind CUDA 10.2 with closed enums, so gpumem cannot call
//! through them. They still give a second opinion on everything that is as old as they are.

use cuda_driver_sys as driver;
use cuda_runtime_sys as runtime;
use gpumem_cuda_types as sys;

macro_rules! assert_same_values {
    ($enum:ident: $($name:ident),+ $(,)?) => {
        $(assert_eq!(i64::from(sys::$name), driver::$enum::$name as i64, stringify!($name));)+
    };
}

#[test]
fn error_codes() {
    assert_same_values!(cudaError_enum:
        CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY,
        CUDA_ERROR_NOT_INITIALIZED, CUDA_ERROR_DEINITIALIZED, CUDA_ERROR_NO_DEVICE,
        CUDA_ERROR_NOT_READY, CUDA_ERROR_NOT_PERMITTED,
        CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_UNKNOWN);
}

#[test]
fn pointer_attributes() {
    assert_same_values!(CUpointer_attribute_enum:
        CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    assert_same_values!(CUmemorytype_enum: CU_MEMORYTYPE_HOST);
}

#[test]
fn flags() {
    assert_same_values!(CUstream_flags_enum: CU_STREAM_NON_BLOCKING);
    assert_same_values!(CUevent_flags_enum: CU_EVENT_DISABLE_TIMING);
    assert_same_values!(CUipcMem_flags_enum: CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    assert_same_values!(CUstreamCaptureMode_enum: CU_STREAM_CAPTURE_MODE_RELAXED);
}

#[test]
fn handle_sizes() {
    let ipc_handle = size_of::<sys::CUipcMemHandle>();
    assert_eq!(ipc_handle, size_of::<driver::CUipcMemHandle>());
    assert_eq!(ipc_handle, size_of::<runtime::cudaIpcMemHandle_t>());
    assert_eq!(size_of::<sys::CUuuid>(), size_of::<driver::CUuuid>());
    assert_eq!(size_of::<usize>(), size_of::<driver::CUdeviceptr>());
}

/// The exported `cudaFree` returns the driver's code where it finds no runtime to forward to.
#[test]
fn the_runtime_numbers_its_errors_as_the_driver_does() {
    use runtime::cudaError::*;
    for (ours, theirs) in [
        (sys::CUDA_SUCCESS, cudaSuccess),
        (sys::CUDA_ERROR_INVALID_VALUE, cudaErrorInvalidValue),
        (sys::CUDA_ERROR_OUT_OF_MEMORY, cudaErrorMemoryAllocation),
        (sys::CUDA_ERROR_DEINITIALIZED, cudaErrorCudartUnloading),
        (sys::CUDA_ERROR_NO_DEVICE, cudaErrorNoDevice),
        (sys::CUDA_ERROR_UNKNOWN, cudaErrorUnknown),
    ] {
        assert_eq!(ours, theirs as i32);
    }
}

//! Error codes. The driver and the runtime give the same number to each of these.

use std::ffi::CStr;

pub type Code = i32;
pub type Status<T = ()> = Result<T, Code>;

pub struct Description {
    pub driver_name: &'static CStr,
    pub runtime_name: &'static CStr,
    pub text: &'static CStr,
}

const fn c_text(terminated: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(terminated.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("not a C string"),
    }
}

macro_rules! codes {
    ($($name:ident = $code:literal, $runtime:ident, $text:literal;)*) => {
        $(pub const $name: Code = $code;)*

        pub fn describe(code: Code) -> Option<Description> {
            let (driver_name, runtime_name, text) = match code {
                0 => (c"CUDA_SUCCESS", c"cudaSuccess", c"no error"),
                $($code => (
                    c_text(concat!("CUDA_ERROR_", stringify!($name), "\0")),
                    c_text(concat!("cudaError", stringify!($runtime), "\0")),
                    $text,
                ),)*
                _ => return None,
            };
            Some(Description { driver_name, runtime_name, text })
        }
    };
}

codes! {
    INVALID_VALUE = 1, InvalidValue, c"invalid argument";
    OUT_OF_MEMORY = 2, MemoryAllocation, c"out of memory";
    NOT_INITIALIZED = 3, InitializationError, c"initialization error";
    DEINITIALIZED = 4, CudartUnloading, c"driver shutting down";
    INVALID_MEMCPY_DIRECTION = 21, InvalidMemcpyDirection, c"invalid copy direction";
    STUB_LIBRARY = 34, StubLibrary, c"the driver is a stub library";
    INSUFFICIENT_DRIVER = 35, InsufficientDriver, c"no usable driver is installed";
    CALL_REQUIRES_NEWER_DRIVER = 36, CallRequiresNewerDriver, c"the call needs a newer driver";
    DEVICE_UNAVAILABLE = 46, DevicesUnavailable, c"the device is busy or unavailable";
    NO_DEVICE = 100, NoDevice, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, InvalidDevice, c"invalid device ordinal";
    INVALID_IMAGE = 200, InvalidKernelImage, c"invalid kernel image";
    INVALID_CONTEXT = 201, DeviceUninitialized, c"invalid device context";
    MAP_FAILED = 205, MapBufferObjectFailed, c"mapping failed";
    ALREADY_MAPPED = 208, AlreadyMapped, c"already mapped";
    PEER_ACCESS_UNSUPPORTED = 217, PeerAccessUnsupported, c"the devices cannot reach each other";
    FILE_NOT_FOUND = 301, FileNotFound, c"file not found";
    OPERATING_SYSTEM = 304, OperatingSystem, c"a system call failed";
    INVALID_HANDLE = 400, InvalidResourceHandle, c"invalid resource handle";
    ILLEGAL_STATE = 401, IllegalState, c"not possible in the present state";
    NOT_FOUND = 500, SymbolNotFound, c"named symbol not found";
    NOT_READY = 600, NotReady, c"device not ready";
    ILLEGAL_ADDRESS = 700, IllegalAddress, c"an illegal memory access was encountered";
    PEER_ACCESS_ALREADY_ENABLED = 704, PeerAccessAlreadyEnabled, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, PeerAccessNotEnabled, c"peer access is not enabled";
    CONTEXT_IS_DESTROYED = 709, ContextIsDestroyed, c"context is destroyed";
    HOST_MEMORY_ALREADY_REGISTERED = 712, HostMemoryAlreadyRegistered, c"the range is already registered";
    HOST_MEMORY_NOT_REGISTERED = 713, HostMemoryNotRegistered, c"the range is not registered";
    NOT_PERMITTED = 800, NotPermitted, c"operation not permitted";
    NOT_SUPPORTED = 801, NotSupported, c"operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, StreamCaptureUnsupported, c"not permitted during a capture";
    STREAM_CAPTURE_INVALIDATED = 901, StreamCaptureInvalidated, c"an earlier error ended the capture";
    STREAM_CAPTURE_MERGE = 902, StreamCaptureMerge, c"two captures would merge";
    STREAM_CAPTURE_UNMATCHED = 903, StreamCaptureUnmatched, c"the capture began on another stream";
    STREAM_CAPTURE_ISOLATION = 905, StreamCaptureIsolation, c"a capture would depend on uncaptured work";
    STREAM_CAPTURE_IMPLICIT = 906, StreamCaptureImplicit, c"the legacy stream would depend on a capture";
    CAPTURED_EVENT = 907, CapturedEvent, c"the event was last recorded in a capture";
    STREAM_CAPTURE_WRONG_THREAD = 908, StreamCaptureWrongThread, c"the capture began on another thread";
    UNKNOWN = 999, Unknown, c"unknown error";
}

/// Fails with `code` unless `condition` holds.
pub fn ensure(condition: bool, code: Code) -> Status {
    if condition { Ok(()) } else { Err(code) }
}

/// Runs the body of a C entry point. A panic becomes [`UNKNOWN`].
pub fn guard(body: impl FnOnce() -> Status) -> Code {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    outcome.unwrap_or(Err(UNKNOWN)).err().unwrap_or(0)
}

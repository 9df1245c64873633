//! MPL's types, as far as the adapters touch them.

use std::ffi::{c_int, c_void};

/// The answer to a pointer query, which is also the first 24 bytes of `cudaPointerAttributes`.
#[repr(C)]
#[derive(Default)]
pub struct PointerInfo {
    pub kind: c_int,
    pub device: c_int,
    pub device_pointer: usize,
    pub host_pointer: usize,
}

pub const MPL_SUCCESS: c_int = 0;
pub const MPL_GPU_TYPE_CUDA: c_int = 1;
pub const MPL_GPU_DEVICE_INVALID: c_int = -1;
/// `MPL_pointer_type_t`, `cudaMemoryType` and gpumem number the kinds of memory alike.
pub const MPL_GPU_POINTER_UNREGISTERED_HOST: c_int = 0;
pub const MPL_GPU_POINTER_DEV: c_int = 2;
pub const MPL_GPU_IPC_HANDLE_SHAREABLE: c_int = 0;

pub type FreeHook = unsafe extern "C" fn(*mut c_void);
pub type HostFn = unsafe extern "C" fn(*mut c_void);
pub type Stream = *mut c_void;

/// All of `MPL_pointer_attr_t` under CUDA 12. CUDA 13 appends 64 reserved bytes that nothing reads, so this
/// layout serves both.
#[repr(C)]
pub struct PointerAttr {
    pub kind: c_int,
    pub device: c_int,
    pub device_attr: PointerInfo,
}

/// All of `MPL_gpu_ipc_mem_handle_t` up to 4.3.0. 4.3.1 appends a buffer id that only the back end reads, so
/// this layout serves every 4.3 release.
#[repr(C)]
pub struct IpcHandle([u8; 64]);

/// The end of `MPL_gpu_info_t`, which is the same in every version that has one.
#[repr(C)]
pub struct InfoFlags {
    pub use_immediate_cmdlist: bool,
    pub roundrobin_cmdq: bool,
    pub enable_ipc: bool,
    pub ipc_handle_type: c_int,
    /// MPICH sets this flag unless the user chose its generic cache or none. While the flag stays set, MPICH
    /// bypasses its own caches, which is what the adapters want.
    pub specialized_cache: bool,
}

impl InfoFlags {
    pub const DEFAULT: Self = Self {
        use_immediate_cmdlist: false,
        roundrobin_cmdq: false,
        enable_ipc: true,
        ipc_handle_type: MPL_GPU_IPC_HANDLE_SHAREABLE,
        specialized_cache: false,
    };
}

/// `MPL_gpu_info_t` in 4.2.
#[repr(C)]
pub struct Info42 {
    pub debug_summary: c_int,
    pub flags: InfoFlags,
}

/// `MPL_gpu_info_t` from 4.3.
#[repr(C)]
pub struct Info43 {
    pub debug_summary: c_int,
    pub max_cache_entries: c_int,
    pub flags: InfoFlags,
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    // The expected figures come from compiling each release's own `mpl_gpu.h`.

    #[test]
    fn pointer_attr_is_laid_out_as_in_mpl() {
        assert_eq!(size_of::<PointerAttr>(), 32);
        assert_eq!(offset_of!(PointerAttr, device), 4);
        assert_eq!(offset_of!(PointerAttr, device_attr.kind), 8);
        assert_eq!(offset_of!(PointerAttr, device_attr.device), 12);
        assert_eq!(offset_of!(PointerAttr, device_attr.device_pointer), 16);
        assert_eq!(offset_of!(PointerAttr, device_attr.host_pointer), 24);
    }

    #[test]
    fn info_is_laid_out_as_in_4_2() {
        assert_eq!(size_of::<Info42>(), 16);
        assert_eq!(offset_of!(Info42, flags.enable_ipc), 6);
        assert_eq!(offset_of!(Info42, flags.ipc_handle_type), 8);
        assert_eq!(offset_of!(Info42, flags.specialized_cache), 12);
    }

    #[test]
    fn info_is_laid_out_as_in_4_3_and_5_0() {
        assert_eq!(size_of::<Info43>(), 20);
        assert_eq!(offset_of!(Info43, max_cache_entries), 4);
        assert_eq!(offset_of!(Info43, flags.enable_ipc), 10);
        assert_eq!(offset_of!(Info43, flags.ipc_handle_type), 12);
        assert_eq!(offset_of!(Info43, flags.specialized_cache), 16);
    }
}

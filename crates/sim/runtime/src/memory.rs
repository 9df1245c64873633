//! Allocation, pools, IPC, pointer attributes, copies and memsets.

use crate::call::Call;
use gpumem_sim_common::args::Out;
use gpumem_sim_common::status::*;

const LAST_COPY_KIND: u32 = 4;
const TYPE_MANAGED: u32 = 3;
const TYPE_UNIFIED: usize = 4;
/// The `CUpointer_attribute`s: memory type, device, device pointer, host pointer, is managed.
const POINTER_ATTRIBUTES: [u32; 5] = [2, 9, 3, 4, 8];

/// `cudaPointerAttributes`, as CUDA 13 has it.
#[repr(C)]
#[derive(Default)]
struct PointerAttributes {
    kind: u32,
    device: i32,
    device_pointer: usize,
    host_pointer: usize,
    reserved: [i64; 8],
}

#[repr(C)]
struct IpcHandle([u8; 64]);

/// A `CUDA_MEMCPY2D` between two `(address, pitch)`s.
fn rectangle(to: (usize, usize), from: (usize, usize), width: usize, height: usize) -> Vec<usize> {
    let side = |(address, pitch)| [0, 0, TYPE_UNIFIED, 0, address, 0, pitch];
    [&side(from)[..], &side(to), &[width, height]].concat()
}

/// With unified addressing the pointers give the direction, so the kind is only checked.
fn for_copy(call: Call, kind: u32) -> Status<Call> {
    ensure(kind <= LAST_COPY_KIND, INVALID_MEMCPY_DIRECTION)?;
    call.with_context()
}

forward! {
    cudaFree => cuMemFree(address: usize);
    cudaMemGetInfo => cuMemGetInfo(free: usize, total: usize);

    cudaHostAlloc => cuMemHostAlloc(out: usize, size: usize, flags: u32);
    cudaFreeHost => cuMemFreeHost(address: usize);
    cudaHostRegister => cuMemHostRegister(address: usize, size: usize, flags: u32);
    cudaHostUnregister => cuMemHostUnregister(address: usize);
    cudaHostGetDevicePointer => cuMemHostGetDevicePointer(out: usize, address: usize, flags: u32);
    cudaHostGetFlags => cuMemHostGetFlags(out: usize, address: usize);

    cudaIpcGetMemHandle => cuIpcGetMemHandle(out: usize, address: usize);
    cudaIpcOpenMemHandle => cuIpcOpenMemHandle(out: usize, handle: IpcHandle, flags: u32);
    cudaIpcCloseMemHandle => cuIpcCloseMemHandle(address: usize);

    cudaMallocAsync, cudaMallocAsync_ptsz => cuMemAllocAsync(out: usize, size: usize, stream: usize);
    cudaMallocFromPoolAsync, cudaMallocFromPoolAsync_ptsz =>
        cuMemAllocFromPoolAsync(out: usize, size: usize, pool: usize, stream: usize);
    cudaFreeAsync, cudaFreeAsync_ptsz => cuMemFreeAsync(address: usize, stream: usize);
    cudaDeviceGetDefaultMemPool => cuDeviceGetDefaultMemPool(out: usize, device: i32);
    cudaDeviceGetMemPool => cuDeviceGetMemPool(out: usize, device: i32);
    cudaDeviceSetMemPool => cuDeviceSetMemPool(device: i32, pool: usize);
    cudaMemPoolCreate => cuMemPoolCreate(out: usize, properties: usize);
    cudaMemPoolDestroy => cuMemPoolDestroy(pool: usize);
    cudaMemPoolTrimTo => cuMemPoolTrimTo(pool: usize, keep: usize);
    cudaMemPoolSetAttribute => cuMemPoolSetAttribute(pool: usize, attribute: u32, value: usize);
    cudaMemPoolGetAttribute => cuMemPoolGetAttribute(pool: usize, attribute: u32, out: usize);
    cudaMemPoolSetAccess => cuMemPoolSetAccess(pool: usize, list: usize, count: usize);
    cudaMemPoolGetAccess => cuMemPoolGetAccess(out: usize, pool: usize, location: usize);
    cudaMemPoolExportPointer => cuMemPoolExportPointer(out: usize, address: usize);
    cudaMemPoolImportPointer => cuMemPoolImportPointer(out: usize, pool: usize, data: usize);
}

entry_points!(
    #[export(cudaMalloc)]
    fn allocate(call: Call, out: Out<usize>, size: usize) -> Status {
        let call = call.with_context()?;
        if size == 0 {
            out.set(0)
        } else {
            driver!(call, cuMemAlloc(out, size))
        }
    }

    #[export(cudaMallocManaged)]
    fn allocate_managed(call: Call, out: Out<usize>, size: usize, flags: u32) -> Status {
        let call = call.with_context()?;
        if size == 0 {
            out.set(0)
        } else {
            driver!(call, cuMemAllocManaged(out, size, flags))
        }
    }

    #[export(cudaMallocPitch)]
    fn allocate_pitched(
        call: Call,
        out: Out<usize>,
        pitch: Out<usize>,
        width: usize,
        height: usize,
    ) -> Status {
        let call = call.with_context()?;
        if width == 0 || height == 0 {
            return out.set(0).and(pitch.set(0));
        }
        driver!(call, cuMemAllocPitch(out, pitch, width, height, 4u32))
    }

    #[export(cudaMallocHost)]
    fn allocate_host(call: Call, out: usize, size: usize) -> Status {
        driver!(call.with_context()?, cuMemHostAlloc(out, size, 0u32))
    }

    #[export(cudaMemPoolExportToShareableHandle)]
    fn export_pool(call: Call, out: usize, pool: usize, kind: u32, flags: u32) -> Status {
        driver!(
            call.with_context()?,
            cuMemPoolExportToShareableHandle(out, pool, kind, u64::from(flags))
        )
    }

    #[export(cudaMemPoolImportFromShareableHandle)]
    fn import_pool(call: Call, out: usize, shared: usize, kind: u32, flags: u32) -> Status {
        driver!(
            call.with_context()?,
            cuMemPoolImportFromShareableHandle(out, shared, kind, u64::from(flags))
        )
    }

    #[export(cudaPointerGetAttributes)]
    fn pointer_attributes(call: Call, out: Out<PointerAttributes>, address: usize) -> Status {
        let (mut found, mut managed) = (PointerAttributes::default(), 0u32);
        let outs = [
            &raw mut found.kind as usize,
            &raw mut found.device as usize,
            &raw mut found.device_pointer as usize,
            &raw mut found.host_pointer as usize,
            &raw mut managed as usize,
        ];
        driver!(
            call.with_driver()?,
            cuPointerGetAttributes(outs.len() as u32, &POINTER_ATTRIBUTES, &outs, address)
        )?;
        if managed != 0 {
            found.kind = TYPE_MANAGED;
        }
        out.set(found)
    }

    #[export(cudaMemcpy, cudaMemcpy_ptds)]
    fn copy(call: Call, to: usize, from: usize, size: usize, kind: u32) -> Status {
        driver!(for_copy(call, kind)?, cuMemcpy(to, from, size))
    }

    #[export(cudaMemcpyAsync, cudaMemcpyAsync_ptsz)]
    fn copy_async(
        call: Call,
        to: usize,
        from: usize,
        size: usize,
        kind: u32,
        stream: usize,
    ) -> Status {
        driver!(for_copy(call, kind)?, cuMemcpyAsync(to, from, size, stream))
    }

    #[export(cudaMemcpyPeer)]
    fn copy_peer(
        call: Call,
        to: usize,
        _to_device: i32,
        from: usize,
        _from_device: i32,
        size: usize,
    ) -> Status {
        copy(call, to, from, size, LAST_COPY_KIND)
    }

    #[export(cudaMemcpy2D, cudaMemcpy2D_ptds)]
    fn copy_2d(
        call: Call,
        to: usize,
        to_pitch: usize,
        from: usize,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
    ) -> Status {
        let rectangle = rectangle((to, to_pitch), (from, from_pitch), width, height);
        driver!(for_copy(call, kind)?, cuMemcpy2D(rectangle.as_ptr()))
    }

    #[export(cudaMemcpy2DAsync, cudaMemcpy2DAsync_ptsz)]
    fn copy_2d_async(
        call: Call,
        to: usize,
        to_pitch: usize,
        from: usize,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
        stream: usize,
    ) -> Status {
        let rectangle = rectangle((to, to_pitch), (from, from_pitch), width, height);
        driver!(
            for_copy(call, kind)?,
            cuMemcpy2DAsync(rectangle.as_ptr(), stream)
        )
    }

    #[export(cudaMemset, cudaMemset_ptds)]
    fn fill(call: Call, start: usize, value: i32, size: usize) -> Status {
        driver!(call.with_context()?, cuMemsetD8(start, value as u8, size))
    }

    #[export(cudaMemsetAsync, cudaMemsetAsync_ptsz)]
    fn fill_async(call: Call, start: usize, value: i32, size: usize, stream: usize) -> Status {
        driver!(
            call.with_context()?,
            cuMemsetD8Async(start, value as u8, size, stream)
        )
    }
);

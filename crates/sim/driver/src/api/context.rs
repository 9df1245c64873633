//! Contexts, primary and created, and each thread's stack of them.

use super::prelude::*;

fn check_known(gpu: &Gpu, context: Handle) -> Status {
    ensure(
        gpu.contexts.0.contains_key(&context) || gpu.primary_device(context).is_some(),
        INVALID_CONTEXT,
    )
}

fn limit_of_current(gpu: &mut Gpu, limit: u32) -> Status<&mut usize> {
    let limits = &mut gpu.context(0)?.1.limits;
    limits.get_mut(limit as usize).ok_or(INVALID_VALUE)
}

entry_points!(
    #[export(cuDevicePrimaryCtxRetain = 7000)]
    fn retain_primary(gpu: &mut Gpu, out: Out<Handle>, ordinal: i32) -> Status {
        out.set_with(|| gpu.retain_primary(ordinal))
    }

    #[export(cuDevicePrimaryCtxRelease = 7000, cuDevicePrimaryCtxRelease_v2 = 11000)]
    fn release_primary(gpu: &mut Gpu, ordinal: i32) -> Status {
        gpu.release_primary(ordinal)
    }

    #[export(cuDevicePrimaryCtxReset = 7000, cuDevicePrimaryCtxReset_v2 = 11000)]
    fn reset_primary(gpu: &mut Gpu, ordinal: i32) -> Status {
        let handle = gpu.device(ordinal)?.primary;
        gpu.destroy_context(handle);
        Ok(())
    }

    #[export(cuDevicePrimaryCtxGetState = 7000)]
    fn primary_state(gpu: &mut Gpu, ordinal: i32, flags: Out<u32>, active: Out<i32>) -> Status {
        let device = gpu.device(ordinal)?;
        let handle = device.primary;
        flags.set(device.primary_flags)?;
        active.set(gpu.contexts.get(handle).is_ok().into())
    }

    #[export(
        cuDevicePrimaryCtxSetFlags = 7000,
        cuDevicePrimaryCtxSetFlags_v2 = 11000
    )]
    fn set_primary_flags(gpu: &mut Gpu, ordinal: i32, flags: u32) -> Status {
        gpu.device(ordinal)?.primary_flags = flags;
        Ok(())
    }

    #[export(cuCtxCreate_v2 = 3020)]
    fn create(gpu: &mut Gpu, out: Out<Handle>, flags: u32, device: i32) -> Status {
        out.set_with(|| {
            let device = gpu.ordinal(device)?;
            let context = gpu.new_context(device, flags)?;
            let handle = gpu.contexts.add(context);
            gpu.thread().contexts.push(handle);
            Ok(handle)
        })
    }

    #[export(cuCtxCreate_v3 = 11040)]
    fn create_v3(
        gpu: &mut Gpu,
        out: Out<Handle>,
        _affinity: usize,
        _count: i32,
        flags: u32,
        device: i32,
    ) -> Status {
        create(gpu, out, flags, device)
    }

    #[export(cuCtxCreate_v4 = 12050)]
    fn create_v4(
        gpu: &mut Gpu,
        out: Out<Handle>,
        _parameters: usize,
        flags: u32,
        device: i32,
    ) -> Status {
        create(gpu, out, flags, device)
    }

    #[export(cuCtxDestroy = 2000, cuCtxDestroy_v2 = 4000)]
    fn destroy(gpu: &mut Gpu, context: Handle) -> Status {
        ensure(context != 0, INVALID_VALUE)?;
        check_known(gpu, context)?;
        ensure(gpu.primary_device(context).is_none(), INVALID_CONTEXT)?;
        gpu.destroy_context(context);
        gpu.thread().contexts.pop_if(|current| *current == context);
        Ok(())
    }

    #[export(cuCtxPushCurrent = 2000, cuCtxPushCurrent_v2 = 4000)]
    fn push(gpu: &mut Gpu, context: Handle) -> Status {
        ensure(context != 0, INVALID_VALUE)?;
        check_known(gpu, context)?;
        gpu.thread().contexts.push(context);
        Ok(())
    }

    #[export(cuCtxPopCurrent = 2000, cuCtxPopCurrent_v2 = 4000)]
    fn pop(gpu: &mut Gpu, out: Out<Handle>) -> Status {
        out.set_optional(gpu.thread().contexts.pop().ok_or(INVALID_CONTEXT)?);
        Ok(())
    }

    #[export(cuCtxSetCurrent = 4000)]
    fn set_current(gpu: &mut Gpu, context: Handle) -> Status {
        if context != 0 {
            check_known(gpu, context)?;
        }
        let stack = &mut gpu.thread().contexts;
        stack.pop();
        stack.extend((context != 0).then_some(context));
        Ok(())
    }

    #[export(cuCtxGetCurrent = 4000)]
    fn get_current(gpu: &mut Gpu, out: Out<Handle>) -> Status {
        out.set(gpu.named_or_current(0).unwrap_or(0))
    }

    #[export(cuCtxGetDevice = 2000)]
    fn current_device(gpu: &mut Gpu, out: Out<i32>) -> Status {
        device_of(gpu, out, 0)
    }

    // A primary context still knows its device after a reset.
    #[export(cuCtxGetDevice_v2 = 13000)]
    fn device_of(gpu: &mut Gpu, out: Out<i32>, context: Handle) -> Status {
        let handle = gpu.named_or_current(context)?;
        match gpu.primary_device(handle) {
            Some(device) => out.set(device as i32),
            None => out.set(gpu.context(context)?.1.device as i32),
        }
    }

    #[export(cuCtxGetId = 12000)]
    fn id(gpu: &mut Gpu, context: Handle, out: Out<u64>) -> Status {
        out.set(gpu.context(context)?.1.id)
    }

    #[export(cuCtxGetFlags = 7000)]
    fn get_flags(gpu: &mut Gpu, out: Out<u32>) -> Status {
        out.set(gpu.context(0)?.1.flags)
    }

    #[export(cuCtxSetFlags = 12010)]
    fn set_flags(gpu: &mut Gpu, flags: u32) -> Status {
        ensure(flags <= 0xff, INVALID_VALUE)?;
        gpu.context(0)?.1.flags = flags;
        Ok(())
    }

    #[export(cuCtxGetApiVersion = 3020)]
    fn api_version(gpu: &mut Gpu, context: Handle, out: Out<u32>) -> Status {
        gpu.context(context)?;
        out.set(3020)
    }

    #[export(cuCtxSynchronize = 2000)]
    fn synchronize_current(gpu: &mut Gpu) -> Status {
        synchronize(gpu, 0)
    }

    #[export(cuCtxSynchronize_v2 = 13000)]
    fn synchronize(gpu: &mut Gpu, context: Handle) -> Status {
        let (context, _) = gpu.context(context)?;
        gpu.captures.forbid(|capture| capture.context == context)?;
        gpu.wait_for_context(context);
        gpu.fault(context)
    }

    #[export(cuCtxGetLimit = 3010)]
    fn get_limit(gpu: &mut Gpu, out: Out<usize>, limit: u32) -> Status {
        out.set(*limit_of_current(gpu, limit)?)
    }

    #[export(cuCtxSetLimit = 3010)]
    fn set_limit(gpu: &mut Gpu, limit: u32, value: usize) -> Status {
        let memory = gpu.driver.settings.memory;
        let limit = limit_of_current(gpu, limit)?;
        ensure(value <= memory, OUT_OF_MEMORY)?;
        *limit = value;
        Ok(())
    }

    #[export(cuCtxEnablePeerAccess = 4000)]
    fn enable_peer(gpu: &mut Gpu, peer: Handle, flags: u32) -> Status {
        ensure(peer != 0 && flags == 0, INVALID_VALUE)?;
        let (device, peer_device) = (gpu.current()?.1, gpu.context(peer)?.1.device);
        ensure(device != peer_device, INVALID_DEVICE)?;
        ensure(gpu.can_reach(device, peer_device), PEER_ACCESS_UNSUPPORTED)?;
        let peers = &mut gpu.context(0)?.1.peers;
        ensure(!peers.contains(&peer), PEER_ACCESS_ALREADY_ENABLED)?;
        peers.push(peer);
        Ok(())
    }

    #[export(cuCtxDisablePeerAccess = 4000)]
    fn disable_peer(gpu: &mut Gpu, peer: Handle) -> Status {
        let peers = &mut gpu.context(0)?.1.peers;
        peers.remove(
            peers
                .iter()
                .position(|&it| it == peer)
                .ok_or(PEER_ACCESS_NOT_ENABLED)?,
        );
        Ok(())
    }
);

//! Finds, makes and waits for contexts, and ends what ends with them.

use crate::model::context::Context;
use crate::model::work::TaskId;
use crate::model::{Gpu, Handle};
use gpumem_sim_common::status::*;

impl Gpu {
    /// Gives `handle`, or the thread's current context for NULL, whether or not that is still alive.
    pub fn named_or_current(&mut self, handle: Handle) -> Status<Handle> {
        match handle {
            0 => self
                .thread()
                .contexts
                .last()
                .copied()
                .ok_or(INVALID_CONTEXT),
            _ => Ok(handle),
        }
    }

    /// Gives the context with its handle, or fails if it is not alive. NULL means the current one.
    pub fn context(&mut self, handle: Handle) -> Status<(Handle, &mut Context)> {
        let found = self.named_or_current(handle)?;
        let was_one = handle == 0 || self.primary_device(handle).is_some();
        let missing = if was_one {
            CONTEXT_IS_DESTROYED
        } else {
            INVALID_CONTEXT
        };
        Ok((found, self.contexts.get(found).map_err(|_| missing)?))
    }

    /// The current context and its device.
    pub fn current(&mut self) -> Status<(Handle, usize)> {
        self.context(0)
            .map(|(handle, context)| (handle, context.device))
    }

    pub fn primary_device(&self, handle: Handle) -> Option<usize> {
        self.devices
            .iter()
            .position(|device| device.primary == handle)
    }

    pub fn retain_primary(&mut self, ordinal: i32) -> Status<Handle> {
        let device = self.device(ordinal)?;
        let (handle, flags) = (device.primary, device.primary_flags);
        if !self.contexts.0.contains_key(&handle) {
            let context = self.new_context(ordinal as usize, flags)?;
            self.contexts.0.insert(handle, context);
        }
        self.device(ordinal)?.primary_retains += 1;
        Ok(handle)
    }

    pub fn new_context(&mut self, device: usize, flags: u32) -> Status<Context> {
        let memory = match self.driver.settings.context {
            0 => None,
            size => Some(self.new_block(device, size)?),
        };
        Ok(Context::new(device, flags, memory))
    }

    pub fn release_primary(&mut self, ordinal: i32) -> Status {
        let device = self.device(ordinal)?;
        let left = device.primary_retains.checked_sub(1);
        device.primary_retains = left.ok_or(INVALID_CONTEXT)?;
        if let (0, handle) = (device.primary_retains, device.primary) {
            self.destroy_context(handle);
        }
        Ok(())
    }

    /// The context that owns what is allocated under `handle`.
    pub fn owner_for(&self, handle: Handle) -> Handle {
        let primary = self.contexts.0.get(&handle).and_then(|it| it.primary);
        primary.unwrap_or(handle)
    }

    /// The unfinished work of `context`, and of its green contexts.
    pub fn work_of(&self, context: Handle) -> Vec<TaskId> {
        let is_part = |other| other == context || self.owner_for(other) == context;
        self.work.in_contexts(is_part)
    }

    pub fn fault(&mut self, context: Handle) -> Status {
        self.context(context)?.1.fault
    }

    pub fn wait_for_context(&mut self, context: Handle) {
        let tasks = self.work_of(context);
        self.wait_for(&tasks);
        self.memory.remove_spent(None);
    }

    /// Waits as a free does: other threads cannot queue work on the context until it is over.
    pub fn wait_blocking_launches(&mut self, handle: Handle) {
        let Ok(context) = self.contexts.get(handle) else {
            return;
        };
        context.waiting_frees += 1;
        let id = context.id;
        self.wait_for_context(handle);
        if let Some(context) = self.contexts.0.get_mut(&handle).filter(|it| it.id == id) {
            context.waiting_frees -= 1;
        }
        self.wake_waiters();
    }

    /// Begins a call that a waiting free blocks. NULL means the current context.
    pub fn wait_for_frees(&mut self, handle: Handle) -> Status {
        let (handle, _) = self.context(handle)?;
        self.wait_until(|state| {
            let context = state.contexts.0.get(&handle);
            context.is_none_or(|it| it.waiting_frees == 0)
        });
        Ok(())
    }

    /// Waits for the context's work, and ends what it owns. VMM and pool memory have no context, and survive.
    pub fn destroy_context(&mut self, handle: Handle) {
        self.wait_for_context(handle);
        self.contexts.0.remove(&handle);
        self.contexts
            .0
            .values_mut()
            .for_each(|other| other.peers.retain(|&peer| peer != handle));
        self.captures
            .open
            .retain(|_, capture| capture.context != handle);
        self.streams.0.retain(|_, stream| stream.context != handle);
        self.events.0.retain(|_, event| event.context != handle);
        self.modules
            .0
            .retain(|_, module| module.context != Some(handle));
        for library in self.modules.0.values_mut() {
            library.globals.retain(|&(context, _), _| context != handle);
        }
        self.memory.remove_owned_by(handle);
    }
}

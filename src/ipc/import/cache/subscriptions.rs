//! The exporters that this process follows, and the ending of the mappings that they have released.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{MappingCache, Subscription};
use crate::ipc::import::exporter::Exporter;
use crate::ipc::import::mapping::MappingKey;
use crate::ipc::protocol::handle::IpcHandle;

impl MappingCache {
    pub fn exporter(&self, id: u64) -> Option<Arc<Exporter>> {
        Some(self.subscriptions.get(&id)?.exporter.clone())
    }

    pub fn add_exporter(&mut self, exporter: Arc<Exporter>) {
        let subscription = Subscription {
            releases: exporter.table.release_count(),
            exporter,
        };
        self.subscriptions
            .insert(subscription.exporter.id, subscription);
    }

    /// Says whether some exporter lives but can no longer send us notices.
    pub fn has_lost_subscription(&self) -> bool {
        let mut all = self.subscriptions.values().map(|it| &it.exporter);
        all.any(|exporter| !exporter.is_subscribed() && exporter.table.is_exporter_alive())
    }

    /// Counts off an MPI's open, and catches up: its close may precede the free's notice, or follow a death.
    pub(super) fn end_open(&mut self, id: u64) {
        let Some(Subscription { exporter, .. }) = self.subscriptions.get(&id) else {
            return;
        };
        let opens = exporter.opens.load(Relaxed).saturating_sub(1);
        exporter.opens.store(opens, Relaxed);
        self.catch_up(id);
    }

    /// Ends the mappings that `exporter` has released since the last call. If the exporter has died, only the
    /// mappings that an MPI may still have open stay.
    pub fn catch_up(&mut self, exporter: u64) {
        let Some(subscription) = self.subscriptions.get_mut(&exporter) else {
            return;
        };
        let table = &subscription.exporter.table;
        let is_alive = table.is_exporter_alive();
        let has_opens = subscription.exporter.opens.load(Relaxed) > 0;
        let releases = table.release_count();
        if std::mem::replace(&mut subscription.releases, releases) != releases || !is_alive {
            let is_over = |(key, index): &(&MappingKey, &usize)| {
                let is_wanted = || is_alive || (has_opens && self.all[**index].memory.is_held);
                key.exporter == exporter && (!is_wanted() || table.is_released(key.id))
            };
            let over: Vec<MappingKey> = self
                .by_key
                .iter()
                .filter(is_over)
                .map(|(&key, _)| key)
                .collect();
            over.into_iter().for_each(|key| self.end(key));
        }
        // Nothing is left to poll for once only this record refers to the exporter.
        let is_over = |exporter: &Arc<Exporter>| match is_alive {
            true => !exporter.is_subscribed() && Arc::strong_count(exporter) == 1,
            false => !has_opens,
        };
        if is_over(&self.subscriptions[&exporter].exporter) {
            self.subscriptions.remove(&exporter);
        }
    }

    /// Gives gpumem's handle for CUDA's own, if that is mapped already or in a known exporter's table.
    pub fn find_export(&self, driver_handle: &[u8; 64]) -> Option<IpcHandle> {
        let is_current = |handle: &IpcHandle| {
            let subscription = self.subscriptions.get(&handle.exporter);
            subscription.is_some_and(|it| it.exporter.table.is_current(handle))
        };
        let mapped = self.by_driver_handle.get(driver_handle).copied();
        let mut tables = self.subscriptions.values().map(|it| &it.exporter.table);
        (mapped.filter(is_current))
            .or_else(|| tables.find_map(|table| table.look_up(driver_handle)))
    }

    pub fn catch_up_with_all(&mut self) {
        let exporters: Vec<u64> = self.subscriptions.keys().copied().collect();
        exporters.into_iter().for_each(|id| self.catch_up(id));
    }
}

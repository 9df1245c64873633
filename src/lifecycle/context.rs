//! The end of a context, and of the memory that goes with it.

use super::budget::Pause;
use super::free::{self, How};
use super::{owner, pressure, readings};
use crate::driver::{Context, Device, devices, pointer};
use crate::ipc::import;
use crate::order::contexts;
use crate::patch::{self, Trust};
use crate::registry::{self, Buffer, Claim, Kind};

/// Runs the free hooks for the buffers of `context`, and then `destroy`, whose success ends the context.
pub fn destroy_context<E>(
    context: Context,
    destroy: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    // No cache can give way to a neighbour during the call, which may wait long for the context's work.
    let devices = || devices::each().into_iter().flatten();
    let _pauses: Vec<Pause> = devices().map(Pause::on).collect();
    devices().for_each(pressure::release_caches_on);
    let claims = registry::claim_where(|buffer| buffer.context == Some(context));
    free::run(claims, How::WithContext, || {
        may_destroy_contexts(|| destroy().map(|()| vec![context]))
    })
}

/// Runs `destroy` with gpumem's threads kept out of every context, and forgets what was in the contexts that
/// it returns. Those are known only afterwards, so here the free hooks run after the memory has gone.
pub fn may_destroy_contexts<E>(destroy: impl FnOnce() -> Result<Vec<Context>, E>) -> Result<(), E> {
    let destroying = contexts::lock_for_destroy();
    let ended = destroy()?;
    if ended.is_empty() {
        return Ok(());
    }
    let known = ended.iter().filter_map(|&context| contexts::find(context));
    let devices: Vec<Device> = known.map(|known| known.device).collect();
    ended.iter().copied().for_each(forget_objects_of);
    let was_in_ended = |buffer: &Buffer| buffer.context.is_some_and(|own| ended.contains(&own));
    // A pool's memory has no context, and may or may not survive a reset.
    registry::forget_where(|buffer| {
        let is_unsure = matches!(buffer.entry.kind, Kind::Pooled | Kind::Foreign);
        is_unsure && buffer.ownership.is_none()
    });
    // What was allocated under a green context belongs to the primary one, and may still be there.
    let survives = |claim: &Claim| {
        matches!(
            pointer::buffer_id(claim.buffer.entry.range.start),
            Ok(Some(_))
        )
    };
    let claims = registry::claim_where(was_in_ended).into_iter();
    let (surviving, gone): (Vec<_>, Vec<_>) = claims.partition(survives);
    registry::forget_where(was_in_ended);
    drop(destroying);

    surviving.iter().for_each(free::disown);
    free::run(gone, How::WithContext, || Ok(()))?;
    if let Err(error) = free::notice_missed(&(0..usize::MAX)) {
        let why = format!("a context's end could not be followed: {error}");
        patch::distrust(Trust::ALL, log::Level::Warn, &why);
    }
    readings::end_arrays_of(&ended);
    for device in devices {
        pressure::release_caches_on(device);
        readings::note_ended_context(device);
    }
    Ok(())
}

fn forget_objects_of(context: Context) {
    contexts::remove(context);
    owner::stores().for_each(|store| store.context_ended(context));
    import::context_ended(context);
}

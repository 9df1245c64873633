//! The visible devices, and their ids across the ranks of a node.

use std::ffi::c_int;
use std::sync::OnceLock;

use crate::error::{Result, check};
use crate::gpumem::{gpumem_device_count, gpumem_device_global_id};

/// Each visible device's global id, by local id.
pub fn global_ids() -> Result<&'static [c_int]> {
    static IDS: OnceLock<Vec<c_int>> = OnceLock::new();
    if let Some(ids) = IDS.get() {
        return Ok(ids);
    }
    let mut count = 0;
    // SAFETY: the result goes to a local.
    check(unsafe { gpumem_device_count(&mut count) })?;
    let mut ids = vec![0; count as usize];
    for (device, id) in (0..).zip(&mut ids) {
        // SAFETY: the result goes to an element of `ids`.
        check(unsafe { gpumem_device_global_id(device, id) })?;
    }
    Ok(IDS.get_or_init(|| ids))
}

/// What a child's `CUDA_VISIBLE_DEVICES` must hold to see each of our `count` devices, given our
/// own value. Local ids would not do: the child's value replaces ours and does not refine it.
pub fn names_for_children(count: usize, visible: Option<&str>) -> Vec<String> {
    match visible {
        Some(list) => list
            .split(',')
            .take(count)
            .map(|name| name.trim().to_owned())
            .collect(),
        None => (0..count).map(|device| device.to_string()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_get_the_devices_that_their_launcher_was_given() {
        assert_eq!(names_for_children(2, None), ["0", "1"]);
        assert_eq!(
            names_for_children(2, Some("3, GPU-51a1,bad,0")),
            ["3", "GPU-51a1"]
        );
        assert!(names_for_children(0, Some("")).is_empty());
    }
}

//! Updating single elements at places that the data gives, where cache and TLB misses take the time.

use std::{ptr, slice};

use crate::backend::Queue;
use crate::cpu::host::Host;
use crate::cpu::support::matrix::sized;
use crate::cpu::support::prefetch;

/// Up to this much is near enough in the caches for fetching ahead to gain nothing.
pub(super) const CACHED_BYTES: usize = 4 << 20;

/// For each number below `count`, in order, updates the slot that is its `place`, if there is one.
/// Gives whether there always was.
#[inline(always)]
pub fn update_slots<T>(
    slots: &mut [T],
    count: usize,
    place: impl Fn(usize) -> usize,
    mut update: impl FnMut(&mut T, usize),
) -> bool {
    const LEAD: usize = 48;
    let fetched = if size_of_val(slots) > CACHED_BYTES { count.saturating_sub(LEAD) } else { 0 };
    let first = slots.as_ptr();
    let mut all_exist = true;
    let mut visit = |number: usize| match slots.get_mut(place(number)) {
        Some(slot) => update(slot, number),
        None => {
            std::hint::cold_path();
            all_exist = false;
        }
    };
    for number in 0..fetched {
        prefetch::line(first.wrapping_add(place(number + LEAD)).cast());
        visit(number);
    }
    // An update is so short that the loop's own instructions would be a good part of it.
    let unrolled = count - (count - fetched) % 4;
    for first in (fetched..unrolled).step_by(4) {
        (0..4).for_each(|own| visit(first + own));
    }
    (unrolled..count).for_each(visit);
    all_exist
}

/// Lends `count` floats that are `initial`. Many get huge pages, and are not kept as `scratch` is.
pub(super) fn with_slots(
    scratch: &mut Vec<f32>,
    count: usize,
    initial: f32,
    task: impl FnOnce(&mut [f32]),
) {
    const MOST_KEPT: usize = 1 << 20;
    let bytes = count * size_of::<f32>();
    let own = (count > MOST_KEPT).then(|| Host.allocate(bytes).ok()).flatten();
    let slots = match own {
        // SAFETY: the allocation is aligned, initialised, that long, and no one else's.
        Some(address) => unsafe {
            slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), count)
        },
        None => sized(scratch, count),
    };
    slots.fill(initial);
    task(slots);
    if let Some(address) = own {
        // SAFETY: it was allocated above with this size, and the task is done with it.
        unsafe { Host.free(address, bytes) };
    }
}

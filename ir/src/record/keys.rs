//! The keys under which a state file stores each tensor.
//!
//! A path such as `AdamW.groups.0.0.members.3.1.mean` changes its meaning when two of the model's
//! fields trade places. So a buffer in a list element that also holds one parameter is stored by
//! that parameter's name: `AdamW.groups.members[fc.weight].mean`.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Slot;
use crate::state::SlotData;

/// One of the places at which `#[init]`'s result holds a slot.
type Place<'a> = (&'a str, Slot);

/// Sets the keys of the slots that are not stored by their paths. Returns the parameters, in field
/// order, whose order decides what a list of buffers seems to mean.
pub(super) fn assign(places: &[(String, Slot)], slots: &mut [SlotData]) -> Vec<Slot> {
    let places = places.iter().map(|(path, slot)| (path.as_str(), *slot));
    let (params, buffers): (Vec<Place>, Vec<Place>) = places
        .filter(|(_, slot)| slot.0 < slots.len())
        .partition(|(_, slot)| slots[slot.0].is_param || slots[slot.0].packed.is_some());

    let mut params_in: FxHashMap<&str, Vec<Place>> = FxHashMap::default();
    for &param in &params {
        elements(param.0).for_each(|element| params_in.entry(element).or_default().push(param));
    }
    let owner = |path| {
        let (element, params) =
            params_in.get_key_value(elements(path).find(|e| params_in.contains_key(e))?)?;
        (params.len() == 1).then_some((*element, params[0]))
    };
    let owners: FxHashSet<&str> =
        buffers.iter().filter_map(|buffer| Some(owner(buffer.0)?.1.0)).collect();

    // A parameter's place beside its own state is no name for it, unless it has no other.
    let names = |slot: &SlotData| {
        let free =
            Vec::from_iter(slot.paths.iter().filter(|p| !owners.contains(p.as_str())).cloned());
        if free.is_empty() { slot.paths.clone() } else { free }
    };
    let mut keys: FxHashMap<usize, Vec<String>> =
        params.iter().map(|(_, slot)| (slot.0, names(&slots[slot.0]))).collect();
    let (mut keyed, mut keepers) = (Vec::new(), FxHashSet::default());
    for &(path, slot) in buffers.iter().filter(|(_, slot)| slots[slot.0].paths.len() == 1) {
        let Some((element, (param_path, param))) = owner(path) else { continue };
        if keys[&param.0].iter().all(|name| name != param_path) {
            keepers.insert(param_path);
            keyed.push((slot, Spelling::new(element, param_path, path), keys[&param.0].clone()));
        }
    }

    // Two optimizers in one list may keep state for the same parameter; their positions then stay.
    for keep_positions in [false, true] {
        let mut counts: FxHashMap<String, usize> = FxHashMap::default();
        for (_, spelling, names) in &keyed {
            *counts.entry(spelling.key(&names[0], keep_positions)).or_default() += 1;
        }
        keyed.retain(|(slot, spelling, names)| {
            let own = Vec::from_iter(names.iter().map(|name| spelling.key(name, keep_positions)));
            counts[&own[0]] > 1 || keys.insert(slot.0, own).is_some()
        });
    }

    // What is left in lists, such as a `Vec<Buffer>` to be zipped with `params()`, can be mixed up
    // unnoticed only where two of its buffers have a parameter's shape.
    let mut seen = FxHashSet::default();
    let listed = buffers.iter().filter(|(_, slot)| !keys.contains_key(&slot.0));
    let ambiguous: FxHashSet<_> = listed
        .filter(|(_, slot)| slots[slot.0].role != Some(crate::Role::Group(0)))
        .map(|(path, slot)| (without_positions(path), slots[slot.0].shape.clone()))
        .filter_map(|kind| Some(seen.replace(kind)?.1))
        .collect();
    let order = params.iter().filter(|(path, slot)| {
        !keepers.contains(path)
            && slots[slot.0].is_param
            && ambiguous.contains(&slots[slot.0].shape)
    });
    let order = order.map(|&(_, slot)| slot).collect();

    for (slot, keys) in keys {
        if keys != slots[slot].paths {
            slots[slot].keys = keys;
        }
    }
    order
}

/// A buffer's path, around the position that a parameter's name replaces.
struct Spelling<'a> {
    list: &'a str,
    field: &'a str,
}

impl<'a> Spelling<'a> {
    fn new(element: &'a str, param: &str, buffer: &'a str) -> Self {
        let (list, field) =
            (element.rsplit_once('.').map_or("", |it| it.0), &buffer[element.len()..]);
        // In `(Param, S)`, the `.1` says nothing.
        let is_pair =
            &param[element.len()..] == ".0" && (field == ".1" || field.starts_with(".1."));
        Spelling { list, field: if is_pair { &field[2..] } else { field } }
    }

    fn key(&self, param: &str, keep_positions: bool) -> String {
        let list = if keep_positions { self.list.to_owned() } else { without_positions(self.list) };
        format!("{list}[{param}]{}", self.field)
    }
}

/// The paths of the list elements around this one, innermost first.
fn elements(path: &str) -> impl Iterator<Item = &str> {
    let parents = path.rmatch_indices('.').map(|(end, _)| &path[..end]);
    parents.filter(|parent| parent.rsplit('.').next().is_some_and(is_position))
}

fn without_positions(path: &str) -> String {
    Vec::from_iter(path.split('.').filter(|field| !is_position(field))).join(".")
}

fn is_position(field: &str) -> bool {
    field.starts_with(|first: char| first.is_ascii_digit())
}

//! Weights that a file holds joined, in parts or in another shape.

use std::collections::BTreeMap;
use std::ops::Range;

use super::mapping::Fusion;
use super::stored::Tensor;
use super::{Mapping, Member};

/// Some members, and the tensors that a file has in their place. One side has only one.
pub(super) struct Group {
    /// Places in the list of members.
    pub members: Vec<usize>,
    /// Each one's key and shape.
    pub stored: Vec<(String, Vec<usize>)>,
    /// The axis along which they are joined. A reshape has none.
    axis: Option<usize>,
    /// The shape of the member, if it is a stack of the file's tensors.
    stack: Option<Vec<usize>>,
}

pub(super) fn groups(members: &[Member], mapping: &Mapping) -> Result<Vec<Group>, String> {
    let mut groups = Vec::new();
    for (place, member) in members.iter().enumerate() {
        let key = &member.keys[0];
        if let Some(shape) = &member.reshaped {
            groups.push(Group {
                members: vec![place],
                stored: vec![(key.clone(), shape.clone())],
                axis: None,
                stack: None,
            });
        }
        for fusion in mapping.fusions() {
            groups.extend(
                Group::of(fusion, place, members)
                    .map_err(|why| format!("the mapping cannot regroup `{key}`: {why}"))?,
            );
        }
    }
    let mut is_grouped = vec![false; members.len()];
    match groups
        .iter()
        .flat_map(|group| &group.members)
        .find(|&&own| std::mem::replace(&mut is_grouped[own], true))
    {
        Some(&twice) => {
            Err(format!("the mapping splits, joins or reshapes `{}` twice", members[twice].keys[0]))
        }
        None => Ok(groups),
    }
}

impl Group {
    pub fn unchanged(place: usize, member: &Member) -> Group {
        Group {
            members: vec![place],
            stored: vec![(member.keys[0].clone(), member.shape.clone())],
            axis: None,
            stack: None,
        }
    }

    /// The group in which the member at `place` is the first, if there is one.
    fn of(fusion: &Fusion, place: usize, members: &[Member]) -> Result<Option<Group>, String> {
        let Member { keys, shape, transposed, dtype, .. } = &members[place];
        let axis = usize::from(*transposed);
        let with = |length| [&shape[..axis], &[length], &shape[axis + 1..]].concat();
        let length = || shape.get(axis).copied().ok_or("it has no axes");
        let (members, stored) = match fusion {
            Fusion::Join { whole, parts } => {
                let Some(start) = keys[0].strip_suffix(whole) else { return Ok(None) };
                let (length, shares) =
                    (length()?, parts.iter().fold(0usize, |all, part| all.saturating_add(part.1)));
                if length.checked_rem(shares) != Some(0) {
                    return Err(format!("{length} rows do not make {shares} equal shares"));
                }
                let part = |(end, own): &(String, usize)| {
                    (format!("{start}{end}"), with(length / shares * own))
                };
                (vec![place], parts.iter().map(part).collect())
            }
            Fusion::Stack { whole, parts } => {
                let Some(start) = keys[0].strip_suffix(whole) else { return Ok(None) };
                let [count, rows, rest @ ..] = &shape[..] else {
                    return Err("it is not a stack".into());
                };
                if *transposed || *count == 0 || rows.checked_rem(parts.len()) != Some(0) {
                    return Err(format!("{shape:?} is no stack of {} equal parts", parts.len()));
                }
                let own = [&[rows / parts.len()], rest].concat();
                let slice =
                    |at: usize| parts.iter().map(move |end| end.replace("{}", &at.to_string()));
                let stored =
                    (0..*count).flat_map(slice).map(|end| (format!("{start}{end}"), own.clone()));
                let (stored, stack) = (stored.collect(), Some(shape.clone()));
                return Ok(Some(Group { members: vec![place], stored, axis: Some(0), stack }));
            }
            Fusion::Split { whole, parts } => {
                let Some(start) = parts.iter().find_map(|end| keys[0].strip_suffix(end)) else {
                    return Ok(None);
                };
                let find = |end| {
                    let key = format!("{start}{end}");
                    members
                        .iter()
                        .position(|own| own.keys[0] == key)
                        .ok_or(format!("it covers no `{key}`"))
                };
                let places = parts.iter().map(find).collect::<Result<Vec<_>, _>>()?;
                length()?;
                let own_length = |&other: &usize| {
                    let other = &members[other];
                    let is_alike = |&own: &usize| {
                        (&other.shape, other.dtype, other.transposed)
                            == (&with(own), *dtype, *transposed)
                    };
                    other
                        .shape
                        .get(axis)
                        .copied()
                        .filter(is_alike)
                        .ok_or(format!("`{}` has another layout", other.keys[0]))
                };
                let total = places.iter().map(own_length).sum::<Result<usize, _>>()?;
                if places[0] != place {
                    return Ok(None);
                }
                (places, vec![(format!("{start}{whole}"), with(total))])
            }
        };
        Ok(Some(Group { members, stored, axis: Some(axis), stack: None }))
    }

    /// Makes tensors of `shapes` from those of the other side.
    pub fn convert<'a>(&self, given: &[Tensor<'a>], shapes: &[&[usize]]) -> Vec<Tensor<'a>> {
        let Some(axis) = self.axis else {
            return vec![given[0].clone().reshaped(shapes[0].to_vec())];
        };
        let (mut whole, mut end) = (Tensor::cat(given, axis), 0);
        match &self.stack {
            // The later axes are the file's, since a quantised member's differ.
            Some(stack) if whole.shape.len() < stack.len() => {
                let shape = [&stack[..2], &whole.shape[1..]].concat();
                return vec![whole.reshaped(shape)];
            }
            Some(stack) => whole = whole.reshaped([&[stack[0] * stack[1]], &stack[2..]].concat()),
            None => {}
        }
        let mut next = |length| -> Range<usize> {
            end += length;
            end - length..end
        };
        shapes.iter().map(|shape| whole.narrow(axis, next(shape[axis]))).collect()
    }

    /// Puts the members' tensors in place of the file's. A file that has none of those is left as it
    /// is, and may have the members themselves.
    pub fn undo(
        &self,
        tensors: &mut BTreeMap<String, Tensor>,
        members: &[Member],
        mapping: &Mapping,
    ) -> Result<(), String> {
        let mut take = |wanted: &str| {
            // A mixture of experts has tens of thousands of keys, which are seldom prefixed.
            tensors.remove(wanted).or_else(|| {
                let is_same = |key: &&String| mapping.stripped(key) == mapping.stripped(wanted);
                tensors.remove(&tensors.keys().find(is_same)?.clone())
            })
        };
        let found = Vec::from_iter(self.stored.iter().map(|(key, _)| take(key)));
        let Some(first) = found.iter().flatten().next().cloned() else { return Ok(()) };
        // The other axes are checked later, since a quantised member's differ from the file's.
        let check = |(tensor, (key, shape)): (Option<_>, &(String, Vec<usize>))| {
            let tensor: Tensor = tensor.ok_or(format!("missing: `{key}` {shape:?}"))?;
            let fits = |axis: usize| {
                let wanted =
                    |at: usize| if at == axis { shape.get(at) } else { first.shape.get(at) };
                tensor.shape.len() == shape.len()
                    && (0..shape.len()).all(|at| tensor.shape.get(at) == wanted(at))
            };
            if !self.axis.map_or(tensor.shape == *shape, fits) {
                Err(format!(
                    "misshapen: `{key}` is {:?} in the file, where {shape:?} is needed",
                    tensor.shape
                ))
            } else if tensor.dtype != first.dtype || !tensor.dtype.bitsize().is_multiple_of(8) {
                Err(format!("wrong type: `{key}` is {:?}", tensor.dtype))
            } else {
                Ok(tensor)
            }
        };
        let given =
            found.into_iter().zip(&self.stored).map(check).collect::<Result<Vec<_>, _>>()?;
        let own = Vec::from_iter(self.members.iter().map(|&place| &members[place]));
        let made =
            self.convert(&given, &Vec::from_iter(own.iter().map(|member| &member.shape[..])));
        for (member, tensor) in own.into_iter().zip(made) {
            if tensors.insert(member.keys[0].clone(), tensor).is_some() {
                return Err(format!(
                    "ambiguous: it has both `{}` and `{}`",
                    member.keys[0], self.stored[0].0
                ));
            }
        }
        Ok(())
    }
}

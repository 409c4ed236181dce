//! Writing a checkpoint, a piece at a time.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::{BufWriter, Write};
use std::path::Path;

use serde_json::json;
use tensorweld_ir::Schema;

use super::regroup::{self, Group};
use super::replace::Replacement;
use super::stored::Tensor;
use super::{
    Contents, METADATA_KEY, Mapping, Member, Naming, ORDER_KEY, VERSION, VERSION_KEY, convert,
    refusal,
};
use crate::Result;
use crate::engine::Engine;
use crate::input::byte_count;

pub(crate) fn save(
    engine: &mut dyn Engine,
    path: &Path,
    contents: Contents,
    mapping: &Mapping,
) -> Result<()> {
    engine.sync()?;
    write(engine, path, contents, mapping)
        .map_err(|error| error.in_checkpoint(format_args!("cannot save {}", path.display())))
}

fn write(
    engine: &mut dyn Engine,
    path: &Path,
    contents: Contents,
    mapping: &Mapping,
) -> Result<()> {
    let naming = if contents == Contents::Everything { Naming::Keys } else { Naming::Paths };
    let members = contents.members(engine.schema(), naming, mapping).map_err(refusal)?;
    let mut groups = regroup::groups(&members, mapping).map_err(refusal)?;
    let grouped =
        HashSet::<usize>::from_iter(groups.iter().flat_map(|group| group.members.clone()));
    let others = (0..members.len()).filter(|place| !grouped.contains(place));
    groups.extend(others.map(|place| Group::unchanged(place, &members[place])));
    // Widest first, so that every tensor is aligned.
    groups.sort_by_key(|group| (Reverse(members[group.members[0]].dtype.size()), group.members[0]));
    let header = header(&groups, &members, contents, engine.schema())?;

    let replacement = Replacement::of(path).map_err(refusal)?;
    let mut file = BufWriter::new(&replacement.file);
    let mut sink = |bytes: &[u8]| file.write_all(bytes).map_err(refusal);
    sink(&header)?;
    for group in &groups {
        let own = Vec::from_iter(group.members.iter().map(|&place| &members[place]));
        if let ([Member { state, transposed: false, .. }], [_]) = (&own[..], &group.stored[..]) {
            engine.stream(*state, &mut sink)?;
            continue;
        }
        let given = own.iter().map(|member| whole(engine, member)).collect::<Result<Vec<_>>>()?;
        let shapes = Vec::from_iter(group.stored.iter().map(|(_, shape)| &shape[..]));
        for tensor in group.convert(&given, &shapes) {
            tensor.pieces().try_for_each(|piece| sink(&piece?))?;
        }
    }
    file.into_inner().map_err(|error| refusal(error.error()))?;
    replacement.finish().map_err(refusal)
}

fn whole(engine: &mut dyn Engine, member: &Member) -> Result<Tensor<'static>> {
    let (mut bytes, shape) = (engine.read(member.state)?, member.shape.clone());
    if member.transposed {
        bytes = convert::transpose(&bytes, &[shape[1], shape[0]])?;
    }
    Ok(Tensor::owning(convert::stored(member.dtype), shape, bytes))
}

/// The header with its length in front, padded to a multiple of eight bytes.
fn header(
    groups: &[Group],
    members: &[Member],
    contents: Contents,
    schema: &Schema,
) -> Result<Vec<u8>> {
    // transformers refuses a file that does not say that it is laid out as PyTorch's are.
    let mut header = json!({ METADATA_KEY: { "format": "pt" } });
    if contents == Contents::Everything {
        header[METADATA_KEY][VERSION_KEY] = VERSION.into();
        let order = schema.order.iter().map(|&state| Naming::Keys.names(&schema.states[state])[0]);
        header[METADATA_KEY][ORDER_KEY] = json!(Vec::from_iter(order)).to_string().into();
    }
    let mut start = 0;
    for group in groups {
        let dtype = members[group.members[0]].dtype;
        for (key, shape) in &group.stored {
            if header.get(key).is_some() {
                return Err(refusal(format!("the mapping gives two tensors the key `{key}`")));
            }
            let (end, dtype) = (start + byte_count(dtype, shape), convert::stored(dtype));
            header[key] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
            start = end;
        }
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

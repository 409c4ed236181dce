//! Writing a checkpoint, a piece at a time.

use std::cmp::Reverse;
use std::io::{BufWriter, Write};
use std::path::Path;

use serde_json::json;
use tensorweld_ir::Schema;

use super::replace::Replacement;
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
    let mut members = contents.members(engine.schema(), naming, mapping).map_err(refusal)?;
    // Widest first, so that every tensor is aligned.
    members.sort_by_key(|member| Reverse(member.dtype.size()));

    let replacement = Replacement::of(path).map_err(refusal)?;
    let mut file = BufWriter::new(&replacement.file);
    let mut sink = |bytes: &[u8]| file.write_all(bytes).map_err(refusal);
    sink(&header(&members, contents, engine.schema()))?;
    for Member { state, shape, transposed, .. } in &members {
        if *transposed {
            sink(&convert::transpose(&engine.read(*state)?, &[shape[1], shape[0]])?)?;
        } else {
            engine.stream(*state, &mut sink)?;
        }
    }
    file.into_inner().map_err(|error| refusal(error.error()))?;
    replacement.finish().map_err(refusal)
}

/// The header with its length in front, padded to a multiple of eight bytes.
fn header(members: &[Member], contents: Contents, schema: &Schema) -> Vec<u8> {
    // transformers refuses a file that does not say that it is laid out as PyTorch's are.
    let mut header = json!({ METADATA_KEY: { "format": "pt" } });
    if contents == Contents::Everything {
        header[METADATA_KEY][VERSION_KEY] = VERSION.into();
        let order = schema.order.iter().map(|&state| Naming::Keys.names(&schema.states[state])[0]);
        header[METADATA_KEY][ORDER_KEY] = json!(Vec::from_iter(order)).to_string().into();
    }
    let mut start = 0;
    for Member { keys, dtype, shape, .. } in members {
        let (end, dtype) = (start + byte_count(*dtype, shape), convert::stored(*dtype));
        header[&keys[0]] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
        start = end;
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

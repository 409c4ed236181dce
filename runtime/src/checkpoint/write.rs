//! Writing a checkpoint, one tensor at a time.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::json;
use tensorweld_ir::Schema;

use super::{Contents, VERSION, VERSION_KEY, convert, failure};
use crate::Result;
use crate::input::byte_count;
use crate::machine::Machine;
use crate::state::shape_of;

pub(crate) fn save(machine: &mut Machine, path: &Path, contents: Contents) -> Result<()> {
    static SAVES: AtomicU64 = AtomicU64::new(0);
    machine.sync()?;
    let save = SAVES.fetch_add(1, Ordering::Relaxed);
    let partial = path.with_added_extension(format!("{}-{save}.partial", process::id()));
    if partial == path {
        return Err(failure("save", path, "it does not name a file"));
    }
    let failed = |error| failure("save", path, error);

    let mut states = contents.states(&machine.schema);
    // Widest first, so that every tensor is aligned.
    states.sort_by_key(|&state| Reverse(machine.schema.states[state].tensor.dtype.size()));
    let mut write = || {
        let mut file = BufWriter::new(File::create(&partial).map_err(failed)?);
        file.write_all(&header(&machine.schema, &states, contents)).map_err(failed)?;
        for &state in &states {
            file.write_all(&machine.read(state)?).map_err(failed)?;
        }
        file.flush().and_then(|()| file.get_ref().sync_all()).map_err(failed)
    };
    write().and_then(|()| fs::rename(&partial, path).map_err(failed)).inspect_err(|_| {
        let _ = fs::remove_file(&partial);
    })
}

/// The header with its length in front, padded to a multiple of eight bytes.
fn header(schema: &Schema, states: &[usize], contents: Contents) -> Vec<u8> {
    // transformers refuses a file that does not say that it is laid out as PyTorch's are.
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    if contents == Contents::Everything {
        header["__metadata__"][VERSION_KEY] = VERSION.into();
    }
    let mut start = 0;
    for &state in states {
        let spec = &schema.states[state].tensor;
        let shape = shape_of(spec);
        let end = start + byte_count(spec.dtype, &shape);
        header[&spec.name] = json!({ "dtype": convert::stored(spec.dtype), "shape": shape, "data_offsets": [start, end] });
        start = end;
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

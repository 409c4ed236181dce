//! Writing a checkpoint, one tensor at a time.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::json;

use super::{Contents, METADATA_KEY, Mapping, Member, VERSION, VERSION_KEY, convert, failure};
use crate::Result;
use crate::engine::Engine;
use crate::input::byte_count;

pub(crate) fn save(
    engine: &mut dyn Engine,
    path: &Path,
    contents: Contents,
    mapping: &Mapping,
) -> Result<()> {
    static SAVES: AtomicU64 = AtomicU64::new(0);
    engine.sync()?;
    let save = SAVES.fetch_add(1, Ordering::Relaxed);
    // WebAssembly has no processes, and panics when asked for one's id.
    let process = if cfg!(target_family = "wasm") { 0 } else { process::id() };
    let partial = path.with_added_extension(format!("{process}-{save}.partial"));
    if partial == path {
        return Err(failure("save", path, "it does not name a file"));
    }
    let failed = |error| failure("save", path, error);

    let members = contents.members(engine.schema(), mapping);
    let mut members = members.map_err(|why| failure("save", path, why))?;
    // Widest first, so that every tensor is aligned.
    members.sort_by_key(|member| Reverse(member.dtype.size()));
    let mut write = || {
        let mut file = BufWriter::new(File::create(&partial).map_err(failed)?);
        file.write_all(&header(&members, contents)).map_err(failed)?;
        for member in &members {
            let mut bytes = engine.read(member.state)?;
            if member.transposed {
                bytes = convert::transpose(&bytes, &[member.shape[1], member.shape[0]]);
            }
            file.write_all(&bytes).map_err(failed)?;
        }
        file.flush().and_then(|()| file.get_ref().sync_all()).map_err(failed)
    };
    write().and_then(|()| fs::rename(&partial, path).map_err(failed)).inspect_err(|_| {
        let _ = fs::remove_file(&partial);
    })?;
    // Makes the new name outlast a power cut, on the systems that can.
    let _ = File::open(path.with_file_name(".")).and_then(|folder| folder.sync_all());
    Ok(())
}

/// The header with its length in front, padded to a multiple of eight bytes.
fn header(members: &[Member], contents: Contents) -> Vec<u8> {
    // transformers refuses a file that does not say that it is laid out as PyTorch's are.
    let mut header = json!({ METADATA_KEY: { "format": "pt" } });
    if contents == Contents::Everything {
        header[METADATA_KEY][VERSION_KEY] = VERSION.into();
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

//! Reading a checkpoint: all of it is checked before any of it is used.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use tensorweld_ir::{Schema, StateSpec};

use super::{Contents, VERSION, VERSION_KEY, convert, failure};
use crate::Result;
use crate::machine::Machine;
use crate::state::shape_of;

type Tensors<'a> = BTreeMap<String, TensorView<'a>>;

pub(crate) fn load(machine: &mut Machine, path: &Path, contents: Contents) -> Result<()> {
    if path.is_dir() {
        return Err(failure("load", path, "it is a folder"));
    }
    // SAFETY: the map is only read, and only until this function returns. Checkpoints are replaced
    // by renaming, which leaves a mapped file as it is.
    let map = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    let bytes = map.map_err(|error| failure("load", path, error))?;

    let (schema, states) = (machine.schema.clone(), contents.states(&machine.schema));
    let sources = parse(&bytes, &schema, contents)
        .and_then(|tensors| assign(tensors, &schema, &states))
        .map_err(|why| failure("load", path, why))?;
    machine.write(&states, |place| {
        let (source, spec) = (&sources[place], &schema.states[states[place]].tensor);
        convert::apply(source.dtype(), spec.dtype, source.data())
    })
}

/// Those of the file's tensors that must be accounted for.
fn parse<'a>(bytes: &'a [u8], schema: &Schema, contents: Contents) -> Result<Tensors<'a>, String> {
    let damaged = |error| format!("it is damaged, or not a safetensors file ({error})");
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    let mut tensors: Tensors =
        SafeTensors::deserialize(bytes).map_err(damaged)?.tensors().into_iter().collect();
    let version = header.metadata().as_ref().and_then(|metadata| metadata.get(VERSION_KEY));
    match (version.map(String::as_str), contents) {
        (None, Contents::Weights) | (Some(VERSION), Contents::Everything) => {}
        (None, Contents::Everything) => {
            return Err("it was not written by `save_state`; `load` reads weights alone".to_owned());
        }
        (Some(VERSION), Contents::Weights) => {
            // Which of another model's tensors are weights is not recorded, so the rest is let be.
            let weights = contents.states(schema);
            let wanted: Vec<&String> =
                weights.iter().flat_map(|&state| names(&schema.states[state])).collect();
            tensors.retain(|name, _| wanted.contains(&name));
        }
        (Some(other), _) => {
            return Err(format!(
                "its state has format version {other}, but this release reads {VERSION}"
            ));
        }
    }
    Ok(tensors)
}

/// The tensor for each of the states, or a list of everything that does not fit.
fn assign<'a>(
    mut tensors: Tensors<'a>,
    schema: &Schema,
    states: &[usize],
) -> Result<Vec<TensorView<'a>>, String> {
    let (mut sources, mut problems) = (Vec::new(), Vec::new());
    for state in states.iter().map(|&state| &schema.states[state]) {
        let shape = shape_of(&state.tensor);
        let mut found = names(state).filter_map(|name| tensors.remove_entry(name));
        let Some((name, source)) = found.next() else {
            problems.push(format!("missing: `{}` {shape:?}", state.tensor.name));
            continue;
        };
        if source.shape() != shape {
            problems.push(format!(
                "misshapen: `{name}` is {:?} in the file but {shape:?} in the model",
                source.shape()
            ));
        } else if let Err(why) = convert::check(source.dtype(), state.tensor.dtype, source.data()) {
            problems.push(format!("wrong type: `{name}` {why}"));
        }
        for (alias, _) in found.filter(|(_, other)| *other != source) {
            problems.push(format!("not tied: `{name}` and `{alias}` are one tensor in the model but differ in the file"));
        }
        sources.push(source);
    }
    problems.extend(
        tensors.iter().map(|(name, tensor)| format!("unexpected: `{name}` {:?}", tensor.shape())),
    );
    if problems.is_empty() {
        Ok(sources)
    } else {
        Err(format!("it does not fit the model\n  {}", problems.join("\n  ")))
    }
}

fn names(state: &StateSpec) -> impl Iterator<Item = &String> {
    [&state.tensor.name].into_iter().chain(&state.aliases)
}

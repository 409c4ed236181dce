//! Reading a checkpoint: all of it is checked before any of it is used.

use std::collections::BTreeMap;
use std::path::Path;

use tensorweld_ir::Schema;

use super::stored::{Stored, Tensor};
use super::{
    Contents, Mapping, Member, Naming, ORDER_KEY, VERSION, VERSION_KEY, convert, files, quantize,
    refusal, regroup,
};
use crate::engine::{Engine, Sink};
use crate::input::byte_count;
use crate::memory::host_bytes;
use crate::{Error, Result};

/// The file's tensors by stripped key, each with its key as written.
type Tensors<'a> = BTreeMap<String, (String, Tensor<'a>)>;

pub(crate) fn load(
    engine: &mut dyn Engine,
    path: &Path,
    contents: Contents,
    mapping: &Mapping,
) -> Result<()> {
    with_stored(path, |stored| take(engine, stored, contents, mapping))
}

/// Reads a checkpoint's headers, and gives its tensors to `take`.
pub(super) fn with_stored(path: &Path, take: impl FnOnce(Stored) -> Result<()>) -> Result<()> {
    let load = || {
        if path.extension().is_some_and(|extension| extension == "onnx") {
            #[cfg(feature = "onnx")]
            return take(super::onnx::Weights::open(path)?.stored());
            #[cfg(not(feature = "onnx"))]
            return Err(refusal("reading ONNX files needs the feature `onnx` of `tensorweld`"));
        }
        let parts = files::open(path)?;
        #[cfg(feature = "gguf")]
        if let [only] = &parts[..]
            && let Some(path) = only.gguf()?
        {
            return take(super::gguf::read(path)?);
        }
        take(files::read(&parts)?)
    };
    load().map_err(|error| error.in_checkpoint(format_args!("cannot load {}", path.display())))
}

/// The weights that a load with this mapping leaves as they are.
pub(crate) fn left_fresh<'s>(schema: &'s Schema, mapping: &Mapping) -> Vec<&'s str> {
    let states = Contents::Weights.states(schema).into_iter();
    let names = states.map(|state| Naming::Paths.names(&schema.states[state]));
    names.filter(|own| mapping.leaves(own)).map(|own| own[0]).collect()
}

/// Gives `to` the weights of `from`.
pub(crate) fn copy(from: &mut dyn Engine, to: &mut dyn Engine) -> Result<()> {
    let (contents, mapping) = (Contents::Weights, &Mapping::new());
    let mut copy = || {
        let sources = contents.members(from.schema(), Naming::Paths, mapping).map_err(refusal)?;
        let read = sources.iter().map(|source| from.read(source.state));
        let bytes = read.collect::<Result<Vec<_>>>()?;
        let mut stored = Stored::default();
        for (Member { keys, dtype, shape, .. }, bytes) in sources.iter().zip(&bytes) {
            stored.tensors.insert(keys[0].clone(), Tensor::in_memory(*dtype, shape, bytes));
        }
        take(to, stored, contents, mapping)
    };
    copy().map_err(|error| error.in_checkpoint("cannot load the other model's weights"))
}

/// Writes the members from the stored tensors, if all of them fit.
fn take(
    engine: &mut dyn Engine,
    Stored { mut tensors, metadata }: Stored,
    contents: Contents,
    mapping: &Mapping,
) -> Result<()> {
    let schema = engine.schema().clone();
    let version = metadata.get(VERSION_KEY).map(String::as_str);
    let naming = naming(version, contents).map_err(refusal)?;
    let holds_more = version.is_some() && contents == Contents::Weights;
    let mut members = contents.members(&schema, naming, mapping).map_err(refusal)?;
    let names = Vec::from_iter(
        contents.states(&schema).into_iter().flat_map(|state| naming.names(&schema.states[state])),
    );
    if !mapping.finds_fresh(&names) {
        return Err(refusal("the mapping's `fresh` matches no weight; `names()` lists them"));
    }
    members.retain(|member| !mapping.leaves(&naming.names(&schema.states[member.state])));
    let groups = regroup::groups(&members, mapping).map_err(refusal)?;
    let misfits = Vec::from_iter(
        groups.iter().filter_map(|group| group.undo(&mut tensors, &members, mapping).err()),
    );
    if !misfits.is_empty() {
        return Err(unfit(&misfits));
    }

    quantize::replace_floats(&mut tensors, &mut members, &schema, mapping)?;

    // A weight that the mapping leaves out is no surprise in the file.
    let mut known = Vec::from_iter(names.iter().map(|name| mapping.key(name)));
    known.extend(schema.dropped.iter().map(|name| mapping.key(name)));
    known.extend(Vec::from_iter(known.iter().flat_map(|key| mapping.aliases(key))));
    known.extend(Vec::from_iter(known.iter().flat_map(|key| mapping.regrouped(key))));
    let allowed = |key: &str| {
        holds_more || mapping.ignores(key) || known.iter().any(|k| mapping.stripped(k) == key)
    };
    let sources = assign(tensors, &members, mapping, &allowed)?;

    if let (Contents::Everything, Some(order)) = (contents, metadata.get(ORDER_KEY)) {
        check_order(order, &schema)?;
    }

    let states: Vec<usize> = members.iter().map(|member| member.state).collect();
    engine.write(&states, &|place, sink| send(sources[place].as_ref(), &members[place], sink))
}

/// Gives `sink` the tensor's elements as the member holds them.
fn send(source: Option<&Tensor>, member: &Member, sink: &mut Sink) -> Result<()> {
    let Some(source) = source else {
        return sink(&host_bytes(byte_count(member.dtype, &member.shape))?);
    };
    if member.transposed {
        let turned = convert::transpose(&source.bytes()?, &source.shape)?;
        return sink(&convert::apply(source.dtype, member.dtype, &turned)?);
    }
    source
        .pieces()
        .try_for_each(|piece| sink(&convert::apply(source.dtype, member.dtype, &piece?)?))
}

/// What a file with this state version calls its tensors.
fn naming(version: Option<&str>, contents: Contents) -> Result<Naming, String> {
    match (version, contents) {
        (None, Contents::Everything) => {
            Err("it was not written by `save_state`; `load` reads weights alone".to_owned())
        }
        (None | Some("1"), _) => Ok(Naming::Paths),
        (Some(VERSION), _) => Ok(Naming::Keys),
        (Some(other), _) => Err(format!(
            "its state has format version {other}, but this release reads up to {VERSION}"
        )),
    }
}

/// Refuses a file whose lists of buffers may follow the parameters in another order.
fn check_order(stored: &str, schema: &Schema) -> Result<()> {
    let stored: Vec<String> = serde_json::from_str(stored)
        .map_err(|error| refusal(format!("its `{ORDER_KEY}` is damaged ({error})")))?;
    for (then, &state) in stored.iter().zip(&schema.order) {
        let names = Naming::Keys.names(&schema.states[state]);
        if !names.contains(&then.as_str()) {
            return Err(refusal(format!(
                "`{}` now comes where `{then}` did, and a list of buffers with their shape is \
                 stored by position; restore the order of the fields. State that is kept as \
                 `Vec<(Param, Buffer)>` follows its parameters by name",
                names[0]
            )));
        }
    }
    Ok(())
}

/// The tensor for each member that is not optional and absent, or a list of everything that does not fit.
fn assign<'a>(
    stored: BTreeMap<String, Tensor<'a>>,
    members: &[Member],
    mapping: &Mapping,
    allowed: &dyn Fn(&str) -> bool,
) -> Result<Vec<Option<Tensor<'a>>>> {
    let (mut tensors, mut problems) = (Tensors::new(), Vec::new());
    for (key, tensor) in stored {
        let stripped = mapping.stripped(&key);
        if let Some((other, _)) = tensors.insert(stripped.to_owned(), (key.clone(), tensor)) {
            problems.push(format!("ambiguous: `{other}` and `{key}` both stand for `{stripped}`"));
        }
    }

    let (mut sources, mut missing) = (Vec::new(), Vec::new());
    for member in members {
        let mut found = member.keys.iter().filter_map(|key| tensors.remove(mapping.stripped(key)));
        let Some((key, source)) = found.next() else {
            if member.is_optional {
                sources.push(None);
            } else {
                missing.push(member);
            }
            continue;
        };
        problems.extend(misfit(member, &key, &source)?);
        for (alias, other) in found {
            if !other.equals(&source)? {
                problems.push(format!(
                    "not tied: `{key}` and `{alias}` are one tensor in the model but differ in the \
                     file"
                ));
            }
        }
        sources.push(Some(source));
    }

    tensors.retain(|key, _| !allowed(key));
    for Member { keys, shape, .. } in missing {
        let hint = nearest(&keys[0], &tensors).map(|key| format!(" (the file has `{key}`)"));
        problems.push(format!("missing: `{}` {shape:?}{}", keys[0], hint.unwrap_or_default()));
    }
    problems.extend(
        tensors.values().map(|(key, tensor)| format!("unexpected: `{key}` {:?}", tensor.shape)),
    );
    if problems.is_empty() { Ok(sources) } else { Err(unfit(&problems)) }
}

fn unfit(problems: &[String]) -> Error {
    refusal(format!("it does not fit the model\n  {}", problems.join("\n  ")))
}

fn misfit(member: &Member, key: &str, source: &Tensor) -> Result<Option<String>> {
    let (given, wanted) = (&source.shape, &member.shape);
    if given == wanted {
        let check = |bytes: &[u8]| convert::check(source.dtype, member.dtype, bytes).err();
        let mut why = check(&[]);
        if convert::can_overflow(source.dtype, member.dtype) {
            let mut pieces = source.pieces();
            while why.is_none()
                && let Some(piece) = pieces.next()
            {
                why = check(&piece?);
            }
        }
        return Ok(why.map(|why| format!("wrong type: `{key}` {why}")));
    }
    let is_transpose = given.len() == 2 && given.iter().rev().eq(wanted);
    let hint = if is_transpose { "; see `Mapping::transpose`" } else { "" };
    Ok(Some(format!(
        "misshapen: `{key}` is {given:?} in the file, where {wanted:?} is needed{hint}"
    )))
}

/// The unexpected key that was most likely meant: one with a prefix more or less, or a similar one.
fn nearest<'t>(wanted: &str, unexpected: &'t Tensors) -> Option<&'t str> {
    let closeness = |key: &str| {
        let (short, long) = if key.len() < wanted.len() { (key, wanted) } else { (wanted, key) };
        let is_prefixed = long.strip_suffix(short).is_some_and(|prefix| prefix.ends_with('.'));
        strsim::normalized_levenshtein(short, long) + f64::from(is_prefixed)
    };
    let scored = unexpected.iter().map(|(stripped, (key, _))| (closeness(stripped), key.as_str()));
    scored.filter(|&(score, _)| score > 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key)| key)
}

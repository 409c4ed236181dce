//! Saving and loading state as safetensors files, and loading other programs' weights.

pub(crate) mod convert;
mod files;
#[cfg(feature = "gguf")]
mod gguf;
mod mapping;
#[cfg(feature = "onnx")]
mod onnx;
mod pickle;
mod quantize;
mod read;
mod regroup;
pub(crate) mod replace;
mod shard;
mod stored;
mod torch;
mod write;

use std::collections::HashMap;
use std::fmt::Display;

use tensorweld_ir::{DType, Schema, StateSpec};

pub use mapping::Mapping;
pub(crate) use read::{copy, left_fresh, load};
pub(crate) use write::save;

use crate::state::{WEIGHTS, shape_of, with_role};
use crate::{Error, ErrorKind};

const METADATA_KEY: &str = "__metadata__";

/// The metadata key that marks a file of [`Contents::Everything`], and the layout that it names.
const VERSION_KEY: &str = "tensorweld.state_version";
const VERSION: &str = "2";

/// The metadata key of the names in [`Schema::order`], as a JSON array.
const ORDER_KEY: &str = "tensorweld.parameter_order";

/// What a file calls its tensors.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Naming {
    /// Their field paths, as in weight files and in state files of version 1.
    Paths,
    /// [`StateSpec::keys`], by which an optimizer's state follows its parameter.
    Keys,
}

impl Naming {
    fn names(self, state: &StateSpec) -> Vec<&str> {
        if self == Naming::Keys && !state.keys.is_empty() {
            return state.keys.iter().map(String::as_str).collect();
        }
        [&state.tensor.name].into_iter().chain(&state.aliases).map(String::as_str).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Weights,
    Everything,
}

/// A state, as a file holds it.
struct Member {
    state: usize,
    /// A tied or aliased tensor has several, and is saved under the first.
    keys: Vec<String>,
    dtype: DType,
    shape: Vec<usize>,
    transposed: bool,
    /// Its shape in the file, if that is not `shape`.
    reshaped: Option<Vec<usize>>,
    is_optional: bool,
}

impl Contents {
    fn states(self, schema: &Schema) -> Vec<usize> {
        match self {
            Contents::Weights => with_role(schema, WEIGHTS),
            Contents::Everything => (0..schema.states.len()).collect(),
        }
    }

    fn members(
        self,
        schema: &Schema,
        naming: Naming,
        mapping: &Mapping,
    ) -> Result<Vec<Member>, String> {
        let (states, mut members) = (self.states(schema), Vec::new());
        let mut owners =
            HashMap::from([(METADATA_KEY.to_owned(), "the file's metadata".to_owned())]);
        for &state in &states {
            let spec = &schema.states[state];
            let mut covered = naming.names(spec);
            covered.retain(|name| mapping.covers(name));
            let Some(&name) = covered.first() else { continue };
            let mut keys: Vec<String> = covered.iter().map(|name| mapping.key(name)).collect();
            keys.dedup();
            for key in &keys {
                let owner = format!("`{name}`");
                if let Some(other) =
                    owners.insert(key.clone(), owner.clone()).filter(|o| *o != owner)
                {
                    return Err(format!(
                        "the mapping gives {other} and {owner} the same key, `{key}`"
                    ));
                }
            }
            let (mut shape, transposed) = (shape_of(&spec.tensor), mapping.transposes(name));
            if transposed && shape.len() != 2 {
                return Err(format!(
                    "the mapping transposes `{name}`, but {shape:?} is not a matrix"
                ));
            } else if transposed {
                shape.reverse();
            }
            let (dtype, is_optional) = (spec.tensor.dtype, spec.is_optional);
            let reshaped = mapping.reshaped(name, &shape);
            let count =
                |sizes: &[usize]| sizes.iter().fold(1, |all: usize, &own| all.saturating_mul(own));
            if let Some(other) = reshaped.as_ref().filter(|other| count(other) != count(&shape)) {
                return Err(format!("the mapping reshapes `{name}` from {shape:?} to {other:?}"));
            }
            members.push(Member { state, keys, dtype, shape, transposed, reshaped, is_optional });
        }
        if members.is_empty() && !states.is_empty() {
            return Err("the mapping's `only` matches no weight; `names()` lists them".to_owned());
        }
        for member in &mut members {
            let aliases = Vec::from_iter(member.keys.iter().flat_map(|key| mapping.aliases(key)));
            member.keys.extend(aliases.into_iter().filter(|alias| !owners.contains_key(alias)));
        }
        Ok(members)
    }
}

/// An error that continues the sentence "cannot load PATH:" or "cannot save PATH:".
fn refusal(why: impl Display) -> Error {
    Error::new(ErrorKind::Checkpoint, why.to_string())
}

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

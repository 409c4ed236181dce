//! Saving and loading state as safetensors files.

pub(crate) mod convert;
mod read;
mod write;

use std::fmt::Display;
use std::path::Path;

use tensorweld_ir::Schema;

pub(crate) use read::load;
pub(crate) use write::save;

use crate::state::{WEIGHTS, with_role};
use crate::{Error, ErrorKind};

/// The metadata key that marks a file of [`Contents::Everything`], and the layout that it names.
const VERSION_KEY: &str = "tensorweld.state_version";
const VERSION: &str = "1";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Weights,
    Everything,
}

impl Contents {
    fn states(self, schema: &Schema) -> Vec<usize> {
        match self {
            Contents::Weights => with_role(schema, WEIGHTS),
            Contents::Everything => (0..schema.states.len()).collect(),
        }
    }
}

fn failure(action: &str, path: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Checkpoint, format!("cannot {action} {}: {why}", path.display()))
}

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

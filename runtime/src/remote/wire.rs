//! What a client and a server say to each other.
//!
//! A batch is one safetensors file. Its tensor `json` holds the list of commands or of answers,
//! and the tensors of the third of those are `2.0`, `2.1` and so on.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tensorweld_ir::{DType, Precision};

use crate::checkpoint::convert;
use crate::{Error, ErrorKind, LaunchProfile, Result};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A client's number for one of its models or arrays.
pub(super) type Id = u64;

/// The reply to a new client.
#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    pub version: String,
    pub session: String,
    pub hardware: String,
    pub request_bytes: usize,
    pub lease_milliseconds: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    Build {
        model: Id,
        fingerprint: String,
        seed: u64,
    },
    /// Has the array's tensor.
    Upload(Id),
    Download(Id),
    /// Frees an array or a model.
    Free(Id),
    Model(Id, Action),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Action {
    /// Has a tensor for each argument from the host. Its results, and then its taps, get the ids
    /// from `results` on. Its answer has their tensors if they are small and ready.
    Call {
        entry: usize,
        arguments: Vec<Given>,
        results: Id,
    },
    Sync,
    Read(usize),
    /// Has some of a state's new bytes, which wait for a `Commit`.
    Part {
        state: usize,
        offset: usize,
    },
    Commit(Vec<usize>),
    Fork(Id),
    CheckFinite(bool),
    StartProfile,
    FinishProfile,
    Explain,
    PeakBytes,
    KernelCount(usize),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Given {
    Flat,
    Shaped,
    Array(Id),
}

pub(super) type Answer = Result<Value, Refusal>;

/// An [`Error`] in transit.
#[derive(Serialize, Deserialize)]
pub(super) struct Refusal {
    #[serde(with = "Kind")]
    kind: ErrorKind,
    message: String,
}

// These two mirror public types, which would otherwise have to promise a serialised form.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum Kind {
    Input,
    Index,
    Checkpoint,
    Shared,
    OutOfMemory,
    Device,
    NotANumber,
    Connection,
    Miscompiled,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "LaunchProfile")]
struct LaunchFields {
    function: String,
    microseconds: f64,
    bytes: i64,
    flops: i64,
    sites: Vec<String>,
    temporary_bytes: i64,
    resident_bytes: i64,
    precision: Precision,
    #[serde(default)]
    entry: String,
    #[serde(default)]
    layers: Vec<String>,
    #[serde(default)]
    cliffs: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Launch(#[serde(with = "LaunchFields")] pub LaunchProfile);

impl From<Error> for Refusal {
    fn from(error: Error) -> Refusal {
        Refusal { kind: error.kind(), message: error.to_string() }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { kind, message }: Refusal) -> Error {
        Error::new(kind, message)
    }
}

#[derive(Clone)]
pub(super) struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Tensor {
        Tensor { dtype: convert::stored(dtype), shape: shape.to_vec(), bytes }
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Tensor {
        Tensor { dtype: Dtype::U8, shape: vec![bytes.len()], bytes }
    }
}

/// A command or an answer, with its tensors.
pub(super) type Message<T> = (T, Vec<Tensor>);

pub(super) fn encode<'a, T: Serialize + 'a>(
    messages: impl Iterator<Item = &'a Message<T>> + Clone,
) -> Result<Vec<u8>> {
    let texts: Vec<&T> = messages.clone().map(|(text, _)| text).collect();
    let json = Tensor::of_bytes(serde_json::to_vec(&texts).map_err(malformed)?);
    let named = messages.enumerate().flat_map(|(place, (_, tensors))| {
        tensors.iter().enumerate().map(move |(own, tensor)| (format!("{place}.{own}"), tensor))
    });
    let mut views = Vec::new();
    for (name, Tensor { dtype, shape, bytes }) in named.chain([("json".to_owned(), &json)]) {
        views.push((name, TensorView::new(*dtype, shape.clone(), bytes).map_err(malformed)?));
    }
    safetensors::serialize(views, None).map_err(malformed)
}

pub(super) fn decode<T: DeserializeOwned>(batch: &[u8]) -> Result<Vec<Message<T>>> {
    let file = SafeTensors::deserialize(batch).map_err(malformed)?;
    let json = file.tensor("json").map_err(malformed)?;
    let texts: Vec<T> = serde_json::from_slice(json.data()).map_err(malformed)?;
    let tensor = |place: usize, own: usize| {
        let view = file.tensor(&format!("{place}.{own}")).ok()?;
        Some(Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() })
    };
    let message = |(place, text)| (text, (0..).map_while(|own| tensor(place, own)).collect());
    Ok(texts.into_iter().enumerate().map(message).collect())
}

pub(super) fn malformed(why: impl std::fmt::Display) -> Error {
    Error::connection(format!("a message is malformed: {why}"))
}

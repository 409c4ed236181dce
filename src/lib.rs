//! Tensorweld compiles tensor programs while `cargo build` runs.
//!
//! A [`#[model]`](model) module of ordinary-looking Rust becomes a type whose methods replay fused
//! CUDA kernels as one CUDA graph, or run generated CPU code. Wrong shapes are build errors, and a
//! whole training step, optimizer included, is one compiled program.
//!
//! ```no_run
#![doc = include_str!("../examples/digits.rs")]
//! ```

#![warn(missing_docs)]

// The libraries below are written as a user would write them.
extern crate self as tensorweld;

mod state;

/// A `#[model]` module needs its body inline, so each file here wraps one.
mod library {
    pub mod models;
    pub mod nn;
    pub mod optim;
}

pub use library::{nn::nn, optim::optim};
#[cfg(feature = "mpi")]
pub use tensorweld_runtime::Ranks;
pub use tensorweld_runtime::{
    Array, Builder, Device, DeviceInfo, Download, Element, Error, ErrorKind, Input, Instance,
    Inventory, LaunchProfile, Mapping, Profile, Result, bf16, f16,
};

/// Shuffled batches that resume, and a thread that loads the next while this one trains.
///
/// ```
/// use tensorweld::data::{Batches, prefetch};
/// use tensorweld::{Array, Device};
///
/// let (device, samples) = (Device::cpu(), vec![0.5_f32; 100]);
/// let batches = Batches::new(samples.len(), 32)?.shuffle(7);
/// let steps = 3 * batches.per_epoch();
/// let uploads = batches.take(steps).map(move |batch| {
///     Array::new(&device, Vec::from_iter(batch.indices.iter().map(|&index| samples[index])))
/// });
/// for x in prefetch(uploads)? {
///     println!("{:?}", x?);
/// }
/// # Ok::<(), tensorweld::Error>(())
/// ```
pub mod data {
    pub use tensorweld_runtime::data::{Batch, Batches, Prefetch, prefetch};
}

/// Tensors outside a model, for tests and for trying things.
///
/// There, operations compute real values on the reference interpreter, which is plain and slow, and
/// a mistake panics with the message that would have failed the build. Each thread has its own
/// tensors, state and random numbers.
///
/// ```
/// use tensorweld::{eager, nn::Linear, optim::Sgd, prelude::*};
///
/// let layer = Linear::new(1, 1);
/// let sgd = Sgd::new(layer.params());
/// let x = Tensor::from_slice(&[0.0, 1.0, 2.0], (3, 1));
/// for _ in 0..200 {
///     eager::scope(|| sgd.step(layer.forward(x).mse_loss(2.0 * x + 1.0).backward(), 0.1));
/// }
/// assert!((layer.weight.get().item::<f32>() - 2.0).abs() < 0.01);
/// ```
pub mod eager {
    pub use tensorweld_ir::eager::{Scalar, scope, seed, set_training};
}

/// A language model's settings, tokenizer and chat template, from its GGUF file.
///
/// With this feature, [`Builder::checkpoint`] and [`Instance::load`] read the file's weights too.
///
/// ```no_run
/// let gguf = tensorweld::gguf::Gguf::open("model.gguf")?;
/// std::fs::write("config.json", gguf.config()?)?;
/// std::fs::write("tokenizer.json", gguf.tokenizer()?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "gguf")]
pub mod gguf {
    pub use tensorweld_gguf::{Error, Gguf};
}

/// Networks from ONNX files, for use inside a [`#[model]`](model) module.
///
/// ```ignore
/// #[tensorweld::model]
/// mod net {
///     use tensorweld::{onnx::Onnx, prelude::*};
///
///     const B: Dim = Dim::up_to(32);
///
///     #[init]
///     fn init() -> Onnx {
///         Onnx::open("model.onnx")
///     }
///
///     #[forward]
///     fn run(net: &Onnx, x: Tensor![f32; B, 3, 224, 224]) -> Tensor {
///         net.forward([x])[0]
///     }
/// }
///
/// let model = net::Model::builder().checkpoint("model.onnx").build(&device)?;
/// ```
#[cfg(feature = "onnx")]
pub mod onnx {
    pub use tensorweld_onnx::Onnx;
}

/// Serving a model on one machine, and using it from another as a `remote://host:port` device.
///
/// ```no_run
/// # use tensorweld::{Builder, Device, Result, remote::Server};
/// # fn serve<M>(builder: Builder<M>) -> Result<()> {
/// Server::new(builder, &Device::auto()?).address("127.0.0.1:7878").start()?.wait()
/// # }
/// ```
#[cfg(feature = "remote")]
pub mod remote {
    pub use tensorweld_runtime::remote::{Client, Server, Serving};
}

/// Whole networks, as model libraries.
pub mod models {
    #[cfg(feature = "decoder")]
    pub use crate::library::models::decoder::decoder;
    pub use crate::library::models::{
        bert::bert, gpt::gpt, llama::llama, mappings, resnet::resnet, roberta::roberta, t5::t5,
        transformer::transformer, vit::vit, whisper::whisper,
    };
    use crate::prelude::Json;

    /// Reads a `config.json` while the program runs, to tell whether a checkpoint is of the
    /// network that was built. What would fail a build is an error here.
    ///
    /// ```
    /// use tensorweld::models::{gpt, read_config};
    ///
    /// let error = read_config(r#"{"model_type": "gptj"}"#, gpt::Config::from_json).unwrap_err();
    /// assert!(error.to_string().contains("gptj"));
    /// ```
    pub fn read_config<C: Send>(text: &str, from_json: fn(&Json) -> C) -> crate::Result<C> {
        tensorweld_runtime::embed::run_outside(|| from_json(&Json::parse(text)))
    }
}

/// Compiles a module of tensor code into a `Model` type, or exports it as a library.
///
/// The module is evaluated while the crate builds. Numbers, structs, enums, `Vec`s, closures and
/// loops exist only then; [`Tensor`](struct@prelude::Tensor) operations become the program.
///
/// | On a function | Means |
/// |---|---|
/// | `#[init]` | Returns the weights, or a tuple of the weights and further state. |
/// | `#[forward]` | An entry point, which becomes a method of `Model`. |
/// | `#[train]` | An entry point in which dropout is active. |
///
/// An entry point borrows state by its type, takes inputs of type
/// [`Tensor![..]`](macro@prelude::Tensor), and returns a tensor, a `Vec` of them, a tuple of those or
/// nothing. `Model::new(&device)` and `Model::builder()` create the model, and it dereferences to an
/// [`Instance`] for saving and loading.
///
/// `#[init]` may take an enum of the module. The model is then compiled for each of its variants, and
/// `Model::new(&device, variant)` or `Model::builder(variant)` chooses one.
///
/// A module with none of these functions is a library, which other models import with `use`, as
/// they do [`nn`] and [`optim`].
///
/// `#[model(precision = ..)]` chooses how matrix products are computed: in `f32` (the default), in
/// `tf32`, or in `bf16` with f32 weights. `#[model(tuning = "file")]` reads the tiles that a run with the
/// `tune` feature and `TENSORWELD_TUNE=file` measured on a GPU. `#[model(only = cpu)]`, `cuda` or `wgpu`
/// makes no code for other kinds of device.
pub use tensorweld_macros::model;

/// What the code inside a `#[model]` module is written in.
pub mod prelude {
    pub use tensorweld_ir::{
        Axes, Buffer, DType, Dim, Grads, Json, Operand, Param, Quantization, Shape, Tensor,
        Tensors, checkpoint, cuda_kernel, grad, is_training, scan,
    };

    #[doc(inline)]
    pub use crate::__tensor_type as Tensor;
    pub use crate::state::State;
}

/// The type of a tensor with a declared element type and shape: `Tensor![f32; B, 64]`, or
/// `Tensor![f32]` for a scalar.
///
/// It declares an entry point's input. Anywhere else in a model it is checked during the build.
#[doc(hidden)]
#[macro_export]
macro_rules! __tensor_type {
    ($($declaration:tt)*) => {
        $crate::prelude::Tensor
    };
}

/// Has the guide's complete example run as a test.
#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

/// What generated code uses. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use tensorweld_ir as ir;
    pub use tensorweld_macros::compile;
    pub use tensorweld_runtime::embed;

    pub use crate::state::{Opaque, Perhaps, Visitor, named_slots};
}

/// What a model's `println!` and its like become. The arguments may have effects, so they always run.
#[doc(hidden)]
#[macro_export]
macro_rules! __print {
    ($print:ident, $($($argument:tt)+)?) => {
        if $crate::__private::embed::is_being_checked() {
            $(::std::mem::drop(::std::format!($($argument)+));)?
        } else {
            ::std::$print!($($($argument)+)?);
        }
    };
}

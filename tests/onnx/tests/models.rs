//! Models that open the files which `make.py` exported, held to PyTorch's results.

use std::process::Command;
use std::{env, fs};

use tensorweld::{Device, Mapping, model};
use tensorweld_tests::{Backend, assert_close, on_each_device};

on_each_device!(
    classifies,
    both_exporters_encode,
    a_new_head_is_fine_tuned,
    weights_can_be_narrowed
);

#[tensorweld::model]
mod net {
    use tensorweld::{onnx::Onnx, prelude::*};

    const B: Dim = Dim::up_to(32);

    #[init]
    fn init() -> Onnx {
        Onnx::open("model.onnx") // read while the crate builds, relative to its manifest
    }

    #[forward]
    fn run(net: &Onnx, x: Tensor![f32; B, 3, 224, 224]) -> Tensor {
        net.forward([x])[0]
    }
}

#[model]
mod encoders {
    use tensorweld::{onnx::Onnx, prelude::*};

    const B: Dim = Dim::up_to(3);
    const T: Dim = Dim::up_to(24);

    #[init]
    fn init() -> [Onnx; 2] {
        [Onnx::open("traced.onnx"), Onnx::open("dynamo.onnx")]
    }

    #[forward]
    fn run(nets: &[Onnx; 2], ids: Tensor![i64; B, T]) -> (Tensor, Tensor) {
        (nets[0].forward([ids])[0], nets[1].forward([ids])[0])
    }
}

#[model(precision = bf16)]
mod narrow {
    use tensorweld::{onnx::Onnx, prelude::*};

    #[init]
    fn init() -> Onnx {
        let net = Onnx::open("dynamo.onnx");
        net.quantize(Quantization::Int8);
        net
    }

    #[forward]
    fn run(net: &Onnx, ids: Tensor![i64; 3, 17]) -> Tensor {
        net.forward([ids])[0].to_dtype(DType::F32)
    }
}

#[model]
mod tuned {
    use tensorweld::{nn::Linear, onnx::Onnx, optim::Sgd, prelude::*};

    struct Net {
        body: Onnx,
        head: Linear,
    }

    #[init]
    fn init() -> (Net, Sgd) {
        let body = Onnx::open_with_outputs("model.onnx", ["/Reshape_output_0"]);
        body.param("stem.bias").freeze();
        let net = Net { body, head: Linear::without_bias(32, 3) };
        let optimizer = Sgd::new(net.params());
        (net, optimizer)
    }

    #[train]
    fn learn(net: &Net, sgd: &Sgd, x: Tensor![f32; 2, 3, 224, 224], y: Tensor![i64; 2]) -> Tensor {
        let loss = net.head.forward(net.body.forward([x])[0]).cross_entropy(y);
        sgd.step(loss.backward(), 0.02);
        loss
    }
}

fn expected(name: &str) -> Vec<f32> {
    let all: serde_json::Value = serde_json::from_str(include_str!("../expected.json")).unwrap();
    serde_json::from_value(all[name].clone()).unwrap()
}

fn waves(count: usize) -> Vec<f32> {
    (0..count).map(|at| (at * 37 % 101) as f32 / 50.0 - 1.0).collect()
}

fn images() -> Vec<f32> {
    waves(2 * 3 * 224 * 224)
}

fn words(batch: usize, length: usize) -> (Vec<i64>, Vec<usize>) {
    ((1..=batch * length).map(|at| at as i64 * 7 % 20).collect(), vec![batch, length])
}

/// Loads a file into the field that has this path.
fn within(field: &'static str) -> Mapping {
    Mapping::new()
        .only(move |name| name.starts_with(field))
        .rename(move |name| name.replacen(field, "", 1))
}

fn classifies(backend: Backend) {
    let mut model = backend.build(net::Model::builder().checkpoint("model.onnx"));
    let logits = model.run(images()).unwrap().to_vec().unwrap();
    assert_close("logits", &logits, &expected("logits"), 1e-5);
    assert!(model.names().any(|name| name == "fc.weight"));
}

fn both_exporters_encode(backend: Backend) {
    let mut model =
        backend.build(encoders::Model::builder().checkpoint_with("traced.onnx", &within("0.")));
    model.load_with("dynamo.onnx", &within("1.")).unwrap();
    for (name, ids) in [("long", words(3, 17)), ("short", words(1, 1))] {
        let (traced, dynamo) = model.run(ids).unwrap();
        assert_close("traced", &traced.to_vec().unwrap(), &expected(name), 2e-5);
        assert_close("dynamo", &dynamo.to_vec().unwrap(), &expected(name), 2e-5);
    }
    let kernels = model.explain();
    assert!(
        kernels.contains("attention") && !kernels.contains("slow:") && !kernels.contains("note:"),
        "{kernels}"
    );
}

fn a_new_head_is_fine_tuned(backend: Backend) {
    let mut model =
        backend.build(tuned::Model::builder().checkpoint_with("model.onnx", &within("body.")));
    model.set("head.weight", waves(3 * 32)).unwrap();
    let losses = [(); 4].map(|()| model.learn(images(), [2i64, 0]).unwrap().item().unwrap());
    assert_close("losses", &losses, &expected("losses"), 2e-5);
    assert!(model.names().all(|name| !name.contains("fc.")), "the old head takes no room");
}

fn weights_can_be_narrowed(backend: Backend) {
    let mut model = backend.build(narrow::Model::builder().checkpoint("dynamo.onnx"));
    assert_close(
        "int8",
        &model.run(words(3, 17)).unwrap().to_vec().unwrap(),
        &expected("long"),
        4e-2,
    );
    assert!(model.get::<i8>("words.weight").is_ok());
}

#[test]
fn the_binary_holds_no_weights() {
    let mut model = net::Model::new(&Device::cpu()).unwrap();
    let is_blank = |error: tensorweld::Error| error.to_string().contains("has no value until");
    assert!(is_blank(model.run(images()).unwrap_err()));
    assert!(is_blank(model.fork().unwrap().run(images()).unwrap_err()));
    assert!(is_blank(model.save(tempfile::tempdir().unwrap().path().join("w")).unwrap_err()));
    model.load_with("model.onnx", &Mapping::new().fresh(|name| name.starts_with("fc."))).unwrap();
    assert!(model.run(images()).unwrap_err().to_string().contains("`fc."));
    model.load("model.onnx").unwrap();
    model.fork().unwrap().run(images()).unwrap();
    let weights = model.get::<f32>("fc.weight").unwrap().to_vec().unwrap();
    let bytes = Vec::from_iter(weights[..4].iter().flat_map(|weight| weight.to_le_bytes()));
    let holds = |file: Vec<u8>| memchr::memmem::find(&file, &bytes).is_some();
    assert!(holds(fs::read("model.onnx").unwrap()));
    assert!(!holds(fs::read(env::current_exe().unwrap()).unwrap()));
}

/// It starts itself again in a folder that has only the saved weights.
#[test]
fn runs_from_safetensors_alone() {
    const SAVED: &str = "weights.safetensors";
    let build = |file| net::Model::builder().checkpoint(file).build(&Device::cpu()).unwrap();
    if fs::exists(SAVED).unwrap() {
        let logits = build(SAVED).run(images()).unwrap().to_vec().unwrap();
        return assert_close("logits", &logits, &expected("logits"), 1e-5);
    }
    let folder = tempfile::tempdir().unwrap();
    build("model.onnx").save(folder.path().join(SAVED)).unwrap();
    let mut again = Command::new(env::current_exe().unwrap());
    again.arg("runs_from_safetensors_alone").env_remove("CARGO_MANIFEST_DIR").current_dir(&folder);
    let printed = String::from_utf8(again.output().unwrap().stdout).unwrap();
    assert!(printed.contains("1 passed"), "{printed}");
}

#[test]
fn cargo_watches_the_files() {
    let watched = fs::read_to_string(env::current_exe().unwrap().with_extension("d")).unwrap();
    assert!(watched.contains("model.onnx") && watched.contains("traced.onnx"), "{watched}");
}

#[test]
fn another_models_file_is_refused() {
    let mut model = net::Model::new(&Device::cpu()).unwrap();
    let why = model.load("traced.onnx").unwrap_err().to_string();
    assert!(why.contains("missing: `fc.weight`"), "{why}");
}

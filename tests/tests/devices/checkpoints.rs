//! Checkpoints as people really have them. Nothing here depends on the device.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;
use tensorweld::{Device, ErrorKind, Mapping, bf16, f16, model};

use crate::models::{assert_mentions, snapshot};

#[model]
mod tied {
    use tensorweld::prelude::*;

    struct Net {
        table: Param,
        head: Param,
        bias: Param,
    }

    struct Counter {
        calls: Buffer,
    }

    #[init]
    fn init() -> (Net, Counter) {
        let table = Param::new(Tensor::randn((2, 3)));
        let net = Net { table, head: table, bias: Param::new(Tensor::randn(2)) };
        (net, Counter { calls: Buffer::new(Tensor::zeros(1)) })
    }

    #[train]
    fn draw(counter: &Counter) -> Tensor {
        counter.calls.set(counter.calls.get() + 1.0);
        Tensor::rand(2) + counter.calls.get()
    }
}

const TABLE: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.5, -6.0];
const BIAS: [f32; 2] = [0.25, -8.0];

/// A key, a type, a shape and the data.
type Entry = (&'static str, &'static str, &'static [usize], Vec<u8>);

fn floats(key: &'static str, shape: &'static [usize], values: &[f32]) -> Entry {
    (key, "F32", shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn table(key: &'static str) -> Entry {
    floats(key, &[2, 3], &TABLE)
}

fn bias(key: &'static str) -> Entry {
    floats(key, &[2], &BIAS)
}

/// A safetensors file whose data starts at an odd byte.
fn encode(entries: &[Entry]) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::<u8>::new());
    for (key, dtype, shape, bytes) in entries {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[key] = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
        data.extend(bytes);
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len() | 1, b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

struct Scene {
    folder: TempDir,
    model: tied::Model,
}

impl Scene {
    fn new() -> Scene {
        Scene {
            folder: tempfile::tempdir().unwrap(),
            model: tied::Model::new(&Device::cpu()).unwrap(),
        }
    }

    fn file(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    }

    fn checkpoint(&self, entries: &[Entry]) -> PathBuf {
        self.file("weights.safetensors", encode(entries))
    }

    #[track_caller]
    fn loads(&self, path: &Path, mapping: &Mapping) -> tied::Model {
        let mut model =
            tied::Model::builder().checkpoint_with(path, mapping).build(&Device::cpu()).unwrap();
        assert_eq!(model.get::<f32>("head").unwrap().to_vec().unwrap(), TABLE);
        assert_eq!(model.get::<f32>("bias").unwrap().to_vec().unwrap(), BIAS);
        model
    }

    #[track_caller]
    fn refuses(&mut self, path: &Path, mapping: &Mapping, parts: &[&str]) {
        let before = snapshot(&mut self.model);
        let error = self.model.load_with(path, mapping).unwrap_err();
        assert_mentions(error, ErrorKind::Checkpoint, &[parts, &[path.to_str().unwrap()]].concat());
        assert_eq!(snapshot(&mut self.model), before);
    }
}

#[test]
fn tied_weights_load_under_either_name_or_both() {
    let (mut scene, plain) = (Scene::new(), Mapping::new());
    for names in [&["table"][..], &["head"], &["table", "head"]] {
        let entries: Vec<Entry> =
            names.iter().map(|name| table(name)).chain([bias("bias")]).collect();
        scene.loads(&scene.checkpoint(&entries), &plain);
    }
    let path =
        scene.checkpoint(&[table("table"), floats("head", &[2, 3], &[0.0; 6]), bias("bias")]);
    scene.refuses(&path, &plain, &["not tied: `table` and `head`"]);
}

#[test]
fn nested_prefixes_are_stripped_unless_keys_then_collide() {
    let mut scene = Scene::new();
    let mapping = Mapping::new().strip_prefix("module.").strip_prefix("_orig_mod.");
    let path = scene.checkpoint(&[table("_orig_mod.module.table"), bias("module._orig_mod.bias")]);
    scene.loads(&path, &mapping);
    scene.refuses(
        &path,
        &Mapping::new(),
        &["missing: `table` [2, 3] (the file has `_orig_mod.module.table`)"],
    );

    let path = scene.checkpoint(&[table("table"), bias("module.bias"), bias("bias")]);
    scene.refuses(&path, &mapping, &["ambiguous: `bias` and `module.bias`"]);
    scene.refuses(
        &path,
        &Mapping::new().rename(|_| "all".into()),
        &["`table` and `bias` the same key"],
    );
}

#[test]
fn a_misfit_lists_everything_and_changes_nothing() {
    let mut scene = Scene::new();
    let path = scene.checkpoint(&[floats("table", &[3, 2], &TABLE), bias("biass"), bias("mask")]);
    let parts = [
        "misshapen: `table` is [3, 2] in the file, where [2, 3] is needed; see `Mapping::transpose`",
        "missing: `bias` [2] (the file has `biass`)",
        "unexpected: `biass`",
        "unexpected: `mask`",
    ];
    scene.refuses(&path, &Mapping::new(), &parts);

    let path = scene.checkpoint(&[table("table"), bias("bias"), bias("mask")]);
    scene.refuses(&path, &Mapping::new(), &["unexpected: `mask`"]);
    scene.loads(&path, &Mapping::new().ignore(|key| key == "mask"));
}

#[test]
fn floating_types_convert_by_value() {
    let mut scene = Scene::new();
    let converted = |dtype, convert: fn(f32) -> Vec<u8>| {
        ("table", dtype, &[2, 3][..], TABLE.map(convert).concat())
    };
    for entry in [
        converted("F64", |x| f64::from(x).to_le_bytes().into()),
        converted("F16", |x| f16::from_f32(x).to_le_bytes().into()),
        converted("BF16", |x| bf16::from_f32(x).to_le_bytes().into()),
    ] {
        scene.loads(&scene.checkpoint(&[entry, bias("bias")]), &Mapping::new());
    }
    let path = scene.checkpoint(&[converted("F8_E4M3", |_| vec![0]), bias("bias")]);
    scene.refuses(&path, &Mapping::new(), &["wrong type: `table` is f8_e4m3"]);
}

#[test]
fn shards_are_read_as_their_index_assigns() {
    let (mut scene, plain) = (Scene::new(), Mapping::new());
    let folder = scene.folder.path().to_owned();
    scene.refuses(&folder, &plain, &["no safetensors file"]);
    scene.file("one.safetensors", encode(&[table("table"), bias("bias")]));
    scene.loads(&folder, &plain);

    scene.file("one.safetensors", encode(&[table("table"), floats("bias", &[2], &[9.0; 2])]));
    scene.file("stray.safetensors", "not weights");
    scene.refuses(&folder, &plain, &["one.safetensors, stray.safetensors and no index"]);

    let index = |shard| json!({ "metadata": {}, "weight_map": { "table": "one.safetensors", "bias": shard } });
    let path = scene
        .file("model.safetensors.index.json", format!("\u{feff}{}\r\n", index("two.safetensors")));
    scene.refuses(&folder, &plain, &["two.safetensors: "]);
    scene.file("two.safetensors", encode(&[bias("other")]));
    scene.refuses(&folder, &plain, &["two.safetensors: it lacks `bias`"]);
    scene.file("two.safetensors", encode(&[bias("bias")]));
    scene.loads(&folder, &plain);
    scene.loads(&path, &plain);

    scene.file("model.safetensors.index.json", index("../two.safetensors").to_string());
    scene.refuses(&folder, &plain, &["outside its folder"]);
}

#[test]
fn other_formats_are_named() {
    let mut scene = Scene::new();
    let whole = encode(&[table("table"), bias("bias")]);
    for (bytes, part) in [
        (&b""[..], "empty"),
        (b"PK\x03\x04 and so on", "pickle"),
        (b"\x80\x02}q\x00 and so on", "pickle"),
        (b"GGUF\x09\0\0\0 and so on", "GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (&whole[..whole.len() - 1], "cut short"),
        (&encode(&[floats("table", &[1 << 40, 1 << 40], &TABLE)]), "damaged"),
    ] {
        let path = scene.file("weights", bytes);
        scene.refuses(&path, &Mapping::new(), &[part]);
    }
}

/// A file that is well formed, but whose names, types, shapes and values are anything.
fn arbitrary(random: &mut fastrand::Rng) -> Vec<u8> {
    let types = [("F32", 32), ("F64", 64), ("BF16", 16), ("I64", 64), ("BOOL", 8), ("F4", 4)];
    let shapes: [&[usize]; 7] = [&[2, 3], &[2], &[2], &[3, 2], &[], &[0, 1 << 62], &[1]];
    let mut keys = ["table", "bias", "head", "Counter.calls", "module.bias", "", "é"];
    random.shuffle(&mut keys[1..]);
    let entry = |&key| {
        let ((dtype, bits), shape) =
            (random.choice(types).unwrap(), random.choice(shapes).unwrap());
        let bytes = (0..shape.iter().product::<usize>() * bits / 8).map(|_| random.u8(..));
        (key, dtype, shape, bytes.collect())
    };
    let entries: Vec<Entry> = keys.iter().map(entry).collect();
    encode(&entries[..random.usize(..4)])
}

fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let at = random.usize(..bytes.len());
    match random.u8(..5) {
        0 => bytes[at] = random.u8(..),
        1 => bytes[at] = random.choice(*b"0123456789,[]\"-FI").unwrap(),
        2 => bytes.swap(at, random.usize(..=at)),
        3 => bytes.insert(at, random.choice(*b"09 ./").unwrap()),
        _ => bytes.truncate(at.max(1)),
    }
}

#[test]
fn a_mutated_file_loads_or_changes_nothing() {
    let (mut scene, mut random) = (Scene::new(), fastrand::Rng::with_seed(1));
    let (weights, state) =
        (encode(&[table("table"), bias("bias")]), include_bytes!("state-1.safetensors"));
    let index = json!({ "weight_map": { "table": "shard", "bias": "shard" } }).to_string();
    scene.file("shard", &weights);
    let turned = Mapping::new().strip_prefix("module.").transpose(|name| name == "table");
    let rounds = std::env::var("TENSORWELD_FUZZ_ROUNDS").map_or(2000, |text| text.parse().unwrap());
    let mut refused = 0;
    for _ in 0..rounds {
        let (name, mut bytes) = match random.u8(..4) {
            0 => ("file", weights.clone()),
            1 => ("file", state.to_vec()),
            2 => ("file.index.json", index.clone().into_bytes()),
            _ => ("file", arbitrary(&mut random)),
        };
        (0..random.usize(..4)).for_each(|_| mutate(&mut bytes, &mut random));
        let (path, before) = (scene.file(name, bytes), format!("{:?}", snapshot(&mut scene.model)));
        let outcome = match random.u8(..4) {
            0 => scene.model.load_state(&path),
            1 => scene.model.load_with(&path, &turned),
            _ => scene.model.load(&path),
        };
        if let Err(error) = outcome {
            assert_mentions(error, ErrorKind::Checkpoint, &[name]);
            assert_eq!(format!("{:?}", snapshot(&mut scene.model)), before);
            refused += 1;
        }
    }
    assert!(refused > rounds / 2 && refused < rounds);
}

#[test]
fn one_mapping_saves_and_loads() {
    let mut scene = Scene::new();
    let mut model =
        scene.loads(&scene.checkpoint(&[table("table"), bias("bias")]), &Mapping::new());
    let mapping =
        Mapping::new().rename(|name| format!("net.{name}")).transpose(|name| name == "table");
    let path = scene.folder.path().join("saved.safetensors");
    model.save_with(&path, &mapping).unwrap();
    scene.loads(&path, &mapping);

    let bytes = fs::read(&path).unwrap();
    assert_eq!(bytes[0] % 8, 0, "the header is not padded");
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let (_, _, shape, data) = floats("", &[3, 2], &[1.0, 4.0, 2.0, 5.5, 3.0, -6.0]);
    let stored = file.tensor("net.table").unwrap();
    assert_eq!((file.len(), stored.shape(), stored.data()), (2, shape, &data[..]));

    let mut wanted = snapshot(&mut scene.model);
    wanted.insert("bias".to_owned(), BIAS.to_vec());
    scene.model.load_with(&path, &mapping.clone().only(|name| name == "bias")).unwrap();
    assert_eq!(snapshot(&mut scene.model), wanted);
    scene.refuses(&path, &mapping.clone().only(|_| false), &["matches no weight"]);
    scene.refuses(&path, &mapping.transpose(|_| true), &["`bias`", "not a matrix"]);
}

#[test]
fn a_failed_save_leaves_nothing_behind() {
    let mut scene = Scene::new();
    let taken = scene.folder.path().join("taken");
    fs::create_dir(&taken).unwrap();
    assert_mentions(scene.model.save(&taken).unwrap_err(), ErrorKind::Checkpoint, &["taken"]);
    assert_eq!(fs::read_dir(scene.folder.path()).unwrap().count(), 1);
}

/// The test runs itself again with no room for any file. That kills the process as it writes, or,
/// if it ignores the signal, makes the write fail as on a full disk.
#[test]
#[cfg(unix)]
fn a_killed_or_refused_save_keeps_the_last_checkpoint() {
    const TARGET: &str = "TENSORWELD_TEST_SAVE_TO";
    if let Ok(path) = std::env::var(TARGET) {
        let mut model = tied::Model::new(&Device::cpu()).unwrap();
        let error = model.save_state(&path).unwrap_err();
        assert_mentions(error, ErrorKind::Checkpoint, &["cannot save", &path, "File too large"]);
        model.draw().unwrap();
        return println!("refused");
    }
    for (setup, code) in [("trap '' XFSZ", Some(0)), ("ulimit -c 0", None)] {
        let mut scene = Scene::new();
        let path = scene.checkpoint(&[table("table"), bias("bias")]);
        let script = format!("{setup}; ulimit -f 0; exec \"$0\" a_killed_or_refused --nocapture");
        let child = std::process::Command::new("sh")
            .args(["-c", &script])
            .arg(std::env::current_exe().unwrap())
            .env(TARGET, &path)
            .output()
            .unwrap();
        assert_eq!(child.status.code(), code, "{child:?}");
        scene.loads(&path, &Mapping::new());
        if code.is_some() {
            assert!(String::from_utf8_lossy(&child.stdout).contains("refused\n"), "{child:?}");
        }
        assert_eq!(fs::read_dir(scene.folder.path()).unwrap().count(), 2 - code.iter().count());
        scene.model.save(scene.folder.path().join("next")).unwrap();
        assert_eq!(fs::read_dir(scene.folder.path()).unwrap().count(), 2, "a partial file is left");
    }
}

#[test]
#[cfg(unix)]
fn a_save_keeps_modes_and_links() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let mut scene = Scene::new();
    let (file, link) = (scene.file("file", "old"), scene.folder.path().join("link"));
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("file", &link).unwrap();
    scene.model.save(&link).unwrap();
    assert!(link.is_symlink());
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    scene.model.load(&file).unwrap();
}

#[test]
fn a_folder_loads_past_what_other_programs_leave_in_it() {
    let (scene, weights) = (Scene::new(), encode(&[table("table"), bias("bias")]));
    scene.file("._net.safetensors", [0, 5, 0x16, 7]);
    scene.file("net.safetensors", &weights);
    scene.loads(scene.folder.path(), &Mapping::new());
    scene.file("model.safetensors.index.json", r#"{"weight_map": {"table": "gone.safetensors"}}"#);
    scene.file("model.safetensors", &weights);
    scene.loads(scene.folder.path(), &Mapping::new());
}

#[test]
fn a_key_may_have_an_alias() {
    let (mut scene, mapping) = (Scene::new(), Mapping::new().alias("bias", "beta"));
    scene.loads(&scene.checkpoint(&[table("table"), bias("beta")]), &mapping);
    let path = scene.checkpoint(&[table("table"), bias("bias"), floats("beta", &[2], &[0.0; 2])]);
    scene.refuses(&path, &mapping, &["`bias`", "`beta`"]);
}

/// A mapping's closures run during a load, which lets the test choose the moment.
#[test]
fn a_file_that_is_overwritten_while_it_loads_is_an_error() {
    let mut scene = Scene::new();
    let path = scene.checkpoint(&[table("table"), bias("bias"), bias("extra")]);
    let own = path.clone();
    let mapping = Mapping::new().ignore(move |key| key == "extra" && fs::write(&own, "").is_ok());
    scene.refuses(&path, &mapping, &["changed while it was being read"]);
}

#[test]
fn state_of_format_1_resumes() {
    let mut scene = Scene::new();
    let path = scene.file("state", include_bytes!("state-1.safetensors"));
    scene.loads(&path, &Mapping::new());
    scene.model.load_state(&path).unwrap();

    let mut original = tied::Model::builder().seed(11).build(&Device::cpu()).unwrap();
    let third = [(); 3].map(|()| original.draw().unwrap())[2].to_vec().unwrap();
    assert_eq!(scene.model.draw().unwrap().to_vec().unwrap(), third);

    let weights = scene.checkpoint(&[table("table"), bias("bias")]);
    assert_mentions(
        scene.model.load_state(weights).unwrap_err(),
        ErrorKind::Checkpoint,
        &["save_state"],
    );
}

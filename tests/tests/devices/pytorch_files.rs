//! Files that `torch.save` wrote, in `torch/save.py`.

use std::fs;
use std::path::{Path, PathBuf};

use tensorweld::{Device, ErrorKind, Mapping, model};

use crate::models::{assert_mentions, snapshot};

#[model]
mod net {
    use tensorweld::prelude::*;

    struct Net {
        table: Param,
        turned: Param,
        row: Param,
        half: Param,
    }

    #[init]
    fn init() -> Net {
        let zeros = |rows: usize, columns: usize| Param::new(Tensor::zeros((rows, columns)));
        Net { table: zeros(2, 3), turned: zeros(3, 2), row: zeros(1, 3), half: zeros(1, 2) }
    }

    #[forward]
    fn run(net: &Net) -> Tensor {
        net.table.get()
    }
}

fn saved(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/devices/torch").join(name)
}

#[track_caller]
fn assert_loads(path: &Path, mapping: &Mapping) {
    let mut model =
        net::Model::builder().checkpoint_with(path, mapping).build(&Device::cpu()).unwrap();
    let weights = snapshot(&mut model);
    assert_eq!(weights["table"], [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(weights["turned"], [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert_eq!(weights["row"], [3.0, 4.0, 5.0]);
    assert_eq!(weights["half"], [0.5, -2.0]);
}

#[test]
fn state_dicts_load_in_both_formats() {
    assert_loads(&saved("archive.pt"), &Mapping::new());
    assert_loads(&saved("early.bin"), &Mapping::new());
}

/// The file also has an object that would end the process if it were unpickled.
#[test]
fn a_nested_state_dict_loads_and_nothing_runs() {
    assert_loads(
        &saved("training.pt"),
        &Mapping::new().strip_prefix("model.").ignore(|key| key.starts_with("optimizer.")),
    );
}

#[test]
fn a_folder_of_transformers_loads() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(saved("early.bin"), folder.path().join("pytorch_model.bin")).unwrap();
    fs::write(folder.path().join("arguments.bin"), "not weights").unwrap();
    assert_loads(folder.path(), &Mapping::new());
}

#[test]
fn what_is_no_state_dict_is_refused() {
    let mut model = net::Model::new(&Device::cpu()).unwrap();
    assert_mentions(
        model.load(saved("module.pt")).unwrap_err(),
        ErrorKind::Checkpoint,
        &["state_dict()"],
    );
    assert_mentions(
        model.load(saved("expanded.pt")).unwrap_err(),
        ErrorKind::Checkpoint,
        &["`table`", "clone()"],
    );
}

#[test]
fn a_mutated_file_loads_or_changes_nothing() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (path, mut model) = (folder.path().join("file"), net::Model::new(&Device::cpu()).unwrap());
    let files = ["archive.pt", "early.bin"].map(|name| fs::read(saved(name)).unwrap());
    let rounds = std::env::var("TENSORWELD_FUZZ_ROUNDS").map_or(2000, |text| text.parse().unwrap());
    let mut refused = 0;
    for _ in 0..rounds {
        let mut bytes = random.choice(&files).unwrap().clone();
        for _ in 0..random.u8(1..4) {
            let at = random.usize(..bytes.len());
            match random.u8(..8) {
                0 => bytes.truncate(at + 1),
                1..4 => bytes[at] = random.u8(..),
                _ => bytes[at] = bytes[random.usize(..=at)],
            }
        }
        fs::write(&path, bytes).unwrap();
        let before = format!("{:?}", snapshot(&mut model));
        if let Err(error) = model.load(&path) {
            assert_mentions(error, ErrorKind::Checkpoint, &["file"]);
            assert_eq!(format!("{:?}", snapshot(&mut model)), before);
            refused += 1;
        }
    }
    assert!(refused > rounds / 4 && refused < rounds, "{refused}");
}

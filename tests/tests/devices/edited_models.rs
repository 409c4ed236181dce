//! Models whose layers differ from a checkpoint's: replaced, dropped, split, joined or reshaped.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use tensorweld::{Device, ErrorKind, Mapping, model};
use tensorweld_ir::{Param, Precision, Recording, Tensor};

use crate::models::{assert_mentions, snapshot};

#[model]
mod layers {
    use tensorweld::nn::Linear;

    pub struct Net {
        pub blocks: Vec<Linear>,
        pub head: Linear,
    }

    impl Net {
        pub fn new() -> Net {
            Net { blocks: vec![Linear::new(3, 3), Linear::new(3, 3)], head: Linear::new(3, 4) }
        }
    }
}

#[model]
mod whole {
    use super::layers::Net;
    use tensorweld::prelude::*;

    #[init]
    fn init() -> Net {
        Net::new()
    }

    #[forward]
    fn run(net: &Net, x: Tensor![f32; 3]) -> Tensor {
        net.head.forward(x)
    }
}

#[model]
mod edited {
    use super::layers::Net;
    use tensorweld::{nn::Linear, prelude::*};

    #[init]
    fn init() -> Net {
        let mut net = Net::new();
        net.head = Linear::new(3, 2);
        net.blocks.truncate(1);
        net.blocks[0].bias = None;
        net
    }

    #[forward]
    fn run(net: &Net, x: Tensor![f32; 3]) -> Tensor {
        net.head.forward(net.blocks[0].forward(x))
    }
}

fn saved(model: &mut whole::Model, mapping: &Mapping) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    model.save_with(&path, mapping).unwrap();
    (folder, path)
}

fn seeded(seed: u64) -> whole::Model {
    whole::Model::builder().seed(seed).build(&Device::cpu()).unwrap()
}

#[test]
fn what_is_dropped_is_gone_and_a_new_head_stays_fresh() {
    let (mut source, mut model) = (seeded(1), edited::Model::new(&Device::cpu()).unwrap());
    let ((_folder, path), mut wanted) = (saved(&mut source, &Mapping::new()), snapshot(&mut model));
    assert_eq!(Vec::from_iter(wanted.keys()), ["blocks.0.weight", "head.bias", "head.weight"]);

    let mapping = Mapping::new().ignore(|key| key.starts_with("blocks."));
    assert_mentions(
        model.load_with(&path, &mapping).unwrap_err(),
        ErrorKind::Checkpoint,
        &["misshapen: `head.weight`"],
    );
    let misspelt = mapping.clone().fresh(|name| name.starts_with("fc."));
    assert_mentions(
        model.load_with(&path, &misspelt).unwrap_err(),
        ErrorKind::Checkpoint,
        &["`fresh` matches no"],
    );
    let mapping = mapping.fresh(|name| name.starts_with("head."));
    let mut model =
        edited::Model::builder().checkpoint_with(&path, &mapping).build(&Device::cpu()).unwrap();
    wanted.insert("blocks.0.weight".to_owned(), snapshot(&mut source)["blocks.0.weight"].clone());
    assert_eq!(snapshot(&mut model), wanted);
    assert_eq!(model.left_fresh(&mapping), ["head.weight", "head.bias"]);
    assert_eq!(model.run([0.0; 3]).unwrap().to_vec().unwrap(), wanted["head.bias"]);
}

#[test]
fn state_that_is_used_must_have_a_name() {
    let mut recording = Recording::begin(Precision::F32);
    let nameless = Param::new(Tensor::ones(2));
    recording.begin_entry("run", false);
    recording.end_entry(&[nameless.get()]);
    let errors = recording.finish(Vec::new()).map(drop).unwrap_err();
    assert!(errors[0].message.contains("so it has no name"), "{errors:?}");
}

/// Saves through the mapping, checks one tensor of the file, and loads it all back.
#[track_caller]
fn assert_round_trip(mapping: &Mapping, key: &str, shape: &[usize], values: &[f32]) {
    let (mut source, mut model) = (seeded(1), seeded(2));
    let (_folder, path) = saved(&mut source, mapping);
    let bytes = fs::read(&path).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let (stored, data) =
        (file.tensor(key).unwrap(), Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes())));
    assert_eq!((stored.shape(), stored.data()), (shape, &data[..]));
    model.load_with(&path, mapping).unwrap();
    assert_eq!(snapshot(&mut model), snapshot(&mut source));
}

#[test]
fn tensors_are_split_joined_and_reshaped_both_ways() {
    let weights = snapshot(&mut seeded(1));
    let (head, both) = (
        &weights["head.weight"],
        [&weights["blocks.1.weight"][..], &weights["blocks.0.weight"]].concat(),
    );
    let turned = |rows: &[f32]| {
        Vec::from_iter((0..3).flat_map(|column| rows.iter().skip(column).step_by(3).copied()))
    };
    let is_matrix = |name: &str| name.ends_with("weight");

    let split = Mapping::new().split("both", ["1.weight", "0.weight"]);
    assert_round_trip(&split, "blocks.both", &[6, 3], &both);
    assert_round_trip(&split.transpose(is_matrix), "blocks.both", &[3, 6], &turned(&both));
    let joined = Mapping::new().join("head.weight", [("first", 1), ("rest", 3)]);
    assert_round_trip(&joined, "rest", &[3, 3], &head[3..]);
    assert_round_trip(&joined.transpose(is_matrix), "rest", &[3, 3], &turned(&head[3..]));
    let filters = Mapping::new()
        .reshape(move |name, shape| is_matrix(name).then(|| [shape, &[1, 1]].concat()));
    assert_round_trip(&filters, "head.weight", &[4, 3, 1, 1], head);
}

#[test]
fn a_regrouping_that_does_not_fit_changes_nothing() {
    let join = |first, rest| Mapping::new().join("head.weight", [("first", first), ("rest", rest)]);
    let ((_folder, path), mut model) = (saved(&mut seeded(1), &join(1, 3)), seeded(2));
    let before = snapshot(&mut model);
    for (mapping, reason) in [
        (join(1, 1), "misshapen: `first` is [1, 3] in the file, where [2, 3] is needed"),
        (join(1, 2), "4 rows do not make 3 equal shares"),
        (Mapping::new().join("head.weight", [("first", 1), ("other", 3)]), "missing: `other`"),
        (join(1, 3).split("both", ["0.weight", "7.weight"]), "covers no `blocks.7.weight`"),
        (join(1, 3).split("both", ["0.weight", "0.bias"]), "another layout"),
        (join(1, 3).reshape(|_, _| Some(vec![5])), "to [5]"),
        (join(1, 3).reshape(|_, shape| Some(shape.to_vec())), "`head.weight` twice"),
    ] {
        assert_mentions(
            model.load_with(&path, &mapping).unwrap_err(),
            ErrorKind::Checkpoint,
            &[reason],
        );
    }
    assert_eq!(snapshot(&mut model), before);
}

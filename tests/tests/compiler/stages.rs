//! What each pass makes of a small graph, as text in `snapshots`. `TENSORWELD_UPDATE_SNAPSHOTS=1`
//! rewrites the files.

use std::{env, fs};

use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Gpu, Tier, Tuning};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::schedule::straight;
use tensorweld_ir::{Module, Precision};
use tensorweld_tests::Cases;

use crate::module;

#[track_caller]
fn snapshot(name: &str, text: &str) {
    let path = format!("{}/tests/compiler/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    if env::var_os("TENSORWELD_UPDATE_SNAPSHOTS").is_some() {
        fs::write(&path, text).unwrap();
    }
    assert!(fs::read_to_string(&path).unwrap() == text, "{path} differs from:\n{text}");
}

/// The text of the graph and of each form that is made from it, for sm_90a.
fn forms(module: &Module) -> Vec<(String, String)> {
    let graph = &rewrite(module).entries[0];
    let mut forms = vec![("rewritten".to_owned(), graph.to_string())];
    straight(graph, &Gpu::new(Tier::Sm90a, &Tuning::default()), &mut |name, form| {
        forms.push((name.into(), form.to_string()))
    });
    forms
}

/// Holds one pass to its snapshot: the form that it is given, and the one that it makes.
#[track_caller]
fn pass_makes(form: &str, name: &str, module: Module) {
    let forms = forms(&module);
    let made = forms.iter().position(|(own, _)| own == form).unwrap();
    let texts = forms[made - 1..=made].iter().map(|(name, text)| format!("== {name}\n{text}"));
    snapshot(name, &Vec::from_iter(texts).join("\n"));
}

#[test]
fn legalize_splits_a_long_sum_and_keeps_a_matvec_whole() {
    let module = module(Precision::F32, |inputs| {
        [
            inputs.floats(1 << 20).sum_all(),
            inputs.floats((1, 256)).linear(inputs.floats((512, 256)), None),
        ]
    });
    pass_makes("legal", "legalize", module);
}

#[test]
fn legalize_reports_attention_that_stores_its_scores() {
    let module = module(Precision::F32, |inputs| {
        let x = inputs.floats((1, 1, 4096, 6));
        [x.attention(x, x)]
    });
    pass_makes("legal", "legalize_cliff", module);
}

#[test]
fn layout_puts_a_product_inside_the_concatenation_that_reads_it() {
    let module = module(Precision::F32, |inputs| {
        let x = inputs.floats((64, 32));
        [Tensor::cat([x.matmul(inputs.floats((32, 16))), x.exp()], 1)
            .matmul(inputs.floats((48, 32)))]
    });
    pass_makes("laid out", "layout", module);
}

#[test]
fn fusion_recomputes_what_is_cheap_and_stores_what_is_not() {
    let module = module(Precision::F32, |inputs| {
        let x = inputs.floats((4096, 512)) * 2.0;
        [x.matmul(inputs.floats((512, 512))).relu(), x - x.amax_keepdim(1)]
    });
    pass_makes("fused", "fuse", module);
}

#[test]
fn bufferize_stages_a_state_that_is_read_out_of_place() {
    let mut cases = Cases::new(Precision::F32);
    let [a, b] = [(); 2].map(|()| Buffer::new(Tensor::zeros((8, 8))));
    cases.weights([a.slot(), b.slot()]);
    cases.add("run", |_| {
        a.set(a.get() * 0.5);
        b.set(b.get().t() + 1.0);
        []
    });
    pass_makes("tasks", "bufferize", cases.module());
}

#[test]
fn select_reuses_the_arena() {
    let module = module(Precision::F32, |inputs| {
        let weight = inputs.floats((64, 64));
        [(0..4).fold(inputs.floats((64, 64)), |x, _| x.matmul(weight))]
    });
    pass_makes("selected", "select", module);
}

#[test]
fn the_manual_shows_each_form_of_its_example() {
    let module = module(Precision::F32, |inputs| {
        let (x, weight) =
            (inputs.floats((Dim::up_to(512).named("B"), 64)), inputs.floats((32, 64)));
        [x.linear(weight, None).relu().sum(1)]
    });
    let manual = include_str!("../../../docs/architecture.md");
    let missing = forms(&module).into_iter().filter(|(_, text)| !manual.contains(text));
    let missing = Vec::from_iter(missing.map(|(name, text)| format!("== {name}\n{text}")));
    assert!(missing.is_empty(), "docs/architecture.md lacks:\n{}", missing.join("\n"));
}

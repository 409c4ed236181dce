use fastrand::Rng;
use tensorweld_ir::DType::{BF16, F32, I32, I64};
use tensorweld_ir::graph::Module;
use tensorweld_ir::interpret::{Elements, Interpreter};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Dim, Literal, Precision, Recording, Tensor};

use crate::{Sizes, Subject, for_seeds, random_inputs, random_module};

/// Requires the same bits, though any NaN will do for another.
fn assert_same_bits(module: &Module, rewritten: &Module, seed: u64) {
    const AWKWARD: [f32; 8] =
        [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 3e38, 1e-40, 1.0];
    let (sizes, mut rng) = (Sizes(vec![("B".into(), 3), ("T".into(), 7)]), Rng::with_seed(seed));
    let mut inputs = random_inputs(&module.schema.entries[0], &sizes, &mut rng);
    for input in inputs.iter_mut().filter(|_| seed.is_multiple_of(2)) {
        input.iter_mut().zip(AWKWARD).for_each(|(element, value)| *element = Literal::Float(value));
    }
    let [before, after] = [module, rewritten].map(|module| {
        let mut model = Interpreter::new(module, 0).unwrap();
        let outputs = Subject::call(&mut model, 0, &sizes, &inputs).unwrap_or_default();
        let one_nan = |x: Literal| if x.as_f32().is_nan() { Literal::Float(f32::NAN) } else { x };
        outputs.into_iter().chain(model.states).flatten().map(one_nan).collect::<Elements>()
    });
    assert_eq!(before, after);
}

/// Checks that `function` of an input `[T, 4]` keeps its meaning and becomes these operations.
#[track_caller]
fn becomes(function: impl Fn(Tensor) -> Tensor, wanted: &str) {
    let mut recording = Recording::begin(Precision::F32);
    recording.begin_entry("f", false);
    let result = function(recording.input("x", F32, (Dim::up_to(8).named("T"), 4)));
    recording.end_entry(&[result]);
    let module = recording.finish(vec![String::new()]).unwrap();
    let rewritten = rewrite(&module);
    (0..2).for_each(|seed| assert_same_bits(&module, &rewritten, seed));
    let names = rewritten.entries[0].nodes.iter().map(|node| {
        let name = format!("{:?}", node.op).replace("Unary(", "").replace("Binary(", "");
        name.chars().take_while(char::is_ascii_alphabetic).collect::<String>()
    });
    assert_eq!(names.filter(|name| name != "Input").collect::<Vec<_>>().join(" "), wanted);
}

#[test]
fn common_subexpressions_are_shared() {
    becomes(|x| x.exp() + x.exp(), "Exp Add");
}

#[test]
fn constants_fold_through_views() {
    becomes(|x| x * (Tensor::ones((4, 1)).t() * 2.0 + 1.0).sqrt(), "Const Mul");
    becomes(|_| Tensor::ones(3).pad(0, 1, 1, 1.0).to_dtype(I32), "Const");
}

#[test]
fn neutral_operands_go() {
    becomes(|x| ((1.0 * x / 1.0 - 0.0) + -0.0).pow(1.0), "");
    becomes(|x| (x.to_dtype(I64) + 0) & -1, "Cast");
    becomes(|x| x.to_dtype(I64) * Tensor::full((), 0), "Const");
}

#[test]
fn what_differs_for_special_values_stays() {
    becomes(|x| x + 0.0, "Const Add");
    becomes(|x| x * 0.0, "Const Mul");
    becomes(|x| x - x.detach(), "Sub");
    becomes(|x| x / 3.0, "Const Div");
    becomes(|x| x.exp().log(), "Exp Log");
    becomes(|x| x.to_dtype(BF16).to_dtype(F32), "Cast Cast");
    becomes(|x| x.to_dtype(I32).to_dtype(F32), "Cast Cast");
}

#[test]
fn cheaper_operations_replace_dear_ones() {
    becomes(|x| x / 8.0, "Const Mul");
    becomes(|x| x.pow(Tensor::full((), 2.0)), "Mul");
    becomes(|x| x.pow(-1.0), "Const Div");
    becomes(|x| x.pow(0.0), "Const");
    becomes(|x| x.exp() + -x, "Exp Sub");
    becomes(|x| -(-x).detach(), "");
}

#[test]
fn selections_are_decided() {
    becomes(|x| Tensor::ones(4).gt(0).where_cond(x, 2.0), "");
    becomes(|x| x.gt(0).where_cond(x, x), "");
    becomes(|x| (!x.lt(0)).where_cond(x, 0.0), "Const Lt Select");
}

#[test]
fn views_compose() {
    becomes(|x| x.reshape(-1).reshape((-1, 2)).reshape((-1, 4)).t().t().flip(0).flip(0), "");
    becomes(|x| x.unsqueeze(0).transpose(0, 1), "Reshape");
    becomes(|x| x.narrow(1, 1, 3).narrow(1, 1, 2), "Slice");
    becomes(|x| x.unsqueeze(0).expand((3, -1, -1)).select(0, 1), "");
}

#[test]
fn slices_and_concatenations_cancel() {
    becomes(|x| Tensor::cat([x.exp(), x], 1).narrow(1, 5, 2), "Slice");
    becomes(|x| Tensor::cat([x.exp(), x], 1).narrow(1, 3, 2), "Exp Concat Slice");
    becomes(|x| Tensor::cat(x.chunk(4, 1), 1), "");
    becomes(|x| x.roll(1, 1), "Slice Slice Concat");
}

#[test]
fn round_trips_through_a_wider_type_go() {
    let widened = |x: Tensor| x.to_dtype(BF16).to_dtype(F32);
    becomes(|x| widened(x).to_dtype(BF16), "Cast");
    becomes(|x| widened(x).t().flip(0).to_dtype(BF16), "Cast Permute Flip");
    becomes(|x| widened(x).pad(1, 1, 0, 0.0).to_dtype(BF16), "Cast Const Concat");
    becomes(|x| x.t().to_dtype(BF16), "Cast Permute");
}

#[test]
fn random_models_keep_their_bits() {
    for_seeds(150, |seed| {
        let module = random_module(seed);
        assert_same_bits(&module, &rewrite(&module), seed);
    });
}

//! ONNX's own tests of single operators.

use std::path::Path;
use std::{env, fs};

use crate::case::{Call, Case, value};
use prost::Message;
use tensorweld_ir::{Literal, Module, Precision};
use tensorweld_onnx::{Result, outline, proto};
use tensorweld_tests::Value;

/// The tests pass even axes and shapes as inputs, which an exporter makes constants. So where that
/// is refused, the last inputs are bound as constants, as few as will do.
fn record(case: &mut Case) -> Result<Module> {
    let mut model = proto::Model::decode(&fs::read(&case.model).unwrap()[..]).unwrap();
    loop {
        match case.record(Precision::F32) {
            Err(why) if why.contains("a tensor's values") => {
                bind_last_input(case, &mut model).ok_or(why)?
            }
            outcome => return outcome,
        }
    }
}

/// Makes the last input an initializer, with its value in the first call.
fn bind_last_input(case: &mut Case, model: &mut proto::Model) -> Option<()> {
    let (value, graph) = (case.calls[0].inputs.pop()?, model.graph.as_mut()?);
    graph.initializer.push(proto::Tensor { name: graph.input.pop()?.name, ..value });
    case.calls.truncate(1);
    outline::provide(case.model.to_str()?, &model.encode_to_vec());
    Some(())
}

/// Compares element by element, with the tolerances of ONNX's own runner.
fn compare(call: &Call, results: &[Value]) -> Result<()> {
    assert_eq!(results.len(), call.outputs.len());
    for (at, (got, wanted)) in results.iter().zip(&call.outputs).enumerate() {
        let wanted = value(wanted)?;
        if (got.dtype, &got.shape) != (wanted.dtype, &wanted.shape) {
            return Err(format!("output {at} is {} {:?}", got.dtype, got.shape));
        }
        let mut pairs = got.elements.iter().zip(&wanted.elements).enumerate();
        if let Some((place, (got, wanted))) = pairs.find(|&(_, (&a, &b))| !is_close(a, b)) {
            return Err(format!("element {place} of output {at} is {got:?}, not {wanted:?}"));
        }
    }
    Ok(())
}

fn is_close(got: Literal, wanted: Literal) -> bool {
    match (got, wanted) {
        (Literal::Float(a), Literal::Float(b)) if b.is_finite() => {
            (a - b).abs() <= 1e-7 + 1e-3 * b.abs()
        }
        (Literal::Float(a), Literal::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
        _ => got == wanted,
    }
}

#[test]
#[ignore = "needs ONNX's node tests, in the folder that TENSORWELD_ONNX_NODE_TESTS names"]
fn pass_or_are_refused() {
    let root = env::var_os("TENSORWELD_ONNX_NODE_TESTS").expect("set TENSORWELD_ONNX_NODE_TESTS");
    let (mut passed, mut bound, mut refused, mut wrong) = (0, 0, 0, Vec::new());
    for entry in fs::read_dir(&root).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let mut case = Case::read(&Path::new(&root).join(&name));
        let inputs = case.calls[0].inputs.len();
        let Ok(module) =
            record(&mut case).inspect_err(|why| println!("{name}: {}", why.replace('\n', " ")))
        else {
            refused += 1;
            continue;
        };
        let check = |all: Vec<Vec<_>>| {
            case.calls.iter().zip(all).try_for_each(|(call, own)| compare(call, &own))
        };
        match case.interpret(&module).and_then(check) {
            Ok(()) => passed += 1,
            Err(why) => wrong.push(format!("{name}: {why}")),
        }
        bound += usize::from(case.calls[0].inputs.len() < inputs);
    }
    println!("{passed} pass, {bound} with inputs bound as constants; {refused} are refused");
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(passed >= 1100);
}

//! Operators that run a subgraph.

use tensorweld_ir::{DType, Tensor, scan};

use crate::Result;
use crate::call::{Call, exactly};
use crate::known::{Known, Number};
use crate::value::Value;

/// The most turns of a model's `Loop`s, which are unrolled.
const MOST_TURNS: usize = 4096;

operators! { |call|
    If("then_branch else_branch") => branch(call)?;
    Loop("body") => unrolled(call)?;
    Scan("body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions") => {
        scanned(call)?
    };
}

fn run(call: &Call, attribute: &str, inputs: Vec<Value>) -> Result<Vec<Value>> {
    call.scope
        .nested()
        .run(call.graph(attribute)?, inputs)
        .map_err(|why| format!("in `{attribute}`, {why}"))
}

fn truth(value: &Value) -> Option<bool> {
    Some(value.known()?.only()?.literal()?.as_i64() != 0)
}

/// A condition that varies has both branches computed.
fn branch(call: &Call) -> Result<Vec<Value>> {
    let condition = call.value(0)?;
    if let Some(is_true) = truth(condition) {
        return run(call, if is_true { "then_branch" } else { "else_branch" }, Vec::new());
    }
    let pairs = run(call, "then_branch", Vec::new())?.into_iter().zip(run(
        call,
        "else_branch",
        Vec::new(),
    )?);
    let choose = |(a, b): (Value, Value)| match a.shape() == b.shape() {
        true => Ok(condition.tensor().reshape(()).where_cond(a.tensor(), b.tensor()).into()),
        false => refuse!(
            "its condition varies, and its branches give {:?} and {:?}",
            a.shape(),
            b.shape()
        ),
    };
    pairs.map(choose).collect()
}

fn unrolled(call: &Call) -> Result<Vec<Value>> {
    let [turns] = if call.has(0) { exactly(call.integers(0)?)? } else { [i64::MAX] };
    let always = Value::from(Known::scalar(DType::Bool, Number::Int(1.into())));
    let mut condition = call.value(1).unwrap_or(&always).clone();
    let mut carries = Vec::from_iter(call.values(2)?.into_iter().cloned());
    let mut stacks: Vec<Vec<Tensor>> = Vec::new();
    for turn in 0..turns {
        if call.has(1) && !truth(&condition).ok_or("its condition depends on a tensor's values")? {
            break;
        }
        if call.scope.count_turn() > MOST_TURNS {
            refuse!("loops are unrolled, and may have at most {MOST_TURNS} turns in all");
        }
        let (number, count) = (Known::scalar(DType::I64, Number::Int(turn.into())), carries.len());
        let mut results =
            run(call, "body", [vec![number.into(), condition], carries].concat())?.into_iter();
        condition = results.next().ok_or("its body gives no condition")?;
        carries = results.by_ref().take(count).collect();
        stacks.resize(results.len(), Vec::new());
        stacks.iter_mut().zip(results).for_each(|(stack, part)| stack.push(part.tensor()));
    }
    Ok(carries
        .into_iter()
        .chain(stacks.into_iter().map(|stack| Tensor::stack(stack, 0).into()))
        .collect())
}

fn scanned(call: &Call) -> Result<Vec<Tensor>> {
    if call.scope.opset < 9 {
        refuse!("its form before opset 9 is not supported");
    }
    let mut carries = Vec::from_iter(call.values(0)?.into_iter().map(Value::tensor));
    let first = carries.len().checked_sub(call.count("num_scan_inputs", 0)? as usize);
    let sequences = carries.split_off(first.ok_or("it has too few inputs")?);
    let setting =
        |name, at: usize| call.list(name).and_then(|list| list.get(at).copied()).unwrap_or(0);
    let directed = |x: Tensor, name, at| if setting(name, at) == 0 { x } else { x.flip(0) };
    let arranged = |(at, x): (usize, Tensor)| {
        directed(x.movedim(setting("scan_input_axes", at), 0), "scan_input_directions", at)
    };
    let mut failure = None;
    let (carries, stacks) = scan(
        carries,
        Vec::from_iter(sequences.into_iter().enumerate().map(arranged)),
        |carries, slices| {
            let inputs = carries.iter().chain(&slices).map(|&x| x.into()).collect();
            match run(call, "body", inputs) {
                Ok(results) => {
                    let mut results = results.iter().map(Value::tensor);
                    (results.by_ref().take(carries.len()).collect(), Vec::from_iter(results))
                }
                Err(why) => {
                    failure = Some(why);
                    (carries, Vec::new())
                }
            }
        },
    );
    let arranged = |(at, y)| {
        directed(y, "scan_output_directions", at).movedim(0, setting("scan_output_axes", at))
    };
    failure.map_or_else(
        || Ok(carries.into_iter().chain(stacks.into_iter().enumerate().map(arranged)).collect()),
        Err,
    )
}

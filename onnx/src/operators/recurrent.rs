//! Recurrent layers, as one `scan`, in which the directions share their launches.

use tensorweld_ir::{DType, Tensor, scan};

use crate::Result;
use crate::call::Call;

operators! { |call|
    RNN("activations clip direction hidden_size layout") => layer(call, &["Tanh"], 1, |cell, x, state| {
        vec![cell.activate(0, x + state[0].linear(cell.weight, cell.bias))]
    })?;
    GRU("activations clip direction hidden_size layout linear_before_reset") => layer(call, &["Sigmoid", "Tanh"], 1, gru)?;
    LSTM("activations clip direction hidden_size layout") => layer(call, &["Sigmoid", "Tanh", "Tanh"], 2, lstm)?;
}

type Activation = fn(Tensor) -> Tensor;

/// What one direction's step uses.
struct Cell<'a> {
    call: &'a Call<'a>,
    /// Of the state's product.
    weight: Tensor,
    bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    activations: &'a [Activation],
}

impl Cell<'_> {
    fn activate(&self, which: usize, x: Tensor) -> Tensor {
        let limit = self.call.float("clip", f64::INFINITY);
        self.activations[which](if limit.is_finite() { x.clamp(-limit, limit) } else { x })
    }
}

/// `step` gives the next state, hidden part first, from the input's product and the last state.
fn layer(
    call: &Call,
    usual: &[&str],
    states: usize,
    step: fn(&Cell, Tensor, &[Tensor]) -> Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    let directions: &[bool] = match call.text("direction", "forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => refuse!("the direction `{other}` is not supported"),
    };
    let activations = activations(call, usual.repeat(directions.len()))?;
    let is_batch_first = call.flag("layout", false);
    let turned = |x: Tensor| if is_batch_first { x.transpose(0, 1) } else { x };
    let (x, from_input, from_state) = (turned(call.tensor(0)?), call.tensor(1)?, call.tensor(2)?);
    let steps = Tensor::arange(x.size(0));

    let ordered = |at: usize, x: Tensor| if directions[at] { x.flip(0) } else { x };
    let (mut cells, mut first, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
    for (at, activations) in activations.chunks(usual.len()).take(directions.len()).enumerate() {
        let own = |input| Some(call.optional(input)?.select(0, at));
        let bias = |half| Some(own(3)?.chunk(2, 0)[half]);
        let weight = from_state.select(0, at);
        cells.push(Cell { call, weight, bias: bias(1), peepholes: own(7), activations });
        first.push(Vec::from_iter((5..5 + states).map(|input| match call.optional(input) {
            Some(given) => turned(given).select(0, at).to_dtype(DType::F32),
            None => Tensor::zeros((x.size(1), from_state.size(2))),
        })));
        let is_active = call.optional(4).map(|lengths| steps.unsqueeze(1).lt(lengths).unsqueeze(2));
        let products = ordered(at, x).linear(from_input.select(0, at), bias(0));
        sequences.push((products, is_active.map(|own| ordered(at, own))));
    }
    let (last, all) = scan(first, sequences, |states, slices| {
        let each = cells.iter().zip(states).zip(slices);
        let turn = each.map(|((cell, state), (product, is_active))| {
            let next = step(cell, product.to_dtype(DType::F32), &state);
            let or = |new: Tensor, idle| is_active.map_or(new, |own| own.where_cond(new, idle));
            let output = or(next[0], next[0].zeros_like());
            (Vec::from_iter(next.into_iter().zip(state).map(|(new, old)| or(new, old))), output)
        });
        turn.unzip::<_, _, Vec<_>, Vec<_>>()
    });
    let mut results = vec![Vec::new(); states + 1];
    for (at, (all, last)) in all.into_iter().zip(last).enumerate() {
        for (result, part) in results.iter_mut().zip([ordered(at, all)].into_iter().chain(last)) {
            result.push(part.to_dtype(x.dtype()));
        }
    }
    let outputs = Tensor::stack(results.remove(0), 1);
    let outputs = if is_batch_first { outputs.movedim(2, 0) } else { outputs };
    Ok([outputs]
        .into_iter()
        .chain(results.into_iter().map(|parts| turned(Tensor::stack(parts, 0))))
        .collect())
}

fn activations(call: &Call, usual: Vec<&str>) -> Result<Vec<Activation>> {
    let names = match call.node.find("activations") {
        Some(given) if given.strings.len() < usual.len() => {
            refuse!("it needs {} activations", usual.len())
        }
        Some(given) => {
            given.strings.iter().map(|name| str::from_utf8(name).unwrap_or("not UTF-8")).collect()
        }
        None => usual,
    };
    let activation = |name| match name {
        "Sigmoid" => Ok(Tensor::sigmoid as Activation),
        "Tanh" => Ok(Tensor::tanh as Activation),
        "Relu" => Ok(Tensor::relu as Activation),
        _ => refuse!("the activation `{name}` is not supported"),
    };
    names.into_iter().map(activation).collect()
}

/// The gates are in the order update, reset, candidate.
fn gru(cell: &Cell, x: Tensor, state: &[Tensor]) -> Vec<Tensor> {
    let (hidden, x) = (state[0], x.chunk(3, -1));
    let recurrent = hidden.linear(cell.weight, cell.bias).chunk(3, -1);
    let [update, reset] = [0, 1].map(|gate| cell.activate(0, x[gate] + recurrent[gate]));
    let recalled = match cell.call.flag("linear_before_reset", false) {
        true => reset * recurrent[2],
        false => (reset * hidden)
            .linear(cell.weight.chunk(3, 0)[2], cell.bias.map(|own| own.chunk(3, 0)[2])),
    };
    vec![(1.0 - update) * cell.activate(1, x[2] + recalled) + update * hidden]
}

/// The gates are in the order input, output, forget, candidate.
fn lstm(cell: &Cell, x: Tensor, state: &[Tensor]) -> Vec<Tensor> {
    let gates = (x + state[0].linear(cell.weight, cell.bias)).chunk(4, -1);
    let gate = |at: usize, memory: Tensor| {
        cell.activate(
            0,
            cell.peepholes.map_or(gates[at], |all| gates[at] + all.chunk(3, 0)[at] * memory),
        )
    };
    let memory = gate(2, state[1]) * state[1] + gate(0, state[1]) * cell.activate(1, gates[3]);
    vec![gate(1, memory) * cell.activations[2](memory), memory]
}

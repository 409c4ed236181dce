//! Finds the layers that an exporter spelt out, at their last node, and records each as one `Tensor`
//! operation. That keeps its fused kernel, its gradient rule and its precision. The nodes before it
//! have been recorded too, and are dropped if nothing else reads them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use tensorweld_ir::{DType, Expr, Tensor};

use crate::call::Call;
use crate::known::Number;
use crate::scope::Scope;
use crate::value::{Value, shape_of};

/// The widest head that attention's kernels hold.
const WIDEST_HEAD: usize = 256;

pub fn recognise(call: &Call) -> Option<Tensor> {
    match call.operator() {
        "Add" => linear(call),
        "Div" | "Mul" => norm(call).or_else(|| activation(call)),
        "Reshape" => group_norm(call),
        "MatMul" => guarded_attention(call),
        _ => None,
    }
}

/// A node's input, and the way to the node that made it.
#[derive(Clone, Copy)]
struct Edge<'a> {
    scope: &'a Scope<'a>,
    name: &'a str,
}

fn edges<'a, const N: usize>(call: &Call<'a>) -> Option<[Edge<'a>; N]> {
    let names: &[String; N] = call.node.input[..].try_into().ok()?;
    Some(names.each_ref().map(|name| Edge { scope: call.scope, name }))
}

impl<'a> Edge<'a> {
    fn value(self) -> Option<&'a Value> {
        self.scope.value(self.name).ok()
    }

    fn tensor(self) -> Option<Tensor> {
        self.value().map(Value::tensor)
    }

    fn call(self, operator: &str) -> Option<Call<'a>> {
        Call::new(self.scope, self.scope.producer(self.name).filter(|node| node.is(operator))?).ok()
    }

    /// The inputs of the node that made it, if that is an `operator` with `N`.
    fn of<const N: usize>(self, operator: &str) -> Option<[Edge<'a>; N]> {
        edges(&self.call(operator)?)
    }

    /// Its value, if that is one float which adds no axes to a tensor with some.
    fn number(self) -> Option<f64> {
        match self.value()?.known().filter(|known| known.shape.len() <= 1)?.only()? {
            Number::Float(value) => Some(value.into()),
            Number::Int(_) => None,
        }
    }

    /// `x`, if this is its mean along the last axis.
    fn averaged(self) -> Option<Edge<'a>> {
        let call = self.call("ReduceMean")?;
        let rank = call.value(0).ok()?.rank();
        let is_last = call.axes_from(1, rank).ok()?? == [rank.checked_sub(1)?];
        (is_last && call.flag("keepdims", true)).then(|| Edge { name: &call.node.input[0], ..self })
    }

    /// `x`, if this is `x * x`.
    fn squared(self) -> Option<Edge<'a>> {
        let power = self.of("Pow").filter(|[_, power]| power.number() == Some(2.0));
        power.or(self.of("Mul").filter(|[a, b]| a.name == b.name)).map(|[x, _]| x)
    }

    /// `x`, if this is `1 / x`.
    fn inverted(self) -> Option<Edge<'a>> {
        let quotient = self.of("Div").filter(|[one, _]| one.number() == Some(1.0));
        quotient.map(|[_, x]| x).or(self.of("Reciprocal").map(|[x]| x))
    }

    /// `x` and the factor, if this is a positive multiple of it. Otherwise itself and one.
    fn scaled(self) -> (Edge<'a>, f64) {
        let product = self.of("Mul").and_then(|pair| either(pair, |x, by| Some((x, by.number()?))));
        let parts =
            product.or_else(|| self.of("Div").and_then(|[x, by]| Some((x, by.number()?.recip()))));
        parts.filter(|&(_, factor)| factor > 0.0 && factor.is_finite()).unwrap_or((self, 1.0))
    }

    /// `x`, if this is it times `factor`, as nearly as f32 can say.
    fn times(self, factor: f64) -> Option<Edge<'a>> {
        let (x, own) = self.scaled();
        ((own / factor - 1.0).abs() < 1e-6).then_some(x)
    }

    fn is_cube_of(self, x: Edge) -> bool {
        let is_product = |own: Edge, other: Edge| {
            (own.name == x.name && other.squared()?.name == x.name).then_some(())
        };
        self.of("Pow")
            .is_some_and(|[base, power]| base.name == x.name && power.number() == Some(3.0))
            || self.of("Mul").and_then(|pair| either(pair, is_product)).is_some()
    }

    /// `x` and the form of GELU, if this is twice its gate: `1 + erf(x / √2)`, or the same by tanh.
    fn gelu_gate(self) -> Option<(Edge<'a>, Activation)> {
        let curve = either(self.of("Add")?, |curve, one| (one.number()? == 1.0).then_some(curve))?;
        if let Some([argument]) = curve.of("Erf") {
            return Some((argument.times(FRAC_1_SQRT_2)?, Tensor::gelu));
        }
        let [argument] = curve.of("Tanh")?;
        let terms = argument.times(FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?.of("Add")?;
        let x = either(terms, |x, cubic| cubic.times(0.044715)?.is_cube_of(x).then_some(x))?;
        Some((x, Tensor::gelu_tanh))
    }
}

type Activation = fn(Tensor) -> Tensor;

/// Matches a commutative operator's operands in either order.
fn either<'a, T>(
    [a, b]: [Edge<'a>; 2],
    matcher: impl Fn(Edge<'a>, Edge<'a>) -> Option<T>,
) -> Option<T> {
    matcher(a, b).or_else(|| matcher(b, a))
}

/// `x * sigmoid(x)`, or GELU's product of `x`, its gate and a half, however that is bracketed.
fn activation(call: &Call) -> Option<Tensor> {
    let gelu = |x: Edge, gate: Edge| {
        let (own, function) = gate.gelu_gate()?;
        Some(function(x.tensor().filter(|_| own.name == x.name)?))
    };
    let result =
        either(edges(call).filter(|_| call.operator() == "Mul")?, |a, b| match b.of("Sigmoid") {
            Some([x]) if x.name == a.name => x.tensor().map(Tensor::silu),
            _ if b.number() == Some(0.5) => either(a.of("Mul")?, gelu),
            _ => a.times(0.5).and_then(|half| gelu(half, b).or_else(|| gelu(b, half))),
        });
    // The numbers have one axis at most, which a result with none would lack.
    result.filter(|own| own.rank() > 0)
}

/// An instance norm of `[batch, groups, rest]`, between reshapes. Apart, those would fix the order in
/// which the image is stored.
fn group_norm(call: &Call) -> Option<Tensor> {
    let [normal, _] = edges(call)?;
    let norm = normal.call("InstanceNormalization")?;
    let [grouped, scale, bias] = edges(&norm)?;
    let [x, _] = grouped.of("Reshape")?;
    let (shape, parts) = (x.value()?.shape(), grouped.value()?.shape());
    let (channels, groups) = (shape.get(1)?.as_const()?, parts.get(1)?.as_const()?);
    if call.sizes(1).ok()? != shape || parts[0] != shape[0] || channels.checked_rem(groups)? != 0 {
        return None;
    }
    let [scale, bias] =
        [scale, bias].map(|own| Some(own.tensor()?.repeat_interleave(channels / groups, 0)));
    Some(x.tensor()?.group_norm(groups as usize, scale, bias, norm.float("epsilon", 1e-5)))
}

/// `x @ weight + bias`. Added apart, an f32 bias would widen a bf16 product.
fn linear(call: &Call) -> Option<Tensor> {
    let [a, b] = edges(call)?;
    let ([x, weight], bias) = a.of("MatMul").zip(Some(b)).or(b.of("MatMul").zip(Some(a)))?;
    let (x, weight, bias) = (x.tensor()?, weight.tensor()?, bias.tensor()?);
    let is_layer = x.rank() > 1 && weight.rank() == 2 && shape_of(bias) == shape_of(weight)[1..];
    // A product with probabilities may have become attention.
    let is_attention = [a, b]
        .iter()
        .any(|side| side.of("MatMul").is_some_and(|[p, _]| p.call("Softmax").is_some()));
    (is_layer && !is_attention).then(|| x.linear(weight.t(), Some(bias)))
}

/// `y / sqrt(mean(y²) + epsilon)`, which is a layer norm if `y` is `x - mean(x)`.
fn norm(call: &Call) -> Option<Tensor> {
    let [y, other] = edges(call)?;
    let root = if call.operator() == "Div" { other } else { other.inverted()? };
    let [sum] = root.of("Sqrt")?;
    let [mean, epsilon] = sum.of("Add")?;
    let (squared, epsilon) = (mean.averaged()?.squared()?, epsilon.number()?);
    // Models widen their input to f32 for the mean alone.
    let widened =
        squared.call("Cast").filter(|cast| cast.dtype("to", DType::Bool) == Ok(DType::F32));
    let source = widened.map_or(squared.name, |cast| &cast.node.input[0]);
    let is_same = y.name == squared.name || (y.name == source && y.value()?.dtype() == DType::F32);
    if !is_same || !y.value()?.dtype().is_float() {
        return None;
    }
    match y.of("Sub").filter(|[x, mean]| mean.averaged().is_some_and(|own| own.name == x.name)) {
        Some([x, _]) => Some(x.tensor()?.layer_norm(None, None, epsilon)),
        None => Some(y.tensor()?.rms_norm(None, epsilon)),
    }
}

/// PyTorch's `scaled_dot_product_attention`: the queries and the keys each take a root of the scale,
/// and `Where(IsNaN(p), 0, p)` may give zeros to a query that sees no key. `Tensor::matmul` itself
/// fuses attention that is written the plain way.
fn guarded_attention(call: &Call) -> Option<Tensor> {
    let [weights, values] = edges(call)?;
    let guard = weights.of("Where").filter(|[test, zero, kept]| {
        zero.number() == Some(0.0) && test.of("IsNaN").is_some_and(|[own]| own.name == kept.name)
    });
    let softmax = guard.map_or(weights, |[_, _, kept]| kept).call("Softmax")?;
    let [scores] = edges(&softmax)?;
    let (products, bias) = scores.of("Add").map_or((scores, None), |[own, bias]| (own, Some(bias)));
    let [(queries, first), (keys, second)] = products.of("MatMul")?.map(Edge::scaled);
    let (q, k, v) = (queries.tensor()?, keys.tensor()?, values.tensor()?);
    let shapes = [q, k, v].map(shape_of);
    let is_narrow =
        |size: Expr| size.as_const().is_some_and(|n| (1..=WIDEST_HEAD as i64).contains(&n));
    let is_fusable = shapes.iter().all(|own| own.len() == 4 && own[..2] == shapes[0][..2])
        && is_narrow(shapes[0][3])
        && is_narrow(shapes[2][3])
        && shapes[1][3] == shapes[2][2]
        && scores.value()?.shape() == products.value()?.shape()
        && softmax.axis(if call.scope.opset < 13 { 1 } else { -1 }, 4) == Ok(3);
    if !is_fusable {
        return None;
    }
    let bias = bias.and_then(Edge::tensor);
    let score = |products: Tensor| {
        let scaled = products * (first * second);
        bias.map_or(scaled, |bias| scaled + bias)
    };
    Some(match guard {
        Some(_) => q.attention_with(k.t(), v, None, 0.0, score),
        None => score(q.matmul(k)).softmax(-1).matmul(v),
    })
}

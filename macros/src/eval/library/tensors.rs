//! The `Tensor` API. A new operation needs one row here, with its signature.

use std::rc::Rc;

use tensorweld_ir::{
    Axes, Buffer, DType, Dim, Grads, Json, Operand, Param, Quantization, Shape, Tensor,
};

use super::callback::Group;
use crate::ast::Name;
use crate::eval::iter::Iter;
use crate::eval::value::Value;
use crate::eval::{Evaluator, Exit, Flow, fail};

table!(TENSOR for Tensor, |evaluator, x| {
    dtype() => inspect(x, Tensor::dtype)?;
    rank() => inspect(x, Tensor::rank)?;
    shape() => inspect(x, Tensor::shape)?;
    size(axis: i64) => inspect(x, |x| x.size(axis))?;
    backward() => inspect(x, Tensor::backward)?;
    detach();
    all_reduce();
    tap(name: Name) => x.tap(&name);
    with_gradient(operands: Group, rule: Value) => evaluator.calling_back(|back| {
        x.with_gradient(operands, |gradient| back.call(&rule, vec![gradient.into()]))
    })?;
    to_dtype(dtype: DType);
    zeros_like();
    ones_like();

    abs();
    ceil();
    clamp(low: Operand, high: Operand);
    cos();
    erf();
    exp();
    floor();
    floor_divide(other: Operand);
    fmod(other: Operand);
    log();
    log1p();
    maximum(other: Operand);
    minimum(other: Operand);
    pow(exponent: Operand);
    reciprocal();
    round();
    rsqrt();
    sign();
    sin();
    sqrt();
    square();
    trunc();
    trunc_divide(other: Operand);
    acos();
    asin();
    atan();
    atan2(other: Tensor);
    clamp_max(high: Operand);
    clamp_min(low: Operand);
    cosh();
    exp2();
    expm1();
    lerp(end: Tensor, weight: Operand);
    log10();
    log2();
    logaddexp(other: Tensor);
    nan_to_num(nan: f64);
    sinh();
    tan();

    eq(other: Operand);
    ne(other: Operand);
    lt(other: Operand);
    le(other: Operand);
    gt(other: Operand);
    ge(other: Operand);
    isfinite();
    isinf();
    isnan();
    masked_fill(mask: Tensor, value: Operand);
    where_cond(if_true: Operand, if_false: Operand);

    dropout(p: f64);
    elu(alpha: f64);
    glu(axis: i64);
    hardsigmoid();
    hardswish();
    mish();
    gelu();
    gelu_tanh();
    leaky_relu(slope: f64);
    logsigmoid();
    relu();
    sigmoid();
    silu();
    softplus();
    tanh();

    amax(axes: Axes);
    amax_keepdim(axes: Axes);
    amin(axes: Axes);
    amin_keepdim(axes: Axes);
    argmax(axis: i64);
    argmin(axis: i64);
    logsumexp(axes: Axes);
    logsumexp_keepdim(axes: Axes);
    mean(axes: Axes);
    mean_all();
    mean_keepdim(axes: Axes);
    std(axes: Axes, correction: i64);
    sum(axes: Axes);
    sum_all();
    sum_keepdim(axes: Axes);
    var(axes: Axes, correction: i64);
    all(axes: Axes);
    all_keepdim(axes: Axes);
    any(axes: Axes);
    any_keepdim(axes: Axes);
    norm(axes: Axes);
    norm_keepdim(axes: Axes);
    max(axis: i64);
    min(axis: i64);
    prod(axis: i64);
    cumprod(axis: i64);
    cumsum(axis: i64);
    logcumsumexp(axis: i64);
    argsort(axis: i64, descending: bool);
    sort(axis: i64, descending: bool);
    topk(count: usize, axis: i64);
    checked_lengths(longest: Dim);
    routes(count: usize);
    moved_rows(sources: Tensor, places: Tensor);
    routed_matmul(matrices: Tensor, owners: Tensor);
    searchsorted(values: Tensor, right: bool);
    sample(temperature: Operand);
    keep_top_k(count: Operand);
    keep_top_p(mass: Operand, temperature: Operand);

    chunk(count: usize, axis: i64) => evaluator.spend(count).map(|()| x.chunk(count, axis))?;
    expand(shape: Shape);
    flatten(first: i64, last: i64);
    flip(axes: Axes);
    narrow(axis: i64, start: Dim, length: Dim);
    pad(axis: i64, before: Dim, after: Dim, value: Operand);
    pad_reflect(axis: i64, before: usize, after: usize);
    permute(order: Axes);
    repeat(counts: Shape);
    repeat_interleave(count: Dim, axis: i64);
    reshape(shape: Shape);
    select(axis: i64, index: Dim);
    split(sizes: Shape, axis: i64);
    squeeze(axis: i64);
    t();
    transpose(first: i64, second: i64);
    tril(diagonal: i64);
    triu(diagonal: i64);
    unflatten(axis: i64, sizes: Shape);
    unsqueeze(axis: i64);
    movedim(from: i64, to: i64);
    roll(shift: i64, axis: i64);
    slice(axis: i64, start: Dim, end: Dim, step: usize);
    unfold(axis: i64, size: usize, step: usize);

    embedding(ids: Tensor);
    gather(axis: i64, index: Tensor);
    index_select(axis: i64, index: Tensor);
    scatter_add(axis: i64, index: Tensor, source: Tensor);
    scatter_max(axis: i64, index: Tensor, source: Tensor);
    scatter_mean(axis: i64, index: Tensor, source: Tensor);
    bincount(bins: Dim);
    scatter(axis: i64, index: Tensor, source: Operand);
    index_add(axis: i64, index: Tensor, source: Tensor);
    narrow_at(axis: i64, start: Tensor, length: Dim);
    write_at(axis: i64, start: Tensor, values: Tensor);
    write_paged(pages: Tensor, start: Tensor, values: Tensor);
    one_hot(classes: Dim);

    linear(weight: Tensor, bias: Option<Tensor>);
    matmul(other: Tensor);
    attention(keys: Tensor, values: Tensor);
    attention_with(keys: Tensor, values: Tensor, sinks: Option<Tensor>, dropout: f64, score: Value) => evaluator.calling_back(|back| {
        x.attention_with(keys, values, sinks, dropout, |products| back.call_for_tensor(&score, products))
    })?;
    paged_attention(keys: Tensor, values: Tensor, pages: Tensor, start: Tensor, sinks: Option<Tensor>, score: Value) => evaluator.calling_back(|back| {
        x.paged_attention(keys, values, pages, start, sinks, |products| back.call_for_tensor(&score, products))
    })?;
    causal_attention(keys: Tensor, values: Tensor);
    masked_attention(keys: Tensor, values: Tensor, keep: Tensor);
    biased_attention(keys: Tensor, values: Tensor, bias: Tensor);
    sliding_attention(keys: Tensor, values: Tensor, window: usize);
    cached_attention(keys: Tensor, values: Tensor, start: Tensor);
    linear_attention(keys: Tensor, values: Tensor, log_decays: Tensor, rates: Option<Tensor>, state: Option<Tensor>);
    causal_conv1d(taps: Tensor);
    stft(size: usize, hop: usize, window: Option<Tensor>, center: bool);
    conv1d(weight: Tensor, bias: Option<Tensor>, stride: usize, padding: usize, dilation: usize, groups: usize);
    conv2d(weight: Tensor, bias: Option<Tensor>, stride: Shape, padding: Shape, dilation: Shape, groups: usize);
    conv3d(weight: Tensor, bias: Option<Tensor>, stride: Shape, padding: Shape, dilation: Shape, groups: usize);
    conv_transpose1d(weight: Tensor, bias: Option<Tensor>, stride: usize, padding: usize, extra: usize, groups: usize);
    conv_transpose2d(weight: Tensor, bias: Option<Tensor>, stride: Shape, padding: Shape, extra: Shape, groups: usize);
    max_pool1d(size: usize, stride: usize, padding: usize);
    avg_pool1d(size: usize, stride: usize, padding: usize);
    max_pool2d(size: Shape, stride: Shape, padding: Shape);
    avg_pool2d(size: Shape, stride: Shape, padding: Shape);
    max_pool2d_with(size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool);
    avg_pool2d_with(size: Shape, stride: Shape, padding: Shape, ceil_mode: bool, count_padding: bool);
    adaptive_avg_pool2d(size: Shape);
    upsample_nearest2d(size: Shape);
    upsample_bilinear2d(size: Shape, align_corners: bool);

    layer_norm(weight: Option<Tensor>, bias: Option<Tensor>, eps: f64);
    log_softmax(axis: i64);
    rms_norm(weight: Option<Tensor>, eps: f64);
    softmax(axis: i64);
    group_norm(groups: usize, weight: Option<Tensor>, bias: Option<Tensor>, eps: f64);
    batch_norm(mean: Tensor, variance: Tensor, weight: Option<Tensor>, bias: Option<Tensor>, eps: f64);
    normalize(axis: i64);
    cosine_similarity(other: Tensor, axis: i64);

    cross_entropy(labels: Tensor);
    cross_entropy_per_item(labels: Tensor);
    l1_loss(target: Tensor);
    mse_loss(target: Tensor);
    cross_entropy_with(labels: Tensor, weight: Option<Tensor>, smoothing: f64);
    nll_loss(labels: Tensor);
    binary_cross_entropy_with_logits(target: Tensor);
    binary_cross_entropy_with_logits_per_item(target: Tensor);
    kl_div(target: Tensor);
    huber_loss(target: Tensor, delta: f64);
});

table!(NEW_TENSOR in Tensor, |evaluator| {
    arange(length: Dim);
    full(shape: Shape, value: Operand);
    ones(shape: Shape);
    rand(shape: Shape);
    randn(shape: Shape);
    zeros(shape: Shape);
    eye(size: Dim);
    from_values(values: Iter) => Tensor::from_values(evaluator.gather::<Operand>(&values)?);
    linspace(start: f64, end: f64, count: Dim);
    randint(low: i64, high: i64, shape: Shape);
    einsum(equation: Name, operands: Iter) => Tensor::einsum(&equation, evaluator.gather::<Tensor>(&operands)?);
    cat(parts: Iter, axis: i64) => Tensor::cat(evaluator.gather::<Tensor>(&parts)?, axis);
    stack(parts: Iter, axis: i64) => Tensor::stack(evaluator.gather::<Tensor>(&parts)?, axis);
});

table!(FREE in Tensor, |evaluator| {
    grad(of: Tensor, wrt: Group) => tensorweld_ir::grad(of, wrt);
    scan(carry: Group, xs: Group, body: Value) => evaluator.calling_back(|back| {
        tensorweld_ir::scan(carry, xs, |carry, x| back.call_for_pair(&body, vec![carry.into(), x.into()]))
    })?;
    checkpoint(inputs: Group, block: Value) => evaluator.calling_back(|back| {
        tensorweld_ir::checkpoint(inputs, |inputs| back.call(&block, vec![inputs.into()]))
    })?;
    cuda_kernel(source: Name, grid: (Dim, usize), sizes: Shape, inputs: Group, fallback: Value) => evaluator.calling_back(|back| {
        tensorweld_ir::cuda_kernel(&source, grid, sizes, inputs, |inputs| back.call(&fallback, vec![inputs.into()]))
    })?;
    is_training() => tensorweld_ir::is_training();
});

table!(NEW_PARAM in Param, |evaluator| {
    new(value: Tensor) => inspect(value, Param::new)?;
});

table!(PARAM for Param, |evaluator, param| {
    dtype();
    freeze();
    get();
    is_frozen();
    quantize(quantization: Quantization);
    set(value: Tensor);
    shape();
    to_dtype(dtype: DType);
});

table!(NEW_BUFFER in Buffer, |evaluator| {
    new(value: Tensor) => inspect(value, Buffer::new)?;
    optional(shape: Shape, dtype: DType);
});

table!(BUFFER for Buffer, |evaluator, buffer| {
    dtype();
    get();
    set(value: Tensor);
    shape();
    to_dtype(dtype: DType);
});

table!(NEW_GRADS in Grads, |evaluator| {
    default();
    from_iter(pairs: Iter) => Grads::from_iter(evaluator.gather::<(Param, Tensor)>(&pairs)?);
    summed(sums: Iter) => Grads::summed(evaluator.gather::<((Param, Tensor), Tensor)>(&sums)?);
});

table!(GRADS for Rc<Grads>, |evaluator, grads| {
    all_reduce();
    clip_norm(max: Operand);
    get(param: Param) => Grads::get(&grads, param);
    into_iter() => pairs(&grads);
    norm();
    only(params: Iter) => grads.only(evaluator.gather::<Param>(&params)?);
    when(param: Param, is_present: bool, action: Value) => evaluator.calling_back(|back| {
        grads.when(param, is_present, || back.run(&action))
    })?;
});

table!(NEW_DIM in Dim, |evaluator| {
    from(size: Dim) => size;
    up_to(max: usize);
});

table!(DIM for Dim, |evaluator, size| {
    bound();
    known();
    max(other: Dim);
    min(other: Dim);
});

table!(DTYPE for DType, |evaluator, dtype| {
    is_float();
    size();
});

table!(NEW_JSON in Json, |evaluator| {
    parse(text: Name) => soundly(|| Json::parse(&text))?;
});

table!(JSON for Rc<Json>, |evaluator, json| {
    get(key: Name) => Json::get(&json, &key);
    at(key: Name) => soundly(|| json.at(&key))?;
    keys() => soundly(|| json.keys())?;
    items() => soundly(|| json.items())?;
    usize() => soundly(|| json.usize())?;
    f64() => soundly(|| json.f64())?;
    bool() => soundly(|| json.bool())?;
    string() => soundly(|| json.string())?;
});

// What `#[model]` derives for every struct; it mirrors the `State` trait.
table!(STATE for Value, |evaluator, value| {
    params() => {
        let mut seen = std::collections::HashSet::new();
        let params = evaluator.state_in(&value)?.into_iter().filter_map(|(_, state)| state.get().ok());
        params.filter(|param: &Param| !param.is_frozen() && seen.insert(*param)).collect::<Vec<_>>()
    };
    freeze() => for (_, state) in evaluator.state_in(&value)? {
        if let Value::Param(param) = state {
            param.freeze();
        }
    };
    quantize(quantization: Quantization) => for (_, state) in evaluator.state_in(&value)? {
        if let Value::Param(param) = state {
            param.quantize_if_matrix(quantization);
        }
    };
    to_dtype(dtype: DType) => for (_, state) in evaluator.state_in(&value)? {
        match state {
            Value::Param(param) => _ = param.to_dtype(dtype),
            buffer => _ = buffer.get::<Buffer>()?.to_dtype(dtype),
        }
    };
});

impl Evaluator<'_> {
    /// Drains an argument, whose closures may move the recorder's site.
    pub(super) fn gather<T: super::convert::FromValue>(&mut self, items: &Iter) -> Flow<Vec<T>> {
        let items = items.collect(self)?;
        self.stamp();
        Value::list(items).get()
    }
}

/// Asks for something that cannot be poisoned. After a mistake the answer would be made up, and
/// lead to false errors, so evaluation stops instead.
fn inspect<T>(tensor: Tensor, ask: impl FnOnce(Tensor) -> T) -> Flow<T> {
    if tensor.is_poisoned() { Err(Exit::Reported) } else { soundly(|| ask(tensor)) }
}

fn soundly<T>(ask: impl FnOnce() -> T) -> Flow<T> {
    let mistakes = tensorweld_ir::record::mistakes();
    let answer = ask();
    if tensorweld_ir::record::mistakes() > mistakes { Err(Exit::Reported) } else { Ok(answer) }
}

pub(super) fn pairs(grads: &Grads) -> Iter {
    Iter::over(grads.clone().into_iter().map(Value::from))
}

pub(super) fn dtype(name: &str) -> Option<Value> {
    use DType::*;
    let all = [F32, BF16, F16, I64, I32, I8, U8, Bool];
    all.into_iter().find(|dtype| format!("{dtype:?}") == name).map(Value::DType)
}

/// Holds a tensor to a declared `Tensor![..]`.
pub fn check_tensor(tensor: Tensor, dtype: DType, shape: &[Dim]) -> Flow<()> {
    if tensor.is_poisoned() {
        return Ok(());
    }
    let found = inspect(tensor, |tensor| (tensor.dtype(), tensor.shape()))?;
    if found.0 != dtype || found.1 != shape {
        fail!("expected a tensor of {dtype} {shape:?}, found {} {:?}", found.0, found.1);
    }
    Ok(())
}

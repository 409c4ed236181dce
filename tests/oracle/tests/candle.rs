//! A second opinion on values and gradients, from candle, at sizes that reach the tiled kernels;
//! and other crates' tensors as arguments and results.

use candle_core::{D, Device, Result, Tensor, Var};
use tensorweld::model;
use tensorweld_tests::{Backend, assert_close};

#[model]
mod ours {
    use tensorweld::prelude::*;

    const B: Dim = Dim::up_to(8);
    const T: Dim = Dim::up_to(200);

    /// A transformer block with a tied output layer.
    #[forward]
    fn block(
        ids: Tensor![i64; B, T],
        table: Tensor![f32; 101, 64],
        qkv: Tensor![f32; 192, 64],
    ) -> (Tensor, Tensor, Tensor) {
        let x = table.embedding(ids);
        let parts = x.rms_norm(None, 1e-5).linear(qkv, None).chunk(3, -1);
        let [q, k, v] = [0, 1, 2].map(|at| parts[at].unflatten(-1, (2, 32)).transpose(1, 2));
        let y = (x + q.causal_attention(k, v).transpose(1, 2).flatten(2, 3)).gelu_tanh();
        let loss = y.linear(table, None).flatten(0, 1).cross_entropy(ids.flip(1).flatten(0, 1));
        let (first, second) = grad(loss, (table, qkv));
        (loss, first, second)
    }

    #[forward]
    fn convolution(
        x: Tensor![f32; B, 5, 17, 17],
        w: Tensor![f32; 12, 5, 3, 3],
    ) -> (Tensor, Tensor, Tensor) {
        let y = x.conv2d(w, None, 2, 1, 1, 1).silu().narrow(2, 0, 8).narrow(3, 1, 8);
        let loss = y.avg_pool2d(2, 2, 0).square().mean_all();
        let (first, second) = grad(loss, (x, w));
        (loss, first, second)
    }
}

fn variable(shape: &[usize], scale: f32) -> Result<(Var, Vec<f32>)> {
    let values: Vec<f32> = (0..shape.iter().product())
        .map(|at: usize| ((at * at % 1009) as f32).sin() * scale)
        .collect();
    Ok((Var::from_vec(values.clone(), shape, &Device::Cpu)?, values))
}

type Results = (tensorweld::Array<f32>, tensorweld::Array<f32>, tensorweld::Array<f32>);

fn compare((loss, first, second): Results, theirs: Tensor, wrt: [&Var; 2]) -> Result<()> {
    assert_close("the loss", &[loss.item().unwrap()], &[theirs.to_scalar()?], 1e-5);
    let gradients = theirs.backward()?;
    for (ours, variable) in [first, second].into_iter().zip(wrt) {
        let wanted = gradients.get(variable).unwrap().flatten_all()?.to_vec1()?;
        assert_close("a gradient", &ours.to_vec().unwrap(), &wanted, 1e-4);
    }
    Ok(())
}

fn log_softmax(x: &Tensor) -> Result<Tensor> {
    let shifted = x.broadcast_sub(&x.max_keepdim(D::Minus1)?.detach())?;
    shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(D::Minus1)?.log()?)
}

fn block(backend: Backend) -> Result<()> {
    let (batch, length) = (3, 71);
    let ids: Vec<u32> = (0..batch * length).map(|at| (at * 37 % 101) as u32).collect();
    let ((table, table_values), (qkv, qkv_values)) =
        (variable(&[101, 64], 0.5)?, variable(&[192, 64], 0.2)?);
    let ours = backend.build(ours::Model::builder()).block(
        (&ids, [batch, length]),
        table_values,
        qkv_values,
    );

    let labels: Vec<u32> = ids.chunks(length).flat_map(|row| row.iter().rev().copied()).collect();
    let x = table.embedding(&Tensor::new(ids, &Device::Cpu)?)?;
    let normed = x.broadcast_div(&(x.sqr()?.mean_keepdim(1)? + 1e-5)?.sqrt()?)?;
    let parts =
        normed.matmul(&qkv.t()?)?.reshape((batch, length, 3, 2, 32))?.permute((2, 0, 3, 1, 4))?;
    let part = |at| parts.get(at)?.contiguous();
    let hidden = ((Tensor::tril2(length, candle_core::DType::F32, &Device::Cpu)? - 1.0)? * 1e4)?;
    let scores = (part(0)?.matmul(&part(1)?.t()?)? / 32_f64.sqrt())?.broadcast_add(&hidden)?;
    let mixed =
        log_softmax(&scores)?.exp()?.matmul(&part(2)?)?.transpose(1, 2)?.reshape(x.shape())?;
    let logits = (x + mixed)?.gelu()?.matmul(&table.t()?)?;
    let chosen =
        log_softmax(&logits)?.gather(&Tensor::new(labels, &Device::Cpu)?.unsqueeze(1)?, 1)?;
    compare(ours.unwrap(), chosen.mean_all()?.neg()?, [&table, &qkv])
}

fn convolution(backend: Backend) -> Result<()> {
    let ((x, x_values), (w, w_values)) =
        (variable(&[3, 5, 17, 17], 1.0)?, variable(&[12, 5, 3, 3], 0.3)?);
    let ours = backend.build(ours::Model::builder()).convolution(x_values, w_values);
    let y = x.conv2d(&w, 1, 2, 1, 1)?.silu()?.narrow(2, 0, 8)?.narrow(3, 1, 8)?;
    compare(ours.unwrap(), y.avg_pool2d(2)?.sqr()?.mean_all()?, [&x, &w])
}

fn agree(backend: Backend) {
    block(backend).and_then(|()| convolution(backend)).unwrap();
}

#[test]
fn cpu() {
    agree(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu() {
    agree(Backend::Gpu);
}

#[model]
mod shift {
    use tensorweld::prelude::*;

    const B: Dim = Dim::up_to(8);

    #[forward]
    fn rows(x: Tensor![f32; B, 3], by: Tensor![i64; B]) -> Tensor {
        x + by.unsqueeze(1)
    }
}

#[test]
fn candle_tensors_go_in_and_come_out() -> Result<()> {
    let mut model = Backend::Cpu.build(shift::Model::builder());
    let x = Tensor::new(&[[1_f32, 2.0], [3.0, 4.0], [5.0, 6.0]], &Device::Cpu)?.t()?;
    let by = Tensor::new(&[10_u32, 20], &Device::Cpu)?;
    let result = Tensor::try_from(&model.rows(&x, &by).unwrap()).unwrap();
    assert_eq!(result.to_vec2::<f32>()?, [[11.0, 13.0, 15.0], [22.0, 24.0, 26.0]]);
    let error = model.rows(&x.to_dtype(candle_core::DType::F64)?, &by).unwrap_err().to_string();
    assert!(error.contains("F64"), "{error}");
    Ok(())
}

#[test]
fn ndarray_arrays_go_in_and_come_out() {
    let mut model = Backend::Cpu.build(shift::Model::builder());
    let x = ndarray::arr2(&[[1_f32, 2.0], [3.0, 4.0], [5.0, 6.0]]);
    let result = model.rows(&x.t(), &ndarray::arr1(&[10_i64, 20])).unwrap();
    let wanted = ndarray::arr2(&[[11.0, 13.0, 15.0], [22.0, 24.0, 26.0]]);
    assert_eq!(ndarray::Array2::try_from(&result).unwrap(), wanted);
    assert!(ndarray::Array1::try_from(&result).is_err());
    assert!(model.rows(&x, [1_i64, 2]).is_err());
}

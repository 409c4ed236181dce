#[tensorweld::model]
mod net {
    use tensorweld::prelude::*;

    const B: Dim = Dim::up_to(32);

    #[forward]
    fn types(x: Tensor![f32; B, 4], ids: Tensor![i64; B]) {
        let _ = x.cross_entropy(x.select(1, 0));
        let _ = x.unsqueeze(1).cross_entropy(ids);
        let _ = ids.matmul(ids);
        let _ = x.where_cond(1.0, 0.0);
        let _ = x & x;
        let _ = x.gt(0) + x.lt(0);
        let _ = x.dropout(1.5);
    }

    #[forward]
    fn layers(image: Tensor![f32; B, 3, 8, 8], weight: Tensor![f32; 4, 2, 3, 3]) {
        let _ = image.conv2d(weight, None, 1, 0, 1, 1);
        let _ = image.max_pool2d(9, 1, 0);
        let _ = image.avg_pool2d(2, 0, 0);
        let _ = image.attention(weight, weight);
        let _ = image.layer_norm(Some(Tensor::ones(3)), None, 1e-5);
        let _ = Tensor::einsum("bchw,ochw->bo", [image, weight]);
    }

    #[forward]
    fn gradients(x: Tensor![f32; B, 4], ids: Tensor![i64; B]) {
        let _ = grad(x, x);
        let _ = grad(x.sum_all(), ids);
        let _ = x.round().with_gradient(x, |gradient| gradient.sum(0));
    }

    #[forward]
    fn loops(x: Tensor![f32; B, 4]) {
        let _ = scan(Tensor::zeros(1), x, |sum, row| (sum + row, ()));
        let _ = scan((), (x, x.t()), |(), (a, _)| ((), a));
        let _ = cuda_kernel("", (B, 2048), (), x, Tensor::exp);
        let _ = cuda_kernel("", (B, 32), (), x.exp(), |y| x + y);
    }

    #[forward]
    fn empty(x: Tensor![f32; 4, 0]) {
        let _ = x.amax(1);
    }

    #[forward]
    fn taps(x: Tensor![f32; 4]) {
        let _ = checkpoint(x, |x| x.tap("inside"));
        let _ = x.with_gradient(x, |gradient| gradient.tap("rule"));
    }
}

fn main() {}

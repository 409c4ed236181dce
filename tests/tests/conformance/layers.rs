//! Products, norms, losses, attention, convolution and pooling.

cases! {
    use tensorweld::nn::Rope;

    same_shaped_temporaries(a: f32[6, 6], b: f32[6, 6]) -> [6, 6] for a, b
        => { let (p, q) = (a.matmul(b), b.matmul(a)); (p * q + p).matmul(q) - p };
    matmul_odd(a: f32[33, 67], b: f32[67, 17]) -> [33, 17] for a, b => a.matmul(b);
    matmul_transposed(a: f32[7, 5], b: f32[3, 7]) -> [5, 3] for a, b => a.t().matmul(b.t());
    matmul_batched(a: f32[3, 5, 7], b: f32[3, 2, 7]) -> [3, 5, 2] for a, b
        => a.matmul(b.transpose(1, 2));
    matmul_broadcast(a: f32[2, 1, 3, 5], b: f32[4, 5, 2]) -> [2, 4, 3, 2] for a, b => a.matmul(b);
    matmul_expanded_batch(a: f32[1, 3, 4], b: f32[5, 4, 6]) -> [5, 3, 6] for a, b
        => a.expand((5, 3, 4)).matmul(b);
    matmul_empty_inner(a: f32[3, 0], b: f32[0, 4], c: f32[4]) -> [3, 4] for a, b, c
        => a.matmul(b) + c;
    linear_bias_gelu(x: f32[2, 5, 13], w: f32[9, 13], b: f32[9]) -> [2, 5, 9] for x, w, b
        => x.linear(w, Some(b)).gelu();
    bf16_matmul_long_inner(a: bf16[3, 1030], b: bf16[1030, 2]) => a.matmul(b);
    matmul_65792_batches(a: f32[257, 1, 6], b: f32[256, 6], c: f32[257, 1, 3], d: f32[256, 3]) -> [257, 2] for a, d
        => (a + b).reshape((-1, 2, 3)).matmul((c * d).reshape((-1, 3, 1))).reshape((257, 256, 2)).mean(1);
    einsum_products(a: f32[2, 3, 4], b: f32[4, 5], c: f32[3, 2, 5]) -> [2, 3, 2, 3] for a, b, c
        => Tensor::einsum("bij,jk,...k->b...i", [a, b, c]);
    einsum_diagonal_implicit(a: f32[3, 3, 2], b: f32[4]) -> [2, 4] for a, b
        => Tensor::einsum("iij,k", [a, b]);
    tied_embedding(i: i64[9], w: f32[7, 4]) -> [9, 7] for w => w.embedding(i).tanh().matmul(w.t());
    softmax_long_rows(x: f32[2, 1027]) -> [2, 1027] for x => x.softmax(-1) * 1000;
    log_softmax_middle_axis(x: f32[2, 7, 3]) -> [2, 7, 3] for x => x.log_softmax(1);
    softmax_extremes(x: f32[3, 3]) -> [2, 3, 3] for x => stack([x.softmax(1), x.log_softmax(1)]);
    softmax_masked_prefix(x: f32[3, 70], n: i64[3, 1]) -> [3, 70] for x
        => x.masked_fill(Tensor::arange(70).lt(n), f64::NEG_INFINITY).softmax(1);
    softmax_fully_masked_row(x: f32[3, 4], m: bool[3, 4]) -> [3, 4] for x
        => x.masked_fill(m, f64::NEG_INFINITY).softmax(1);
    bf16_softmax_long_row(x: bf16[2050]) => x.softmax(0) * 2048;
    layer_norm(x: f32[2, 3, 37], w: f32[37], b: f32[37]) -> [2, 3, 37] for x, w, b
        => x.layer_norm(Some(w), Some(b), 1e-5);
    layer_norm_large_mean(x: f32[5, 24]) -> [5, 24] for x => x.layer_norm(None, None, 1e-5);
    layer_norm_constant_row(x: f32[3, 4]) -> [3, 4] for x => x.layer_norm(None, None, 1e-3);
    rms_norm(x: f32[2, 4, 19], w: f32[19]) -> [2, 4, 19] for x, w => x.rms_norm(Some(w), 1e-3);
    bf16_rms_norm(x: bf16[2, 1030], w: bf16[1030]) -> [2, 1030] for x => x.rms_norm(Some(w), 1e-6);
    group_norm(x: f32[2, 6, 3, 5], w: f32[6], b: f32[6]) -> [2, 6, 3, 5] for x, w, b
        => x.group_norm(2, Some(w), Some(b), 1e-5);
    batch_norm_train(x: f32[4, 3, 3, 5], w: f32[3], b: f32[3]) -> [4, 3, 3, 5] for x, w, b
        => x.batch_norm(x.mean([0, 2, 3]), x.var([0, 2, 3], 0), Some(w), Some(b), 1e-5);
    batch_norm_eval(x: f32[2, 3, 5], m: f32[3], v: f32[3], w: f32[3], b: f32[3]) -> [2, 3, 5] for x, w, b
        => x.batch_norm(m, v, Some(w), Some(b), 1e-5);
    cross_entropy_extremes(x: f32[4, 3], t: i64[4]) -> [4] for x => x.cross_entropy_per_item(t);
    cross_entropy_ignore_index(x: f32[6, 11], t: i64[6]) -> [] for x => x.cross_entropy(t);
    cross_entropy_all_ignored(x: f32[3, 4], t: i64[3]) -> [] for x => x.cross_entropy(t);
    cross_entropy_smoothed_weighted(x: f32[7, 5], t: i64[7], w: f32[5]) -> [] for x
        => x.cross_entropy_with(t, Some(w), 0.1);
    bce_with_logits_extremes(x: f32[8], t: f32[8]) -> [8] for x
        => x.binary_cross_entropy_with_logits_per_item(t);
    regression_losses(a: f32[5, 7], b: f32[5, 7]) -> [3] for a, b
        => stack([a.mse_loss(b), a.l1_loss(b), a.huber_loss(b, 0.7)]);
    more_losses(x: f32[3, 2], t: i64[3], p: f32[3, 2]) -> [3] for x
        => stack([x.nll_loss(t), x.kl_div(p), x.binary_cross_entropy_with_logits(p)]);
    attention_cross_odd(q: f32[2, 2, 5, 6], k: f32[2, 2, 11, 6], v: f32[2, 2, 11, 3]) -> [2, 2, 5, 3] for q, k, v
        => q.attention(k, v);
    attention_causal_long(q: f32[1, 2, 67, 8], k: f32[1, 2, 67, 8], v: f32[1, 2, 67, 8]) -> [1, 2, 67, 8] for q, k, v
        => q.causal_attention(k, v);
    attention_key_padding(q: f32[2, 2, 5, 4], k: f32[2, 2, 5, 4], v: f32[2, 2, 5, 4], keep: bool[2, 5]) -> [2, 2, 5, 4] for q, k, v
        => q.masked_attention(k, v, keep.reshape((2, 1, 1, 5)));
    attention_fully_masked_row(q: f32[1, 2, 3, 4], k: f32[1, 2, 4, 4], v: f32[1, 2, 4, 4], keep: bool[3, 4]) -> [1, 2, 3, 4] for q, k, v
        => q.masked_attention(k, v, keep);
    attention_grouped_query(q: f32[2, 6, 7, 4], k: f32[2, 2, 7, 4], v: f32[2, 2, 7, 4]) -> [2, 6, 7, 4] for q, k, v
        => q.causal_attention(k, v);
    bf16_attention(q: bf16[1, 2, 19, 16], k: bf16[1, 2, 19, 16], v: bf16[1, 2, 19, 16]) -> [1, 2, 19, 16] for q, k, v
        => q.causal_attention(k, v);
    attention_bias(q: f32[1, 4, 6, 8], k: f32[1, 2, 6, 8], v: f32[1, 2, 6, 8], b: f32[4, 1, 6]) -> [1, 4, 6, 8] for q, k, v, b
        => q.biased_attention(k, v, b);
    attention_window(q: f32[1, 4, 6, 8], k: f32[1, 2, 6, 8], v: f32[1, 2, 6, 8]) -> [1, 4, 6, 8] for q, k, v
        => q.sliding_attention(k, v, 3);
    attention_cached(q: f32[1, 4, 6, 8], k: f32[1, 2, 6, 8], v: f32[1, 2, 6, 8], p: i64[]) -> [1, 4, 2, 8] for q, k, v
        => q.narrow(2, 0, 2).cached_attention(k, v, p);
    rope_halves(x: f32[2, 3, 5, 8], p: i64[5], f: f32[4]) -> [2, 3, 5, 8] for x
        => Rope::new(p, f).forward(x);
    rope_interleaved(x: f32[2, 7, 6], t: f32[7, 3]) -> [2, 7, 6] for x
        => { let mut rope = Rope::new(t, t.select(0, 0)); (rope.cos, rope.sin) = (t.cos(), t.sin()); rope.interleaved(x) };
    conv1d_strided_dilated(x: f32[2, 3, 14], w: f32[4, 3, 3], b: f32[4]) -> [2, 4, 7] for x, w, b
        => x.conv1d(w, Some(b), 2, 3, 3, 1);
    conv1d_causal_depthwise(x: f32[2, 5, 11], w: f32[5, 1, 4], b: f32[5]) -> [2, 5, 11] for x, w, b
        => x.pad(2, 3, 0, 0).conv1d(w, Some(b), 1, 0, 1, 5);
    causal_conv1d_sequence(x: f32[2, 7, 5], w: f32[3, 5]) -> [2, 7, 5] for x, w
        => x.causal_conv1d(w);
    stft_centered(x: f32[2, 31], w: f32[12]) -> [2, 7, 7, 2] for x, w
        => { let (real, imaginary) = x.stft(12, 5, Some(w), true); Tensor::stack([real, imaginary], -1) };
    stft_odd_short_window(x: f32[16], w: f32[4]) -> [4, 5, 2] for x, w
        => { let (real, imaginary) = x.stft(7, 2, Some(w), false); Tensor::stack([real, imaginary], -1) };
    conv2d_padded(x: f32[2, 3, 5, 7], w: f32[4, 3, 3, 3], b: f32[4]) -> [2, 4, 5, 7] for x, w, b
        => x.conv2d(w, Some(b), 1, 1, 1, 1);
    conv2d_stride_leftover(x: f32[2, 2, 8, 10], w: f32[3, 2, 3, 2]) -> [2, 3, 3, 3] for x, w
        => x.conv2d(w, None, (2, 3), 0, 1, 1);
    conv2d_dilated(x: f32[1, 2, 6, 9], w: f32[3, 2, 3, 2]) -> [1, 3, 6, 6] for x, w
        => x.conv2d(w, None, 1, (2, 0), (2, 3), 1);
    conv2d_groups(x: f32[2, 4, 4, 5], w: f32[6, 2, 3, 3], b: f32[6]) -> [2, 6, 4, 5] for x, w, b
        => x.conv2d(w, Some(b), 1, 1, 1, 2);
    conv3d_strided(x: f32[2, 4, 5, 6, 7], w: f32[6, 2, 2, 3, 2], b: f32[6]) -> [2, 6, 5, 3, 2] for x, w, b
        => x.conv3d(w, Some(b), (1, 2, 3), (1, 1, 0), (2, 1, 1), 2);
    conv3d_depthwise(x: f32[2, 3, 5, 4, 6], w: f32[3, 1, 3, 3, 3]) -> [2, 3, 3, 2, 3] for x, w
        => x.conv3d(w, None, 2, 1, 1, 3);
    pad_reflect(x: f32[2, 3, 5]) -> [2, 4, 11] for x => x.pad_reflect(-1, 2, 4).pad_reflect(1, 0, 1);
    conv2d_depthwise(x: f32[2, 3, 6, 7], w: f32[3, 1, 3, 2], b: f32[3]) -> [2, 3, 3, 4] for x, w, b
        => x.conv2d(w, Some(b), 2, 1, 1, 3);
    conv_transpose1d(x: f32[2, 3, 5], w: f32[3, 2, 2]) -> [2, 2, 11] for x, w
        => x.conv_transpose1d(w, None, 3, 2, 1, 1);
    conv_transpose2d_groups(x: f32[1, 4, 3, 4], w: f32[4, 3, 3, 3], b: f32[6]) -> [1, 6, 6, 4] for x, w, b
        => x.conv_transpose2d(w, Some(b), (2, 1), 1, (1, 0), 2);
    max_pool2d_overlap_negative(x: f32[2, 2, 7, 6]) -> [2, 2, 4, 3] for x => x.max_pool2d(3, 2, 1);
    max_pool2d_ties(x: f32[1, 2, 5, 6]) -> [1, 2, 2, 3] for x => x.max_pool2d(2, 2, 0);
    max_pool2d_dilated_ceil(x: f32[1, 2, 7, 8]) -> [1, 2, 3, 3] for x
        => x.max_pool2d_with(2, 3, 1, 2, true);
    avg_pool2d_padding(x: f32[1, 2, 7, 6]) -> [2, 1, 2, 4, 3] for x
        => stack([x.avg_pool2d(3, 2, 1), x.avg_pool2d_with(3, 2, 1, false, false)]);
    avg_pool2d_ceil_mode(x: f32[1, 2, 6, 8]) -> [1, 2, 4, 5] for x
        => x.avg_pool2d_with(3, 2, 1, true, true);
    pool1d(x: f32[2, 3, 8]) -> [2, 3, 4] for x => x.max_pool1d(3, 2, 1) + x.avg_pool1d(3, 2, 1);
    adaptive_avg_pool2d(x: f32[1, 2, 7, 6]) -> [1, 2, 3, 2] for x => x.adaptive_avg_pool2d((3, 2));
    upsample_nearest(x: f32[1, 2, 3, 4]) -> [1, 2, 6, 7] for x => x.upsample_nearest2d((6, 7));
    upsample_bilinear(x: f32[1, 2, 3, 5]) -> [2, 1, 2, 7, 3] for x
        => stack([false, true].map(|aligned| x.upsample_bilinear2d((7, 3), aligned)));
    upsample_by_factors(x: f32[2, 2, 3, 4]) -> [2, 2, 9, 16] for x => x.upsample_bilinear2d((9, 16), false);
    resize_far(x: f32[1, 1, 11, 5]) -> [3, 1, 1, 3, 38] for x
        => stack([x.upsample_bilinear2d((3, 38), false), x.upsample_bilinear2d((3, 38), true), x.upsample_nearest2d((3, 38))]);
}

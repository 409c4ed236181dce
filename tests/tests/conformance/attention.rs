//! Attention's variants, through `attention_with` and written out.

cases! {
    alibi(q: f32[1, 2, 67, 8], k: f32[1, 1, 67, 8], v: f32[1, 1, 67, 8], m: f32[2, 1, 1]) -> [1, 2, 67, 8] for q, k, v, m
        => q.attention_with(k, v, None, 0.0, |s| {
            let age = Tensor::arange(67).unsqueeze(1) - Tensor::arange(67);
            (s * 0.3 - m * age).masked_fill(age.lt(0), f64::NEG_INFINITY)
        });
    relative_bias(q: f32[2, 2, 9, 8], k: f32[2, 2, 9, 8], v: f32[2, 2, 9, 4], t: f32[7, 2]) -> [2, 2, 9, 4] for q, k, v, t
        => {
            let bucket = (Tensor::arange(9) - Tensor::arange(9).unsqueeze(1)).clamp(-3, 3) + 3;
            (q.matmul(k.t()) + t.embedding(bucket).permute([2, 0, 1])).softmax(-1).matmul(v)
        };
    soft_cap(q: f32[1, 2, 9, 8], k: f32[1, 2, 11, 8], v: f32[1, 2, 11, 8]) -> [1, 2, 9, 8] for q, k, v
        => ((q.matmul(k.t()) / 3.0).tanh() * 3.0).softmax(-1).matmul(v);
    prefix_and_padding(q: f32[2, 67, 4], k: f32[2, 67, 4], v: f32[2, 67, 4], p: i64[2, 1, 1], n: i64[2, 1, 1]) -> [2, 67, 4] for q, k, v
        => {
            let key = Tensor::arange(67);
            let keep = (key.le(key.unsqueeze(1)) | key.lt(p)) & key.lt(n);
            let scores = Tensor::einsum("bqd,bkd->bqk", [q, k]) + keep.where_cond(0.0, f64::NEG_INFINITY);
            Tensor::einsum("bqk,bkd->bqd", [(scores * 0.5).softmax(2), v])
        };
    documents(q: f32[1, 1, 131, 4], k: f32[1, 1, 131, 4], v: f32[1, 1, 131, 4]) -> [1, 1, 131, 4] for q, k, v
        => {
            let document = Tensor::arange(131).floor_divide(65);
            q.masked_attention(k, v, document.eq(document.unsqueeze(1)))
        };
    attention_sinks(q: f32[2, 2, 5, 4], k: f32[2, 2, 6, 4], v: f32[2, 2, 6, 4], z: f32[2]) -> [2, 2, 5, 4] for q, k, v, z
        => q.attention_with(k, v, Some(z), 0.0, |s| s * 0.5);
    written_row_without_keys(q: f32[2, 5, 4], k: f32[2, 5, 4], v: f32[2, 5, 4])
        => q.matmul(k.t()).masked_fill(Tensor::ones((5, 5)).triu(0).gt(0), f64::NEG_INFINITY).softmax(-1).matmul(v);
    written_row_of_lowest_scores(q: f32[2, 5, 4], k: f32[2, 5, 4], v: f32[2, 5, 4]) -> [2, 5, 4] for q, k, v
        => q.matmul(k.t()).masked_fill(Tensor::ones((5, 5)).triu(0).gt(0), -3.4e38).softmax(-1).matmul(v);
    written_twice_differentiated(q: f32[2, 5, 4], k: f32[2, 6, 4], v: f32[2, 6, 4], b: f32[5, 6]) -> [2, 5, 4] for q, k, v, b
        => grad((q.matmul(k.t()) + b).tanh().softmax(-1).matmul(v).square().sum_all(), q);
    gradient_of_probabilities(q: f32[2, 5, 4], k: f32[2, 6, 4], v: f32[2, 6, 4])
        => {
            let weights = q.matmul(k.t()).softmax(-1);
            grad(weights.matmul(v).square().sum_all(), weights)
        };
}

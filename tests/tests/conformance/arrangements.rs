//! Reductions, views, indexing and sorting.

cases! {
    sum_all_long(x: f32[4099]) -> [] for x => x.sum_all();
    sum_split_axes(x: f32[3, 5, 7, 2]) -> [1, 5, 1, 2] for x => x.sum_keepdim([0, 2]);
    mean_leading_axis(x: f32[131, 5]) -> [5] for x => x.mean(0);
    reduce_size_one_axis(x: f32[4, 1, 3]) -> [5, 4, 3] for x
        => stack([x.sum(1), x.mean(1), x.amax(1), x.logsumexp(1), x.var(1, 0)]);
    reduce_empty_axis(x: f32[3, 0, 2]) -> [2, 3, 2] for x => stack([x.sum(1), x.mean(1)]);
    amax_amin_one_sign(x: f32[5, 37]) -> [2, 5] for x => stack([(-x).amax(1), x.amin(1)]);
    amax_ties(x: f32[3, 5]) -> [2, 3] for x => stack([x.amax(1), x.amin(1)]);
    max_dim_ties(x: f32[3, 5]) -> [2, 3] for x => stack([x.max(1).0, x.min(1).0]);
    amax_nonfinite(x: f32[4, 3]) => x.amax(1);
    argmax_ties_long(x: f32[3, 515]) => stack([x.argmax(1), x.argmin(1)]);
    argmax_nan(x: f32[4, 3]) => x.argmax(1);
    var_and_std(x: f32[4, 13]) -> [3, 4] for x => stack([x.var(1, 1), x.var(1, 0), x.std(1, 1)]);
    var_large_mean(x: f32[4, 33]) -> [4] for x => x.var(1, 1);
    var_single_element(x: f32[3, 1]) -> [3] for x => x.var(1, 1);
    logsumexp_extremes(x: f32[4, 3]) -> [4] for x => x.logsumexp(1);
    logsumexp_infinite_rows(x: f32[3, 2]) => x.logsumexp(1);
    cumsum_middle_axis(x: f32[2, 9, 3]) -> [2, 9, 3] for x => x.cumsum(1);
    logcumsumexp(x: f32[2, 41, 3]) -> [2, 41, 3] for x => x.logcumsumexp(1);
    cumsum_long(x: f32[1031]) -> [1031] for x => x.cumsum(0);
    bf16_sum_long(x: bf16[2, 2051]) => stack([x.sum(1), x.mean(1)]);
    bf16_broadcast_gradient(x: bf16[1200, 2], b: bf16[2]) -> [] for b
        => (x + b).square().mean_all();
    products_with_zeros(x: f32[3, 5]) -> [3, 5] for x => x.cumprod(1) + x.prod(1).unsqueeze(1);
    norms_at_zero(x: f32[2, 3]) -> [2, 3] for x => (x + 1).normalize(1) + x.norm_keepdim(1);
    cosine_similarity(a: f32[4, 9], b: f32[4, 9]) -> [4] for a, b => a.cosine_similarity(b, 1);
    any_and_all(m: bool[40, 2]) => stack([m.any(1), m.all(1)]);
    permute_cycle(x: f32[2, 3, 4, 5]) -> [4, 2, 5, 3] for x => x.permute([2, 0, 3, 1]) * 2;
    reshape_after_transpose(x: f32[3, 4, 5], b: f32[15]) -> [4, 15] for x, b
        => x.transpose(0, 2).reshape((4, 15)) + b;
    narrow_and_select(x: f32[3, 7, 5]) -> [1, 3, 5] for x
        => x.narrow(1, 2, 3).select(0, -1).unsqueeze(0) * x.select(0, 0).narrow(0, 0, 3);
    strided_slice(x: f32[7, 12]) -> [3, 3] for x => x.slice(0, 1, 7, 2).slice(1, 2, -1, 3).exp();
    cat_uneven(a: f32[3, 2], b: f32[5, 3]) -> [3, 9] for a, b => Tensor::cat([a, b.t(), a * 2], 1);
    cat_with_empty(a: f32[3, 4], e: f32[3, 0]) -> [3, 4] for a, e
        => Tensor::cat([e, a, e], 1).exp();
    stack_inner_axis(a: f32[2, 5], b: f32[2, 5]) -> [2, 3, 5] for a, b
        => Tensor::stack([a, b, a], -2);
    pad_value_and_crop(x: f32[2, 3, 5]) -> [2, 6, 6] for x
        => x.pad(2, 2, -1, -1.5).pad(1, 0, 3, -1.5);
    pad_after_exp(x: f32[3, 4], y: f32[3, 4]) -> [5, 7] for x, y
        => (x.exp() / y).pad(1, 1, 2, 0).pad(0, 2, 0, 0);
    flip_two_axes(x: f32[3, 4, 5]) -> [3, 3, 5] for x => x.flip([0, 2]).narrow(1, 1, 3);
    repeat_tiles(x: f32[2, 3]) -> [2, 6, 6] for x => x.repeat((2, 3, 2));
    expand_then_reshape(x: f32[3, 1, 5]) -> [6, 10] for x => x.expand((3, 4, 5)).reshape((6, 10));
    tril_triu(x: f32[2, 4, 6]) -> [2, 4, 6] for x => x.tril(-1) + 2 * x.triu(2);
    add_own_flip(x: f32[67, 19]) -> [67, 19] for x => { let h = x.cumsum(1); h + h.flip(0) };
    roll_unfold_movedim(x: f32[2, 12, 3]) -> [3, 3, 2, 4] for x
        => x.roll(-3, 1).unfold(1, 4, 3).movedim(0, 2);
    embedding_duplicates(i: i64[3, 11], w: f32[8, 5]) -> [3, 11, 5] for w => w.embedding(i);
    gather_duplicates(x: f32[4, 3], i: i64[4, 8]) -> [4, 8] for x => x.gather(1, i);
    index_select_duplicates(x: f32[2, 5, 3], i: i64[6]) -> [2, 6, 3] for x => x.index_select(1, i);
    scatter_add_duplicates(x: f32[6, 5], i: i64[6, 5], s: f32[6, 5]) -> [6, 5] for x, s
        => x.scatter_add(0, i, s);
    one_hot(i: i64[2, 3]) => i.one_hot(5);
    scatter_overwrites(x: f32[2, 5], i: i64[2, 3], s: f32[2, 3]) -> [2, 5] for x, s
        => x.scatter(1, i, s);
    scatter_max_ties(x: f32[1, 4], i: i64[1, 6], s: f32[1, 6]) -> [1, 4] for x, s
        => x.scatter_max(1, i, s);
    scatter_mean_rows(x: f32[5, 3], i: i64[12, 1], s: f32[12, 3]) -> [5, 3] for x, s
        => x.scatter_mean(0, i.expand((12, 3)), s);
    searchsorted_sides(x: f32[6], v: f32[2, 3])
        => stack([x.searchsorted(v, false), x.searchsorted(v, true)]);
    bincount(i: i64[4, 9]) => i.bincount(7);
    index_add_duplicates(x: f32[2, 4, 3], i: i64[3], s: f32[2, 3, 3]) -> [2, 4, 3] for x, s
        => x.index_add(1, i, s);
    cache_window(x: f32[2, 7, 3], p: i64[], s: f32[2, 2, 3]) -> [2, 4, 3] for x, s
        => x.write_at(1, p, s).narrow_at(1, p - 1, 4);
    sort_short(x: f32[9, 3]) -> [9, 3] for x => x.sort(0, false).0;
    sort_long_descending(x: f32[2, 300]) -> [2, 300] for x => x.sort(1, true).0;
    argsort_ties_nan(x: f32[9]) => stack([x.argsort(0, false), x.argsort(0, true)]);
    topk_few_of_many(x: f32[2, 700]) -> [2, 3] for x => x.topk(3, 1).0;
    topk_positions(x: f32[20, 3]) => x.topk(6, 0).1;
    keep_top_k(x: f32[3, 200]) => x.keep_top_k(7);
    keep_top_p(x: f32[3, 60]) => x.keep_top_p(0.8, 0.7);
}

//! Which attention is fused, what it stores, and which tiles it skips.

use tensorweld::prelude::*;
use tensorweld_codegen_cpu::Cpu;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::graph::{Attention, Graph, Limit, Modifier, Op};
use tensorweld_ir::interpret::{Interpreter, evaluate};
use tensorweld_ir::legalize::legalize;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Literal, Module, Precision};
use tensorweld_tests::assert_close;

use crate::module;

const HIDDEN: f64 = f64::NEG_INFINITY;

/// Attention of `[batch, heads, length, width]` with this softmax.
type Spelling = fn([Tensor; 3], fn(Tensor) -> Tensor) -> Tensor;

fn age(x: Tensor) -> Tensor {
    Tensor::arange(x.size(-2)).unsqueeze(1) - Tensor::arange(x.size(-2))
}

/// Each with whether it needs a score region, and a mask.
const SPELLINGS: [(Spelling, [bool; 2]); 16] = [
    (|[q, k, v], softmax| softmax(q.matmul(k.t()) / 4.0).matmul(v), [false, false]),
    (|[q, k, v], softmax| softmax((q * 0.25).matmul(k.t())).dropout(0.1).matmul(v), [false, false]),
    (
        |[q, k, v], softmax| {
            let scores = q.matmul(k.t()).masked_fill(age(q).lt(0), HIDDEN) * 0.25;
            softmax(scores.to_dtype(DType::F32)).to_dtype(v.dtype()).matmul(v)
        },
        [false, true],
    ),
    (
        |[q, k, v], softmax| {
            let mask = Tensor::full((q.size(2), q.size(2)), HIDDEN).triu(1);
            softmax(q.matmul(k.t()) / Tensor::full((), 16.0).sqrt() + mask).matmul(v)
        },
        [false, true],
    ),
    (
        |[q, k, v], softmax| {
            let [q, k, v] = [q, k, v].map(|x| x.transpose(1, 2));
            let weights = softmax(Tensor::einsum("bqhd,bkhd->bhqk", [q, k]) * 0.25);
            Tensor::einsum("bhqk,bkhd->bqhd", [weights, v]).transpose(1, 2)
        },
        [false, false],
    ),
    (
        |[q, k, v], softmax| {
            let scores = q.flatten(0, 1).matmul(k.flatten(0, 1).t()).unflatten(0, (2, 2));
            let slopes = Tensor::from_values([0.5, 0.25]).reshape((2, 1, 1));
            let weights = softmax(scores - slopes * age(q).abs()).flatten(0, 1);
            weights.matmul(v.flatten(0, 1)).unflatten(0, (2, 2))
        },
        [true, false],
    ),
    (
        |[q, k, v], softmax| {
            let capped = (q.matmul(k.t()) * 0.25 / 5.0).tanh() * 5.0;
            softmax(age(q).abs().lt(3).where_cond(capped, HIDDEN)).matmul(v)
        },
        [true, true],
    ),
    (
        |[q, k, v], softmax| softmax(q.matmul(k.t()).masked_fill(age(q).le(0), -1e9)).matmul(v),
        [true, false],
    ),
    (
        |[q, k, v], softmax| {
            let products = q.matmul(k.t());
            softmax(products * -0.5 + (products * 0.25).sin() + products / 3.0).matmul(v)
        },
        [true, false],
    ),
    (
        |[q, k, v], softmax| {
            let [k, v] = [k, v].map(|x| x.narrow(1, 0, 1).unsqueeze(2));
            softmax(q.unsqueeze(1).matmul(k.t())).matmul(v).squeeze(1)
        },
        [false, false],
    ),
    (
        |[q, k, v], softmax| {
            let weights = softmax(Tensor::einsum("bhkd,bhqd->bhqk", [k, q]));
            Tensor::einsum("bhkd,bhqk->bhqd", [v, weights])
        },
        [false, false],
    ),
    (
        |[q, k, v], softmax| {
            let grouped = q.transpose(1, 2).unflatten(3, (2, 8));
            let [k, v] = [k, v].map(|x| x.transpose(1, 2).narrow(3, 0, 8));
            let scores = Tensor::einsum("btkgh,bskh->bkgts", [grouped, k]);
            let weights = softmax(scores.masked_fill(age(q).lt(0), HIDDEN));
            Tensor::einsum("bkgts,bskh->btkgh", [weights, v])
        },
        [false, true],
    ),
    (|[q, k, v], softmax| v.t().matmul(softmax(q.matmul(k.t())).t()), [false, false]),
    (
        |[q, k, v], softmax| {
            let scores = q.matmul(k.t());
            softmax(scores - scores.amax_keepdim(-1).detach()).matmul(v)
        },
        [false, false],
    ),
    (
        |[q, k, v], softmax| {
            let hidden = age(q).lt(0) | age(q).gt(2);
            softmax(q.matmul(k.t()).masked_fill(hidden, HIDDEN)).masked_fill(hidden, 0.0).matmul(v)
        },
        [false, true],
    ),
    (
        |[q, k, v], softmax| {
            let scores = q.matmul(k.t()) * 0.25;
            softmax(scores - scores.amax_keepdim(-1)).dropout(0.2).matmul(v)
        },
        [false, false],
    ),
];

fn trained(precision: Precision, length: usize, mix: impl Fn([Tensor; 3]) -> Tensor) -> Module {
    module(precision, |inputs| {
        let qkv = [(); 3].map(|()| inputs.floats((2, 2, length, 16)));
        let result = mix(qkv).to_dtype(DType::F32);
        let [dq, dk, dv] = grad(result.square().sum_all(), qkv);
        [result, dq, dk, dv]
    })
}

fn attention_of(graph: &Graph) -> Option<&Attention> {
    graph
        .nodes
        .iter()
        .find_map(|node| if let Op::Attention(own) = &node.op { Some(&**own) } else { None })
}

/// For three random inputs of `[2, 2, 7, 16]`.
fn results(module: &Module) -> Vec<Vec<f32>> {
    let mut random = fastrand::Rng::with_seed(3);
    let inputs =
        [(); 3].map(|()| Vec::from_iter((0..448).map(|_| Literal::Float(random.f32() - 0.5))));
    let results = Interpreter::new(module, 1).unwrap().call(0, &|_| 0, &inputs).unwrap();
    Vec::from_iter(results.iter().map(|own| Vec::from_iter(own.iter().map(|x| x.as_f32()))))
}

#[test]
fn written_attention_is_fused_and_keeps_its_results() {
    for (number, (spelling, needs)) in SPELLINGS.into_iter().enumerate() {
        let [fused, narrow] = [Precision::F32, Precision::Bf16]
            .map(|precision| trained(precision, 7, |qkv| spelling(qkv, |x| x.softmax(-1))));
        for module in [&fused, &narrow] {
            let own =
                attention_of(&module.entries[0]).unwrap_or_else(|| panic!("{number} is not fused"));
            assert_eq!(
                [own.score.is_some(), own.modifiers.contains(&Modifier::Mask)],
                needs,
                "{number}"
            );
        }
        // Nothing is recognised through a flip.
        let plain =
            trained(Precision::F32, 7, |qkv| spelling(qkv, |x| x.flip(0).flip(0).softmax(-1)));
        assert!(attention_of(&plain.entries[0]).is_none());
        for (got, wanted) in results(&fused).iter().zip(results(&plain)) {
            assert_close(&format!("spelling {number}"), got, &wanted, 2e-5);
        }
    }
}

#[test]
fn a_softmax_that_is_written_out_is_recognised() {
    let [by_hand, plain] = [true, false].map(|is_by_hand| {
        trained(Precision::F32, 7, |[q, k, v]| {
            let scores = q.matmul(k.t());
            let powers = (scores - scores.amax_keepdim(-1)).exp();
            if is_by_hand { powers / powers.sum_keepdim(-1) } else { scores.softmax(-1) }.matmul(v)
        })
    });
    assert!(attention_of(&by_hand.entries[0]).is_some());
    assert_eq!(results(&by_hand), results(&plain));
    let along_columns = trained(Precision::F32, 7, |[q, k, v]| {
        let powers = q.matmul(k.t()).exp();
        (powers / powers.sum_keepdim(-1).t()).matmul(v)
    });
    assert!(attention_of(&along_columns.entries[0]).is_none());
}

#[test]
fn zeroed_weights_give_zeros_for_a_query_that_sees_no_key() {
    let hidden = || Tensor::arange(7).unsqueeze(1).le(Tensor::arange(7));
    let zeroed = trained(Precision::F32, 7, |[q, k, v]| {
        let (scores, hidden) = (q.matmul(k.t()) * 0.25, hidden());
        scores.masked_fill(hidden, HIDDEN).softmax(-1).masked_fill(hidden, 0.0).matmul(v)
    });
    let masked = trained(Precision::F32, 7, |[q, k, v]| q.masked_attention(k, v, !hidden()));
    assert_eq!(results(&zeroed), results(&masked));
}

#[test]
fn memory_grows_as_the_length_does() {
    for (number, (spelling, _)) in SPELLINGS.into_iter().enumerate() {
        let precision = [Precision::Bf16, Precision::F32][number % 2];
        let arenas = [3000, 30000].map(|length| {
            let module =
                rewrite(&trained(precision, length, |qkv| spelling(qkv, |x| x.softmax(-1))));
            let on_cpu = tensorweld_codegen_cpu::compile(&module).plan.entries[0].arena_bytes;
            let on_gpu = Tier::ALL.map(|tier| compile(&module, tier).plan.entries[0].arena_bytes);
            [on_cpu, on_gpu[0], on_gpu[1]].map(|bytes| bytes.at_bounds())
        });
        assert!((0..3).all(|at| arenas[1][at] < 11 * arenas[0][at]), "{number}: {arenas:?}");
    }
}

#[test]
fn explain_says_why_scores_are_stored() {
    let notes = |mix: fn([Tensor; 3]) -> Tensor| trained(Precision::F32, 600, mix).schema.notes;
    assert_eq!(notes(|[q, k, v]| q.matmul(k.t()).softmax(-1).matmul(v)), []);
    let shared = notes(|[q, k, v]| {
        let weights = q.matmul(k.t()).softmax(-1);
        weights.matmul(v) + weights.amax(-1).unsqueeze(-1)
    });
    assert!(shared[0].1.contains("another reader"), "{shared:?}");
    let mixed = notes(|[q, k, v]| q.attention_with(k, v, None, 0.0, |s| s + s.flip(1)));
    assert!(mixed[0].1.contains("other products than its own"), "{mixed:?}");

    type Mix = fn([Tensor; 3]) -> Tensor;
    let declined: [(Mix, &str); 7] = [
        (|[q, k, v]| grad(q.attention(k, v).square().sum_all(), q), "second derivative"),
        (|[q, k, v]| q.matmul(k.t()).softmax(-1).nan_to_num(0.0).matmul(v), "not a softmax"),
        (|[q, k, v]| (q.matmul(k.t()).softmax(-1) * q.narrow(3, 0, 1)).matmul(v), "not a softmax"),
        (|[q, k, v]| v.t().matmul(k.matmul(q.t()).softmax(-2)), "not a softmax"),
        (|[q, k, v]| k.matmul(q.t()).t().softmax(-1).matmul(v), "rearranged"),
        (|[q, k, v]| q.matmul(k.t()).softmax(-1).matmul(v.repeat((1, 1, 1, 20))), "widths"),
        (
            |[q, k, v]| q.matmul(k.t()).softmax(-1).masked_fill(age(q).lt(0), 0.0).matmul(v),
            "another mask",
        ),
    ];
    for (mix, why) in declined {
        let own = notes(mix);
        assert!(own.len() == 1 && own[0].1.contains(why), "{why}: {own:?}");
    }
    assert_eq!(notes(|[q, k, v]| q.matmul(k.t()).elu(1.0).matmul(v)), []);
}

/// Each tile's kind must be true of the mask, and is the best one for masks that are `is_exact`.
#[test]
fn tiles_say_where_a_mask_holds() {
    const LENGTH: usize = 300;
    type Mask = fn(Tensor, Tensor, Tensor) -> Tensor;
    let masks: [(Mask, bool); 9] = [
        (|i, j, _| (i - j).abs().lt(130), true),
        (|i, j, _| i.ge(j) | j.lt(100), true),
        (|i, j, _| i.floor_divide(128).eq(j.floor_divide(128)), true),
        (|i, j, _| (i - j).fmod(200).eq(0), true),
        (|i, j, _| i.lt(j).where_cond(HIDDEN, 0.0).ne(HIDDEN), true),
        (|i, j, _| ((i - j) * 0.5).lt(70.0), true),
        (|i, j, _| (i + i64::MAX - 150 - j).gt(0), false),
        (|i, j, data| !(data + i).maximum(j).ne(data.t() + j), false),
        (|i, j, data| i.gt(150).where_cond(data, 70).le(j.minimum(i)) ^ j.gt(260), false),
    ];
    let data = Vec::from_iter((0..LENGTH as i64).map(|at| Literal::Int(at * 37 % 90)));
    for (number, (mask, is_exact)) in masks.into_iter().enumerate() {
        let module = module(Precision::F32, |inputs| {
            let (x, place) = (Tensor::ones((1, 1, LENGTH, 8)), Tensor::arange(LENGTH));
            [x.masked_attention(
                x,
                x,
                mask(place.unsqueeze(1), place, inputs.indices((LENGTH, 1), 90)),
            )]
        });
        let graph = legalize(&rewrite(&module).entries[0], &Cpu).graph;
        let (own, node) = (
            attention_of(&graph).unwrap(),
            graph.nodes.iter().find(|node| node.op.results().is_some()),
        );
        assert_eq!(own.limit, Limit::None);
        let operands = own.operands(&node.unwrap().inputs);
        let outputs =
            [Modifier::Mask, Modifier::Tiles].map(|kind| operands.get(kind).unwrap()).into();
        let graph = Graph { outputs, ..graph }.pruned();
        let values = evaluate(&graph, &|_| 0, std::slice::from_ref(&data), &mut []).unwrap();
        let mut best = [[true, false]; 25];
        for (at, holds) in values[0].iter().map(|own| own.as_i64() != 0).enumerate() {
            let [all, any] = &mut best[at / LENGTH / 64 * 5 + at % LENGTH / 64];
            (*all, *any) = (*all && holds, *any || holds);
        }
        for (tile, (kind, [all, any])) in values[1].iter().zip(best).enumerate() {
            // Bounds on the last tiles count positions past the end.
            let may_be_unsure = !is_exact || tile / 5 == 4 || tile % 5 == 4;
            let is_right = kind.as_i64() == i64::from(all) + i64::from(any);
            assert!(
                is_right || may_be_unsure && kind.as_i64() == 1,
                "mask {number}, tile {tile}: {kind:?}"
            );
        }
    }
}

#[test]
fn dropout_of_probabilities_is_even_and_uncorrelated() {
    const SIDE: usize = 256;
    let module =
        module(Precision::F32, |_| [Tensor::zeros((2, SIDE, SIDE)).softmax(-1).dropout(0.25)]);
    let values = Interpreter::new(&module, 5).unwrap().call(0, &|_| 0, &[]).unwrap().remove(0);
    // Mean zero and variance one, if a quarter are dropped.
    let standard =
        Vec::from_iter(values.iter().map(|x| (x.as_f32() * SIDE as f32 - 1.0) * 3f32.sqrt()));
    let sigmas = |offsets: &[usize], places: &mut dyn Iterator<Item = usize>| {
        let product =
            |at: usize| offsets.iter().map(|by| standard[(at + by) % standard.len()]).product();
        let terms: Vec<f32> = places.map(product).collect();
        terms.iter().sum::<f32>().abs() / (terms.len() as f32).sqrt()
    };
    for offsets in [&[0][..], &[0, 1], &[0, SIDE], &[0, SIDE * SIDE], &[0, 1, SIDE, SIDE + 1]] {
        assert!(sigmas(offsets, &mut (0..standard.len())) < 5.0, "{offsets:?}");
    }
    for line in 0..SIDE {
        assert!(sigmas(&[0], &mut (0..SIDE).map(|at| line * SIDE + at)) < 5.0, "row {line}");
        assert!(sigmas(&[0], &mut (0..SIDE).map(|at| at * SIDE + line)) < 5.0, "column {line}");
    }
}

#[test]
fn gradients_reach_what_fusing_bypasses() {
    /// Gives a result, and what to differentiate it by.
    type Case = fn([Tensor; 3], fn(Tensor) -> Tensor) -> [Tensor; 2];
    let cases: [Case; 7] = [
        |[q, k, v], softmax| {
            let scale = Tensor::full((), 0.5);
            [checkpoint(q, |q| softmax(q.matmul(k.t()) * scale).matmul(v)), scale]
        },
        |[q, k, v], softmax| {
            let weights = softmax(q.matmul(k.t()));
            [checkpoint(v, |v| weights.matmul(v)), weights]
        },
        |[q, k, v], softmax| {
            let probe = Tensor::zeros((7, 7));
            let turn = |h: Tensor, _: Tensor| (softmax(h.matmul(k.t()) + probe).matmul(v), ());
            [scan(q, Tensor::zeros(2), turn).0, probe]
        },
        |[q, k, v], softmax| {
            let scale = Tensor::full((), 0.5);
            [grad(softmax(q.matmul(k.t()) * scale).matmul(v).square().sum_all(), v), scale]
        },
        |[q, k, v], softmax| {
            let weights = softmax(q.matmul(k.t()));
            [grad(weights.matmul(v).square().sum_all(), q), weights]
        },
        |[q, ..], softmax| {
            let x = q.flatten(0, 1);
            let bias = x.matmul(x.t()).sin();
            [softmax(x.matmul(x.t()) + bias).matmul(x), x]
        },
        |[q, k, v], softmax| {
            let block = |q: Tensor| softmax(q.matmul(k.t())).matmul(v);
            [grad(checkpoint(q, block).square().sum_all(), k), v]
        },
    ];
    for (number, case) in cases.into_iter().enumerate() {
        let softmaxes: [fn(Tensor) -> Tensor; 2] =
            [|x| x.softmax(-1), |x| x.flip(0).flip(0).softmax(-1)];
        let [fused, plain] = softmaxes.map(|softmax| {
            results(&module(Precision::F32, |inputs| {
                let [result, target] =
                    case([(); 3].map(|()| inputs.floats((2, 2, 7, 16))), softmax);
                [grad(result.square().sum_all(), target)]
            }))
        });
        assert!(plain[0].iter().any(|x| x.abs() > 1e-4), "case {number} has no gradient");
        assert_close(&format!("case {number}"), &fused[0], &plain[0], 1e-4);
    }
}

#[test]
fn a_checkpoint_under_a_shared_mask_stores_no_scores() {
    const LENGTH: usize = 8192;
    let module = trained(Precision::Bf16, LENGTH, |[q, k, v]| {
        let mask = Tensor::full((LENGTH, LENGTH), HIDDEN).triu(1);
        checkpoint(q, |q| (q.matmul(k.t()) + mask).softmax(-1).matmul(v))
    });
    let arena = compile(&rewrite(&module), Tier::Sm90a).plan.entries[0].arena_bytes.at_bounds();
    assert!(arena < (LENGTH * LENGTH) as i64 / 2, "{arena}");
}

#[test]
fn a_loop_between_attention_and_its_gradient_stores_no_mask() {
    const LENGTH: usize = 8192;
    let module = trained(Precision::Bf16, LENGTH, |[q, k, v]| {
        checkpoint(q.masked_attention(k, v, (age(q) % 3).eq(0)), Tensor::tanh)
    });
    let arena = compile(&rewrite(&module), Tier::Sm90a).plan.entries[0].arena_bytes.at_bounds();
    assert!(arena < (LENGTH * LENGTH) as i64 / 2, "{arena}");
}

#[test]
fn a_bias_of_bools_is_a_mask() {
    let keep = || Tensor::arange(7).unsqueeze(1).ge(Tensor::arange(7));
    let biased = trained(Precision::F32, 7, |[q, k, v]| q.biased_attention(k, v, keep()));
    let masked = trained(Precision::F32, 7, |[q, k, v]| q.masked_attention(k, v, keep()));
    assert_eq!(results(&biased), results(&masked));
}

#[test]
fn repeated_heads_are_read_once() {
    let mix = |repeat: fn(Tensor) -> Tensor| {
        let module = module(Precision::F32, |inputs| {
            let [q, k, v] = [(); 3].map(|()| inputs.floats((2, 2, 7, 16)));
            [Tensor::cat([q, -q, q * 2.0], 1).causal_attention(repeat(k), repeat(v))]
        });
        let graph = legalize(&rewrite(&module).entries[0], &Cpu).graph;
        let attention = graph.nodes.iter().find(|node| matches!(node.op, Op::Attention(_)));
        let heads = graph.nodes[attention.unwrap().inputs[1]].shape[1].at_bounds();
        assert_eq!(results(&module), results(&Module { entries: vec![graph], ..module.clone() }));
        heads
    };
    assert_eq!(mix(|x| x.repeat_interleave(3, 1)), 2);
    assert_eq!(mix(|x| x.narrow(1, 0, 1).expand((2, 6, 7, 16))), 1);
    assert_eq!(mix(|x| x.repeat((1, 3, 1, 1))), 6);
}

//! What a GPU stores for convolutions of awkward shapes.

use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::Precision;
use tensorweld_ir::graph::Op;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_tests::Cases;

#[test]
fn neither_pass_stores_patches() {
    const PLACES: i64 = 16 * 48 * 48;
    for (precision, size) in [(Precision::Bf16, 2), (Precision::Tf32, 4)] {
        for (channels, outputs, groups) in
            [(64, 64, 1), (128, 128, 32), (96, 96, 2), (32, 64, 32), (64, 3, 1)]
        {
            let mut cases = Cases::new(precision);
            cases.add("convolve", |inputs| {
                let x = inputs.floats((16, channels, 48, 48));
                let filter = inputs.floats((outputs, channels / groups, 7, 7));
                let mirrored = x.pad_reflect(2, 3, 3).pad_reflect(3, 3, 3);
                let y = mirrored.conv2d(filter, None, 1, 0, 1, groups as usize);
                <[Tensor; 2]>::from(grad(y.square().sum_all(), (x, filter)))
            });
            let module = rewrite(&cases.module());
            for tier in Tier::ALL {
                let arena = compile(&module, tier).plan.entries[0].arena_bytes.at_bounds();
                let patches = PLACES * channels * 49 * size;
                assert!(
                    arena < patches / 3,
                    "{precision:?} {tier} {channels} {outputs} {groups}: {arena} of {patches}"
                );
            }
        }
    }
}

#[test]
fn the_channels_of_an_image_store_no_patches_on_a_gpu() {
    for precision in [Precision::Bf16, Precision::Tf32, Precision::F32] {
        let mut cases = Cases::new(precision);
        cases.add("convolve", |inputs| {
            let (x, filter) = (inputs.floats((16, 3, 96, 96)), inputs.floats((64, 3, 7, 7)));
            [x.conv2d(filter, None, 2, 3, 1, 1)]
        });
        cases.add("the filter's gradient", |inputs| {
            let (x, filter) = (inputs.floats((16, 3, 96, 96)), inputs.floats((8, 3, 7, 7)));
            [grad(x.conv2d(filter, None, 2, 3, 1, 1).square().sum_all(), filter)]
        });
        let patches = 16 * 48 * 48 * 3 * 49 * if precision == Precision::Bf16 { 2 } else { 4 };
        let module = rewrite(&cases.module());
        for tier in Tier::ALL {
            for entry in compile(&module, tier).plan.entries {
                let arena = entry.arena_bytes.at_bounds();
                assert!(arena < patches, "{precision:?}, {tier:?}: {arena} of {patches}");
            }
        }
    }
}

#[test]
fn the_gradient_of_resizing_scatters_nothing() {
    let module = crate::module(Precision::F32, |inputs| {
        let x = inputs.floats((2, 8, 20, 30));
        let resized = [
            x.upsample_bilinear2d((40, 240), false),
            x.upsample_bilinear2d((47, 11), false),
            x.upsample_bilinear2d((40, 60), true),
            x.upsample_nearest2d((33, 45)),
        ];
        resized.map(|y| grad(y.square().sum_all(), x))
    });
    assert!(module.entries[0].nodes.iter().all(|node| !matches!(node.op, Op::Scatter { .. })));
}

#[test]
fn a_padded_input_of_a_depthwise_convolution_is_not_stored() {
    let module = crate::module(Precision::F32, |inputs| {
        let (x, filter) = (inputs.floats((8, 56, 56, 32)), inputs.floats((32, 1, 3, 3)));
        let padded = x.movedim(-1, 1).pad(2, 0, 1, 0.0).pad(3, 2, 0, 0.0);
        [padded.conv2d(filter, None, 2, 0, 1, 32).movedim(1, -1)]
    });
    let arena = compile(&rewrite(&module), Tier::Sm90a).plan.entries[0].arena_bytes.at_bounds();
    assert!(arena < 10_000, "{arena}");
}

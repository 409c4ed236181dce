//! Arithmetic on shapes becomes run-time sizes.

use tensorweld_ir::interpret::Interpreter;
use tensorweld_ir::{DType, Expr, Literal, Precision};

use crate::case::record;
use crate::graphs::{Written, graph, integers, node, with_ints};

#[test]
fn a_roll_by_a_remainder() {
    let nodes = vec![
        node("length", "Shape", "x"),
        node("cut", "Mod", "shift length"),
        node("tail", "Slice", "x cut length"),
        node("head", "Slice", "x zero cut"),
        with_ints(node("y", "Concat", "tail head"), "axis", &[0]),
    ];
    let constants = vec![integers("shift", &[1], &[-1]), integers("zero", &[1], &[0])];
    let model = Written::new(18, graph(nodes, constants));
    let module =
        record(&model.file, &[(DType::F32, vec![Expr::size("T", 8)])], Precision::F32).unwrap();
    assert_eq!(module.schema.entries[0].outputs[0].shape, [Expr::size("T", 8)]);
    for length in [1, 2, 8] {
        let mut x = Vec::from_iter((0..length).map(|at| Literal::Float(at as f32)));
        let results =
            Interpreter::new(&module, 0).unwrap().call(0, &|_| length, &[x.clone()]).unwrap();
        x.rotate_right(1);
        assert_eq!(results, [x]);
    }
}

#[test]
fn a_padding_that_is_clipped() {
    let nodes = vec![
        node("length", "Shape", "x"),
        node("lack", "Sub", "wanted length"),
        node("pads", "Clip", "lack zero"),
        node("y", "Pad", "x pads"),
    ];
    let constants = vec![integers("wanted", &[2], &[2, 7]), integers("zero", &[], &[0])];
    let module = Written::new(18, graph(nodes, constants)).record(&[4]).unwrap();
    assert_eq!(module.schema.entries[0].outputs[0].shape, [Expr::from(7)]);
}

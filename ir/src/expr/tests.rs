use super::{Atom, Expr, Name, SharedBound, Var};
use crate::scalar::mix;

#[test]
fn flattening_undoes_unflattening() {
    let (b, t) = (Expr::size("B", 8), Expr::size("T", 64));
    for shape in [
        vec![4.into(), 6.into(), 5.into()],
        vec![b, t, 6.into(), 64.into()],
        vec![b, t + 3, 7.into()],
    ] {
        let position = Expr::var(Var::Col, Expr::product(&shape));
        assert_eq!(Expr::flatten(&position.unflatten(&shape), &shape), position);
        let coordinates: Vec<_> =
            (0..).zip(&shape).map(|(i, &n)| Expr::var(Var::Probe(i), n)).collect();
        assert_eq!(Expr::flatten(&coordinates, &shape).unflatten(&shape), coordinates);
    }
}

#[test]
fn an_outer_coordinate_is_bounded_whatever_the_inner_sizes() {
    let inner = Expr::size("H", 224) * 2150;
    assert_eq!((Expr::var(Var::Col, inner * 6) / inner).range(), (0, 5));
}

#[test]
fn lanes_separate_from_aligned_divisions() {
    let (vector, lane) = (Expr::var(Var::Col, 960.into()), Expr::var(Var::Lane, 4.into()));
    assert_eq!((vector * 4 + lane) / 384, vector / 96);
    assert_eq!((vector * 4 + lane) % 384, vector % 96 * 4 + lane);
}

#[test]
fn a_shared_bound_holds_for_products_of_distinct_sizes() {
    let size = |name, max, products| {
        Expr::size_sharing(Name::new(name), max, Some(SharedBound { products, max: 128 }))
    };
    // `B * S` and `B * T` are bounded, and `S * T` is not.
    let (b, s, t) = (size("B", 64, 0b11), size("S", 100, 0b01), size("T", 128, 0b10));
    let products = [b * t * 3, b * s, s * t, b * t * t, b * b, b * (t + 1), b * (t - 1)];
    assert_eq!(products.map(Expr::at_bounds), [384, 128, 12800, 128 * 128, 64 * 64, 192, 128]);
}

#[test]
fn random_expressions_keep_their_value_and_range() {
    let mut state = 0;
    let mut below = move |n: i64| {
        state += 1;
        (mix(state) % n as u64) as i64
    };
    for _ in 0..3000 {
        let t = 1 + below(6);
        let size = Expr::size("T", 6);
        let (row, col) = (below(t * 3), below(12));
        let mut pool =
            vec![(Expr::var(Var::Row, size * 3), row), (Expr::var(Var::Col, 12.into()), col)];
        for _ in 0..8 {
            let (a, x) = pool[below(pool.len() as i64) as usize];
            let (b, y) = pool[below(pool.len() as i64) as usize];
            let k = [1, 2, 3, 4, 6, 12][below(6) as usize];
            let (d, z) = [(k.into(), k), (size * k, t * k), (size + k, t + k)]
                [(below(5) - 2).max(0) as usize];
            let (e, value) = match below(6) {
                0 => (a * d + b, x * z + y),
                1 => (d - 1 - a, z - 1 - x),
                2 => (a / d, x.div_euclid(z)),
                3 => (a % d, x.rem_euclid(z)),
                4 => (a.least(b), x.min(y)),
                _ => ((a / d * d + b % d).recombine(), x.div_euclid(z) * z + y.rem_euclid(z)),
            };
            let got = e.eval(&|atom| match atom {
                Atom::Var(Var::Row, _) => row,
                Atom::Var(..) => col,
                _ => t,
            });
            assert_eq!(got, value, "{e} from {a}, {b} and {d}");
            assert!(e.range().0 <= value && value <= e.range().1, "{e}");
            assert!(value >= 0 || !e.is_non_negative(), "{e}");
            pool.push((e, value));
        }
    }
}

use fastrand::Rng;
use tensorweld_ir::Literal;
use tensorweld_ir::interpret::{Elements, Interpreter};

use crate::{Sizes, Subject, for_seeds, random_inputs, random_smooth_module};

/// Compares the slope along a random direction with a five-point finite difference.
fn check(seed: u64, second_order: bool) {
    let module = random_smooth_module(seed, second_order);
    let (signature, mut rng) = (&module.schema.entries[0], Rng::with_seed(seed));
    let sizes = Sizes(vec![("B".into(), 2), ("T".into(), 3)]);
    let [point, direction] = [(); 2].map(|()| random_inputs(signature, &sizes, &mut rng));
    let mut model = Interpreter::new(&module, 0).unwrap();
    let mut at = |distance: f32| {
        let moved = |(x, d): (&Elements, &Elements)| {
            x.iter()
                .zip(d)
                .map(|(x, d)| Literal::Float(x.as_f32() + d.as_f32() * distance))
                .collect()
        };
        let inputs: Vec<Elements> = point.iter().zip(&direction).map(moved).collect();
        Subject::call(&mut model, 0, &sizes, &inputs).unwrap()
    };
    let results = at(0.0);
    let pairs = results[1..].iter().flatten().zip(direction.iter().flatten());
    let terms: Vec<f32> = pairs.map(|(g, d)| g.as_f32() * d.as_f32()).collect();
    let derived: f32 = terms.iter().sum();
    let size = terms.iter().map(|term| term * term).sum::<f32>().sqrt();
    let mut measure = |step: f32| {
        let [a, b, c, d] = [-2.0, -1.0, 1.0, 2.0].map(|steps| at(steps * step)[0][0].as_f32());
        let rounding = 4.0 * f32::EPSILON * results[0][0].as_f32().abs().max(10.0) / step;
        ((a - 8.0 * b + 8.0 * c - d) / (12.0 * step), 5e-3 * size + rounding)
    };
    // A function that bends sharply needs a shorter step, at the price of more rounding. It shows
    // that by slopes which disagree with each other.
    let (mut slopes, mut step) = (vec![measure(1.0 / 128.0), measure(1.0 / 512.0)], 1.0 / 2048.0);
    while let [.., (longer, _), (shorter, tolerance)] = slopes[..]
        && (longer - shorter).abs() > tolerance
        && step > 1e-5
    {
        slopes.push(measure(step));
        step /= 4.0;
    }
    let errors = Vec::from_iter(slopes.iter().map(|(slope, room)| (slope - derived).abs() / room));
    assert!(errors.iter().any(|&error| error <= 1.0), "{derived} is off by {errors:?} tolerances");
}

#[test]
fn gradients_match_finite_differences() {
    for_seeds(100, |seed| check(seed, false));
}

#[test]
fn second_derivatives_match_finite_differences() {
    for_seeds(60, |seed| check(seed, true));
}

use super::super::{from_f16, to_f16, uniform};
use super::*;

const ROWS: usize = 21;

/// A matrix's parts, and the values that they stand for.
fn matrix(encoding: Encoding, cols: usize, code: &dyn Fn(usize) -> u8) -> (Vec<Vec<u8>>, Vec<f64>) {
    let mut parts = encoding.parts(cols).map(|(dtype, count)| vec![0; ROWS * count * dtype.size()]);
    let halves = parts.factors.as_mut().unwrap_or(&mut parts.scales).as_chunks_mut().0;
    for (at, half) in (0..).zip(halves) {
        *half = to_f16(uniform(1, 0, at) - 0.3).to_le_bytes();
    }
    let most = if encoding.scales == Scales::Signed { 256.0 } else { 64.0 };
    for (at, scale) in (0..).zip(&mut parts.scales).filter(|_| encoding.scales != Scales::Half) {
        *scale = (uniform(1, 1, at) * most) as u8;
    }
    let value = |at: usize| {
        let (code, bits) = (code(at) >> (8 - encoding.bits), encoding.high_bits());
        match encoding.bits {
            8 => parts.codes[at] = code,
            _ => parts.codes[at / 32 * 16 + at % 16] |= (code & 15) << (at / 16 % 2 * 4),
        }
        if let Some(high) = &mut parts.high {
            high[at * bits / 32 * 4 + at % 4] |= code >> 4 << (at / 4 * bits % 8);
        }
        let halves = parts.factors.as_ref().unwrap_or(&parts.scales).as_chunks().0;
        let half = |at: usize| f64::from(from_f16(u16::from_le_bytes(halves[at])));
        let scale = |at: usize| f64::from(parts.scales[at] as i8);
        let step = f64::from(code as i8) - f64::from(encoding.offset);
        match encoding.scales {
            Scales::Signed => step * scale(at / 16) * half(at / 256),
            Scales::WithMinimum => {
                let [scale, minimum] =
                    [0, 1].map(|own| scale(at / 32 * 2 + own) * half(at / 256 * 2 + own));
                step * scale - minimum
            }
            _ => step * half(at / 32),
        }
    };
    let values = (0..ROWS * cols).map(value).collect();
    (parts.list(), values)
}

/// With the rows in reverse.
fn products(isa: Isa, format: Quantization, parts: &[Vec<u8>], x: &[f32], cols: usize) -> Vec<f32> {
    let (count, rows) = (x.len() / cols, Vec::from_iter((0..ROWS as u32).rev()));
    let (vectors, mut out) = (Rounded::new(isa, format, count, cols), vec![0.0; count * ROWS]);
    let matrix = Matrix::new(format, parts.iter().map(|part| part.as_ptr()), cols);
    // SAFETY: no other thread has the vectors, and the matrix has these rows and columns.
    unsafe {
        x.chunks(cols).enumerate().for_each(|(at, own)| vectors.set(at, own));
        vectors.vectors(0..count).multiply(&matrix, &rows, &mut out);
    }
    out
}

fn each_case(mut check: impl FnMut(Isa, Quantization, usize)) {
    for format in Quantization::ALL.into_iter().filter(|own| own.encoding().rounds_operand) {
        let lengths = [32, 224, 256, 288, 800, 1024].into_iter();
        for cols in lengths.filter(|cols| cols % format.encoding().block() == 0) {
            Isa::available().iter().for_each(|&isa| check(isa, format, cols));
        }
    }
}

#[test]
fn vectors_are_rounded_to_127_steps_of_each_groups_largest_and_nothing_else_is_lost() {
    let random = |at: usize| (uniform(2, 0, at as i64) * 256.0) as u8;
    // The extremes are where a sum of i16s would overflow.
    let codes: [&dyn Fn(usize) -> u8; 4] = [&random, &|_| 0, &|_| 128, &|_| 255];
    each_case(|isa, format, cols| {
        let element = |at: usize| match at / cols {
            0 => 3.0,
            1 => -1e20,
            2 if at % 96 < 32 => 0.0,
            _ => (uniform(3, 0, at as i64) - 0.5) * (1 + at / GROUP % 5) as f32,
        };
        let x = Vec::from_iter((0..7 * cols).map(element));
        let rounded = Vec::from_iter(x.chunks(GROUP).flat_map(|group| {
            let largest = group.iter().fold(f32::MIN_POSITIVE * 256.0, |most, x| x.abs().max(most));
            group.iter().map(move |x| {
                f64::from((x * (127.0 / largest)).round_ties_even()) * f64::from(largest) / 127.0
            })
        }));
        for code in codes {
            let (parts, weights) = matrix(format.encoding(), cols, code);
            let got = products(isa, format, &parts, &x, cols);
            let largest = weights.iter().fold(0.0, |most, own| own.abs().max(most));
            for (x, got) in rounded.chunks(cols).zip(got.chunks(ROWS)) {
                let bulk = x.iter().map(|x| x.abs()).sum::<f64>() * largest;
                for (row, &got) in weights.chunks(cols).rev().zip(got) {
                    let wanted: f64 = row.iter().zip(x).map(|(w, x)| w * x).sum();
                    let is_close = (f64::from(got) - wanted).abs() <= 1e-6 * bulk;
                    assert!(is_close, "{format:?} by {cols} with {isa:?}: {got}, not {wanted}");
                }
            }
        }
    });
}

#[test]
fn a_result_does_not_depend_on_the_other_vectors() {
    each_case(|isa, format, cols| {
        let parts = matrix(format.encoding(), cols, &|at| (at * at / 7) as u8).0;
        let mut x = Vec::from_iter((0..8 * cols).map(|at| uniform(4, 0, at as i64) - 0.5));
        x[cols..2 * cols].fill(f32::NAN);
        x[3 * cols - 1] = f32::INFINITY;
        let alone =
            Vec::from_iter(x.chunks(cols).flat_map(|x| products(isa, format, &parts, x, cols)));
        for (at, got) in alone.iter().enumerate() {
            assert_eq!(got.is_nan(), (ROWS..3 * ROWS).contains(&at), "{format:?} with {isa:?}");
        }
        for count in 2..=8 {
            let together = products(isa, format, &parts, &x[..count * cols], cols);
            let is_same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
            assert!(together.iter().zip(&alone).all(is_same), "{count} by {format:?} with {isa:?}");
        }
    });
}

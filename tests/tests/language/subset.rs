//! Each build-time value below ends up as a constant in a graph, where a difference shows.

use tensorweld::model;

agree_with_rustc!(numbers, control, collections, types, gradients);

#[model(__graph_only)]
mod numbers {
    use std::f64::consts::PI;

    use tensorweld::prelude::*;

    const WIDTH: usize = 3 << 2;
    const B: Dim = Dim::up_to(WIDTH);
    const T: Dim = Dim::up_to(9);

    #[forward]
    fn integers() -> Tensor {
        let (small, negative) = (250_u8, -7_i32);
        Tensor::from_values([
            i64::from(small.wrapping_add(10)),
            i64::from(small.saturating_add(10)),
            i64::from(!small),
            i64::from(negative / 2 + negative % 4 * 10),
            i64::from(negative.rem_euclid(4) + negative.div_euclid(4).abs()),
            i64::from(negative as u8),
            (WIDTH.div_ceil(5) + WIDTH.next_power_of_two() + WIDTH.pow(2)) as i64,
            i64::from(WIDTH.ilog2()),
            (WIDTH.checked_sub(20).unwrap_or(1) | 6 & 3 ^ 8) as i64,
            (PI * -1e3) as i64,
            i64::from((WIDTH as f64 * 1e3) as u8),
            i64::from(WIDTH > 3 && negative != 0),
            i64::MAX >> WIDTH,
        ])
    }

    #[forward]
    fn floats() -> Tensor {
        let x = WIDTH as f64;
        Tensor::from_values([
            x.sqrt().recip(),
            x.powf(-0.25),
            x.ln().max(2.5),
            (x * PI).sin(),
            x % 5.5,
        ])
    }

    #[forward]
    fn sizes(x: Tensor![f32; B, T + 1], y: Tensor![bf16; B * 2]) -> Tensor![f32; B, T.min(4)] {
        let kept = x.size(1) - 1;
        assert_eq!(kept, T);
        assert!(kept.known().is_none() && kept.bound() == 9, "{kept} is wrong");
        x.narrow(1, 1, kept.min(4)) * kept.max(2) + y.reshape((B, 2)).sum_keepdim(1)
    }
}

#[model(__graph_only)]
mod control {
    use tensorweld::prelude::*;

    fn fibonacci(n: i64) -> i64 {
        if n < 2 { n } else { fibonacci(n - 1) + fibonacci(n - 2) }
    }

    fn halved(n: i64) -> Option<i64> {
        let half = (n % 2 == 0).then_some(n / 2)?;
        Some(half + 100)
    }

    fn describe(values: &[i64]) -> i64 {
        match values {
            [] => 0,
            [only] if *only < 0 => 1,
            [first @ 1..=3, .., last] => first * last,
            [_, rest @ ..] => 7 + describe(rest),
        }
    }

    fn twice(step: impl Fn(Tensor) -> Tensor) -> impl Fn(Tensor) -> Tensor {
        move |x| step(step(x))
    }

    #[forward]
    fn loops(x: Tensor![f32; 4]) -> Tensor {
        let mut y = x;
        'outer: for i in 1..10 {
            for j in (0..=i).rev().step_by(2) {
                if j == 3 {
                    continue 'outer;
                } else if i * j > 30 {
                    break 'outer;
                }
                y *= i * 10 + j;
            }
        }
        let mut stack = vec![5, 8];
        while let Some(top) = stack.pop() {
            let Some(half) = halved(top) else { continue };
            y -= half;
        }
        let mut count = 0;
        let found = loop {
            count += 1;
            if fibonacci(count) > 20 {
                break count;
            }
        };
        y + found
    }

    #[forward]
    fn patterns() -> Tensor {
        let lists = [vec![], vec![-1], vec![2, 5, 9], vec![9, 9, 3, 4]];
        Tensor::from_values(lists.iter().map(|list| describe(list)))
    }

    #[forward]
    fn closures(x: Tensor![f32; 4]) -> Tensor {
        let (mut calls, mut scale) = (0, 2.0);
        let frozen = move |x: Tensor| x * scale;
        scale += 1.0;
        let mut counted = |x: Tensor| {
            calls += 1;
            x + calls
        };
        let y = counted(x) * counted(twice(frozen)(x));
        let steps: [fn(Tensor) -> Tensor; 2] = [Tensor::relu, |x| x.exp()];
        steps.iter().fold(y, |y, step| step(y)) * scale + calls
    }
}

#[model(__graph_only)]
mod collections {
    use tensorweld::prelude::*;

    fn bump(values: &mut [i64], by: i64) {
        for (at, value) in values.iter_mut().enumerate() {
            *value += by * at as i64;
        }
    }

    #[forward]
    fn lists() -> Tensor {
        let mut values: Vec<i64> = (1..=6).collect();
        let copy = values.clone();
        bump(&mut values, 10);
        values.swap(0, 5);
        values.insert(1, copy[2]);
        values.retain(|value| value % 4 != 0);
        let mut tail = values.split_off(2);
        tail.reverse();
        values.append(&mut tail);
        values.resize(8, tail.len() as i64);
        values.extend(copy[1..3].iter().chain(copy.last()));
        (values[0], values[1]) = (values[1], values[0]);
        values.extend(copy.windows(2).map(|pair| pair[0] * pair[1]));
        Tensor::from_values(values)
    }

    #[forward]
    fn adaptors(x: Tensor![f32; 6]) -> Tensor {
        let parts = x.chunk(3, 0);
        // The closures interleave, as Rust's lazy iterators have them do.
        let lazy = parts.iter().map(|part| part.sin()).zip([1.0, 2.0].into_iter().cycle());
        let total: Tensor = lazy.map(|(part, scale)| part * scale).sum();
        let (even, odd): (Vec<i64>, Vec<i64>) =
            (0..9).skip_while(|n| *n < 2).partition(|n| n % 2 == 0);
        let nested = even.iter().flat_map(|&n| 0..n).take_while(|&n| n < 5).filter(|&n| n != 1);
        let place = odd.iter().position(|&n| n == 7).map_or(-1, |at| at as i64);
        total
            + nested.sum::<i64>()
            + odd.iter().product::<i64>() * place
            + *odd.iter().max().unwrap()
    }

    #[forward]
    fn strings() -> Tensor {
        let name = format!("{}.{:?}-{{{}}}", "block", (1, Some(2.0)), concat!("a", "b"));
        assert_eq!(name, "block.(1, Some(2.0))-{ab}");
        Tensor::full((), name.len() as i64 + i64::from(name.starts_with("block")))
    }
}

#[model(__graph_only)]
mod types {
    use std::ops::Add;

    use tensorweld::prelude::*;

    #[derive(Clone, Copy, Default, PartialEq)]
    enum Kind {
        #[default]
        Plain,
        Leaky {
            slope: f64,
        },
    }

    #[derive(Clone, Default)]
    struct Settings {
        kind: Kind,
        repeats: usize,
        shift: Option<f64>,
    }

    trait Step {
        const GAIN: f64 = 1.0;

        fn once(&self, x: Tensor) -> Tensor;

        fn amplified(&self, x: Tensor) -> Tensor {
            self.once(x) * Self::GAIN
        }
    }

    struct Scale(Param);

    impl Step for Scale {
        const GAIN: f64 = 3.0;

        fn once(&self, x: Tensor) -> Tensor {
            x * self.0.get()
        }
    }

    impl Step for Settings {
        fn once(&self, x: Tensor) -> Tensor {
            let y = if let Kind::Leaky { slope } = self.kind { x.leaky_relu(slope) } else { x };
            (0..self.repeats).fold(y, |y, _| y + self.shift.unwrap_or(0.5))
        }
    }

    struct Both<A, B> {
        first: A,
        second: B,
    }

    impl<A: Step, B: Step> Step for Both<A, B> {
        fn once(&self, x: Tensor) -> Tensor {
            self.second.amplified(self.first.amplified(x))
        }
    }

    struct Pair(Tensor, Tensor);

    impl Add for Pair {
        type Output = Pair;
        fn add(self, other: Pair) -> Pair {
            Pair(self.0 + other.0, self.1 * other.1)
        }
    }

    struct Net {
        steps: Both<Scale, Settings>,
        tied: Vec<Option<Scale>>,
        frozen: Scale,
    }

    #[init]
    fn init() -> (Net, Buffer) {
        let shared = Param::new(Tensor::randn(3));
        let second =
            Settings { kind: Kind::Leaky { slope: 0.1 }, repeats: 2, ..Default::default() };
        assert!(second.kind != Settings::default().kind);
        let frozen = Scale(Param::new(Tensor::ones(3)));
        frozen.freeze();
        frozen.to_dtype(DType::F16);
        let (steps, tied) =
            (Both { first: Scale(shared), second }, vec![None, Some(Scale(shared))]);
        (Net { steps, tied, frozen }, Buffer::new(Tensor::zeros(3)))
    }

    #[train]
    fn run(net: &Net, seen: &Buffer, x: Tensor![f32; 3]) -> (Tensor, Tensor) {
        let y = net.tied.iter().flatten().fold(net.steps.amplified(x), |y, step| step.once(y));
        let Pair(a, b) = Pair(x, y) + Pair(net.frozen.once(x).dropout(0.5), seen.get());
        seen.set(b * net.params().len() as i64);
        (a, b)
    }
}

#[model(__graph_only, precision = bf16)]
mod gradients {
    use tensorweld::prelude::*;

    const T: Dim = Dim::up_to(50);

    #[init]
    fn init() -> Param {
        Param::new(Tensor::randn((4, 4)))
    }

    #[train]
    fn run(weight: &Param, xs: Tensor![f32; T, 4]) -> (Tensor, Tensor) {
        let start = (Tensor::zeros(4), vec![Tensor::ones(()); 2]);
        let ((last, _), ys) = scan(start, xs, |(h, sums), x| {
            let h = (h.matmul(weight.get()) + x.dropout(0.1)).tanh();
            ((h, vec![sums[1], sums[0] + h.sum_all()]), h * sums[0])
        });
        let rounded = ys.round().with_gradient([ys], |gradient| [gradient * ys.cos()]);
        let loss = checkpoint((rounded, last), |(a, b)| (a * b).exp()).sum_all();
        let halved: Grads =
            loss.backward().into_iter().map(|(param, g)| (param, g * 0.5)).collect();
        let (slope, _) = grad(loss, (xs, last));
        (halved.only([*weight]).norm(), grad(slope.square().sum_all(), xs))
    }
}

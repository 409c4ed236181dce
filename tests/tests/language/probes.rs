//! Rust whose meaning depends on types, on scopes or on the order of evaluation.

// Odd Rust is the point.
#![allow(clippy::all, dead_code, nonstandard_style, unused_assignments)]

/// Each module's `p` must give the evaluator the number that it gives compiled.
macro_rules! probes {
    ($(mod $name:ident { $($item:tt)* })*) => {$(
        #[tensorweld::model(__graph_only)]
        mod $name {
            use tensorweld::prelude::*;

            $($item)*

            /// Two parts, since a constant of the graph has half the digits.
            #[forward]
            fn run() -> Tensor {
                Tensor::from_values([p(), (p() * 1e6).fract()])
            }
        }

        agree_with_rustc!($name);
    )*};
}

probes! {
    mod into_f64_division {
        fn ratio(a: impl Into<f64>, b: impl Into<f64>) -> f64 {
            a.into() / b.into()
        }
        fn p() -> f64 {
            ratio(1, 4)
        }
    }

    mod push_into_f64 {
        fn p() -> f64 {
            let mut v: Vec<f64> = Vec::new();
            for n in [1u32, 4] {
                v.push(n.into());
            }
            v[0] / v[1]
        }
    }

    mod local_const_pattern {
        fn p() -> f64 {
            const LAST: usize = 3;
            let mut n = 0.0;
            for i in 0..4 {
                n += match i {
                    LAST => 100.0,
                    _ => 1.0,
                };
            }
            n
        }
    }

    mod local_const_matches {
        fn p() -> f64 {
            const GLOBAL: usize = 2;
            (0..6usize).filter(|i| matches!(i % 3, GLOBAL)).count() as f64
        }
    }

    mod collect_string {
        fn p() -> f64 {
            let s: String = ["abc", "de"].into_iter().collect();
            s.len() as f64
        }
    }

    mod collect_pair {
        fn p() -> f64 {
            let (a, b): (Vec<usize>, Vec<usize>) = [(1, 2), (3, 4)].into_iter().collect();
            let [x, y] = a[..] else { panic!() };
            (x * 10 + y + b.len() * 100) as f64
        }
    }

    mod collect_option {
        fn p() -> f64 {
            let a: Option<Vec<usize>> = [Some(1), None].into_iter().collect();
            if a.is_some() { 1.0 } else { 0.0 }
        }
    }

    mod dyn_vs_inherent {
        trait L {
            fn forward(&self, x: f64) -> f64;
        }
        struct Block;
        impl Block {
            fn forward(&self, x: f64) -> f64 {
                x * 2.0
            }
        }
        impl L for Block {
            fn forward(&self, x: f64) -> f64 {
                x + Block::forward(self, x)
            }
        }
        fn p() -> f64 {
            let v: Vec<Box<dyn L>> = vec![Box::new(Block)];
            v.iter().fold(1.0, |x, l| l.forward(x))
        }
    }

    mod trait_path_vs_inherent {
        trait L {
            fn forward(&self, x: f64) -> f64;
        }
        struct Block;
        impl Block {
            fn forward(&self, x: f64) -> f64 {
                x * 2.0
            }
        }
        impl L for Block {
            fn forward(&self, x: f64) -> f64 {
                x + Block::forward(self, x)
            }
        }
        fn p() -> f64 {
            L::forward(&Block, 1.0)
        }
    }

    mod trait_default_calls_trait {
        trait L {
            fn width(&self) -> f64 {
                1.0
            }
            fn twice(&self) -> f64 {
                2.0 * self.width()
            }
        }
        struct Block;
        impl Block {
            fn width(&self) -> f64 {
                7.0
            }
        }
        impl L for Block {}
        fn p() -> f64 {
            Block.twice() + 0.0 * Block.width()
        }
    }

    mod trait_on_builtin_name {
        trait Round {
            fn round(self) -> f64;
        }
        impl Round for f64 {
            fn round(self) -> f64 {
                self.floor()
            }
        }
        fn go<T: Round>(x: T) -> f64 {
            x.round()
        }
        fn p() -> f64 {
            go(2.7)
        }
    }

    mod extend_from_mut {
        fn step(state: &mut Vec<f64>, history: &mut Vec<f64>) {
            history.extend_from_slice(state);
            state[0] += 1.0;
        }
        fn p() -> f64 {
            let (mut s, mut h) = (vec![1.0], Vec::new());
            for _ in 0..3 {
                step(&mut s, &mut h);
            }
            h[0] * 100.0 + h[1] * 10.0 + h[2]
        }
    }

    mod rest_to_vec_alias {
        fn f(v: &mut [f64]) -> f64 {
            let [_, rest @ ..] = v else { panic!() };
            let old = rest.to_vec();
            v[1] = 9.0;
            old[0]
        }
        fn p() -> f64 {
            f(&mut [1.0, 2.0])
        }
    }

    mod rest_write {
        fn p() -> f64 {
            let mut a = [1.0, 2.0, 3.0];
            let [_, rest @ ..] = &mut a;
            rest[0] = 9.0;
            a[1]
        }
    }

    mod struct_destructuring_assign {
        struct S {
            h: f64,
            c: f64,
        }
        fn cell(h: f64, c: f64) -> S {
            S { h: h + 1.0, c: c + 2.0 }
        }
        fn p() -> f64 {
            let (mut h, mut c) = (0.0, 0.0);
            for _ in 0..3 {
                S { h, c } = cell(h, c);
            }
            h * 10.0 + c
        }
    }

    mod tuple_struct_assign {
        struct S(f64, f64);
        fn p() -> f64 {
            let (mut h, mut c) = (0.0, 0.0);
            S(h, c) = S(h + 1.0, c + 2.0);
            h * 10.0 + c
        }
    }

    mod underscore_assign {
        fn p() -> f64 {
            let mut last = 0.0;
            (_, last) = (last + 1.0, 2.0);
            last
        }
    }

    mod receiver_order {
        struct S {
            v: f64,
        }
        impl S {
            fn advance(&mut self) -> f64 {
                self.v += 10.0;
                self.v
            }
            fn old(&mut self) -> f64 {
                self.v.min(self.advance())
            }
        }
        fn p() -> f64 {
            S { v: 1.0 }.old()
        }
    }

    mod copy_closure {
        fn p() -> f64 {
            let mut n = 0.0;
            let next = move |_: usize| {
                n += 1.0;
                n
            };
            let a: f64 = (0..2).map(next).sum();
            let b: f64 = (0..2).map(next).sum();
            a * 10.0 + b
        }
    }

    mod xorshift_inferred {
        fn pick(n: u32) -> u32 {
            let mut s = 2463534242;
            s ^= s << 13;
            s ^= s >> 17;
            s ^= s << 5;
            s % n
        }
        fn p() -> f64 {
            pick(1000) as f64
        }
    }

    mod xorshift_alias {
        type Seed = u32;
        fn p() -> f64 {
            let mut s: Seed = 2463534242;
            s ^= s << 13;
            s ^= s >> 17;
            s ^= s << 5;
            (s % 1000) as f64
        }
    }

    mod xorshift_mut_arg {
        fn next(s: &mut u32) -> u32 {
            *s ^= *s << 13;
            *s ^= *s >> 17;
            *s ^= *s << 5;
            *s % 1000
        }
        fn p() -> f64 {
            let mut s = 2463534242;
            next(&mut s) as f64
        }
    }

    mod deferred_let {
        fn p() -> f64 {
            let x: u8;
            x = 200;
            (x << 1) as f64
        }
    }

    mod shl_i32 {
        fn p() -> f64 {
            let n = 31;
            (1 << n) as f64
        }
    }

    mod f32_consts {
        fn p() -> f64 {
            std::f32::consts::PI as f64
        }
    }

    mod from_tuple_into {
        struct Size(usize, usize);
        impl From<(usize, usize)> for Size {
            fn from((w, h): (usize, usize)) -> Size {
                Size(h, w)
            }
        }
        fn p() -> f64 {
            let s: Size = (1, 2).into();
            s.0 as f64 + 0.0 * s.1 as f64
        }
    }

    mod into_option {
        fn f(x: impl Into<Option<f64>>) -> f64 {
            x.into().unwrap_or(3.0)
        }
        fn p() -> f64 {
            f(1.0) + f(None)
        }
    }

    mod uppercase_binding {
        fn p() -> f64 {
            let (B, T, E) = (2, 3, 4);
            (B * T * E) as f64
        }
    }

    mod into_where {
        fn half<T>(a: T, b: T) -> f64
        where
            T: Into<f64>,
        {
            a.into() / b.into()
        }
        fn p() -> f64 {
            half(1u8, 2)
        }
    }

    mod into_field {
        struct S {
            v: Vec<f64>,
        }
        fn p() -> f64 {
            let mut s = S { v: vec![] };
            s.v.extend([1u8, 8].map(|n| n.into()).into_iter().map(|x: f64| x));
            s.v[0] / s.v[1]
        }
    }

    mod into_closure {
        fn p() -> f64 {
            let v: Vec<f64> = [1u32, 4].iter().map(|&n| n.into()).collect();
            v[0] / v[1]
        }
    }

    mod into_wider {
        fn p() -> f64 {
            let a: u32 = 200u8.into();
            let b = u16::from(200u8);
            ((a << 4) + u32::from(b << 9)) as f64
        }
    }

    mod from_by_argument {
        struct Size(usize, usize);
        impl From<usize> for Size {
            fn from(n: usize) -> Size {
                Size(n, n)
            }
        }
        impl From<(usize, usize)> for Size {
            fn from((w, h): (usize, usize)) -> Size {
                Size(h, w)
            }
        }
        fn area(size: impl Into<Size>) -> usize {
            let Size(a, b) = size.into();
            a * 10 + b
        }
        fn p() -> f64 {
            (area(3) * 10_000 + area((1, 2)) * 100 + area(Size::from(Size(4, 5)))) as f64
        }
    }

    mod from_for_built_in {
        struct Rate(f64);
        impl From<Rate> for f64 {
            fn from(rate: Rate) -> f64 {
                rate.0 * 2.0
            }
        }
        fn p() -> f64 {
            let a: f64 = Rate(1.0).into();
            a + f64::from(Rate(10.0)) + f64::from(1u8) / f64::from(4u8)
        }
    }

    mod operator_by_argument {
        use std::ops::Mul;
        #[derive(Clone, Copy)]
        struct V(f64);
        impl V {
            fn mul(self, _: V) -> V {
                V(0.0)
            }
        }
        impl Mul<f64> for V {
            type Output = V;
            fn mul(self, k: f64) -> V {
                V(self.0 * k)
            }
        }
        impl Mul for V {
            type Output = V;
            fn mul(self, v: V) -> V {
                V(self.0 + v.0)
            }
        }
        fn p() -> f64 {
            (V(2.0) * 3.0 * V(1.0)).0 + V(1.0).mul(V(1.0)).0
        }
    }

    mod const_before_use {
        fn p() -> f64 {
            let n = [0.5; WIDTH].len();
            const WIDTH: usize = HALF * 2;
            const HALF: usize = 2;
            {
                const HALF: usize = 7;
                format!("{HALF}{WIDTH}").len() as f64 + n as f64
            }
        }
    }

    mod lowercase_const {
        const last: usize = 2;
        fn p() -> f64 {
            (0..4)
                .map(|i| match i {
                    last => 10.0,
                    _ => 1.0,
                })
                .sum()
        }
    }

    mod glob_const {
        use std::f64::consts::*;
        fn p() -> f64 {
            let F32 = 2.0;
            E * F32
        }
    }

    mod two_globs {
        use DType::*;
        use Kind::*;
        enum Kind {
            Plain,
            Gated,
        }
        fn p() -> f64 {
            let widths = [(Plain, F16), (Gated, F32)].map(|it| match it {
                (Gated, F16) => 1.0,
                (_, F32) => 10.0,
                _ => 100.0,
            });
            widths[0] + widths[1]
        }
    }

    mod collect_by_impl {
        struct Total(f64);
        impl FromIterator<f64> for Total {
            fn from_iter<I: IntoIterator<Item = f64>>(all: I) -> Total {
                Total(all.into_iter().sum::<f64>() + 1.0)
            }
        }
        fn p() -> f64 {
            [1.0, 2.0].into_iter().collect::<Total>().0
        }
    }

    mod collect_returned {
        fn joined() -> String {
            ["ab", "cde"].into_iter().collect()
        }
        fn p() -> f64 {
            joined().len() as f64
        }
    }

    mod unzip_string {
        fn p() -> f64 {
            let (a, b): (String, Vec<u8>) = [("ab", 1), ("cde", 2)].into_iter().unzip();
            (a.len() * 10 + b.len()) as f64
        }
    }

    mod empty_sum {
        fn p() -> f64 {
            let none: Vec<f64> = vec![];
            let mut v = vec![1.0];
            v.push(none.iter().product());
            v.push(none.iter().sum());
            v[1] / 2.0 + v[2]
        }
    }

    mod default_by_use {
        fn p() -> f64 {
            let mut v = vec![0.5];
            v.push(Default::default());
            let mut n = Default::default();
            n += 3u8;
            let n: u8 = n;
            v[1] + f64::from(n)
        }
    }

    mod generic_vs_inherent {
        trait L {
            fn forward(&self) -> f64;
        }
        trait Deep: L {}
        struct Block;
        impl Block {
            fn forward(&self) -> f64 {
                1.0
            }
        }
        impl L for Block {
            fn forward(&self) -> f64 {
                2.0
            }
        }
        impl Deep for Block {}
        struct Stack<T>(Vec<T>);
        impl<T: Deep> Stack<T> {
            fn run(&self) -> f64 {
                self.0.iter().map(|l| l.forward() + T::forward(l)).sum()
            }
        }
        fn hidden() -> impl L {
            Block
        }
        fn p() -> f64 {
            Stack(vec![Block]).run() * 100.0 + hidden().forward() * 10.0 + Block.forward()
        }
    }

    mod trait_const_vs_inherent {
        trait L {
            const N: usize = 1;
            fn make() -> usize {
                3
            }
            fn n(&self) -> usize {
                Self::N + Self::make()
            }
        }
        struct Block;
        impl Block {
            const N: usize = 50;
            fn make() -> usize {
                700
            }
        }
        impl L for Block {}
        fn p() -> f64 {
            (Block.n() + Block::N + Block::make()) as f64
        }
    }

    mod two_traits {
        trait A {
            fn f(&self) -> f64 {
                1.0
            }
        }
        trait B {
            fn f(&self) -> f64 {
                2.0
            }
        }
        struct S;
        impl A for S {}
        impl B for S {}
        fn b(s: &dyn B) -> f64 {
            s.f()
        }
        fn p() -> f64 {
            A::f(&S) * 10.0 + b(&S)
        }
    }

    mod dyn_in_field {
        trait L {
            fn f(&self) -> f64;
        }
        struct Block;
        impl Block {
            fn f(&self) -> f64 {
                1.0
            }
        }
        impl L for Block {
            fn f(&self) -> f64 {
                2.0
            }
        }
        type Layers = Vec<Option<Box<dyn L>>>;
        struct Net {
            layers: Layers,
        }
        fn p() -> f64 {
            let net = Net { layers: vec![Some(Box::new(Block)), None] };
            let mut sum = Block.f();
            for (i, l) in net.layers.iter().enumerate() {
                if let Some(l) = l {
                    sum += l.f() * (10 + i) as f64;
                }
            }
            sum
        }
    }

    mod trait_by_width {
        trait Bits {
            fn bits(self) -> f64;
        }
        impl Bits for u8 {
            fn bits(self) -> f64 {
                8.0
            }
        }
        impl Bits for u32 {
            fn bits(self) -> f64 {
                32.0
            }
        }
        fn p() -> f64 {
            1u8.bits() * 100.0 + 1u32.bits()
        }
    }

    mod inherent_by_path {
        trait Round {
            fn round(self) -> f64;
        }
        impl Round for f64 {
            fn round(self) -> f64 {
                self.floor()
            }
        }
        fn p() -> f64 {
            f64::round(2.7) * 10.0 + Round::round(2.7)
        }
    }

    mod shared_from_mut {
        fn copy(v: &[f64]) -> Vec<f64> {
            let mut out = vec![];
            out.extend(v);
            out
        }
        fn f(v: &mut Vec<f64>) -> f64 {
            let old = copy(v);
            v[0] = 5.0;
            old[0]
        }
        fn p() -> f64 {
            f(&mut vec![1.0])
        }
    }

    mod sub_slice_write {
        fn bump(v: &mut [f64]) {
            v[0] += 10.0;
            v[1..].reverse();
        }
        fn p() -> f64 {
            let mut a = vec![1.0, 2.0, 3.0, 4.0];
            bump(&mut a[1..]);
            a[..2].swap(0, 1);
            for x in &mut a[2..] {
                *x *= 2.0;
            }
            a.iter().fold(0.0, |all, x| all * 10.0 + x)
        }
    }

    mod swap_borrows {
        fn p() -> f64 {
            let (mut a, mut b) = (1.0, 2.0);
            let (mut x, mut y) = (&mut a, &mut b);
            std::mem::swap(&mut x, &mut y);
            *x += 5.0;
            *y += 2.0;
            a * 10.0 + b
        }
    }

    mod nested_assign {
        struct S {
            h: (f64, f64),
            c: f64,
            d: f64,
        }
        fn p() -> f64 {
            let (mut v, c);
            v = [0.0; 2];
            S { h: (v[1], _), c, .. } = S { h: (1.0, 2.0), c: 3.0, d: 4.0 };
            [.., v[0]] = [5.0, 6.0];
            v[0] * 100.0 + v[1] * 10.0 + c
        }
    }

    mod receiver_struct {
        #[derive(Clone, Copy)]
        struct V(f64);
        impl V {
            fn minus(self, other: V) -> f64 {
                self.0 - other.0
            }
        }
        fn p() -> f64 {
            let mut v = V(1.0);
            v.minus({
                v.0 = 5.0;
                v
            })
        }
    }

    mod cloned_closure {
        fn twice(mut f: impl FnMut() -> f64) -> f64 {
            f() + f()
        }
        fn p() -> f64 {
            let mut n = 0.0;
            let mut next = move || {
                n += 1.0;
                n
            };
            let mut other = next.clone();
            twice(&mut next) * 1000.0 + twice(next) * 100.0 + next() * 10.0 + other()
        }
    }

    mod guard_each_case {
        fn p() -> f64 {
            match (0, 3) {
                (a, _) | (_, a) if a > 0 => a as f64,
                _ => -1.0,
            }
        }
    }

    mod some_rest {
        fn p() -> f64 {
            [None, Some(1)].iter().filter(|it| matches!(it, Some(..))).count() as f64
        }
    }

    mod width_from_field {
        struct Rng {
            state: u16,
        }
        fn p() -> f64 {
            let mut s = 40000;
            s <<= 1;
            let rng = Rng { state: s };
            rng.state as f64
        }
    }

    mod width_from_push {
        fn p() -> f64 {
            let mut v = Vec::new();
            v.push(200 << 1);
            v.push(!0);
            let v: Vec<u8> = v;
            f64::from(v[0]) + f64::from(v[1])
        }
    }

    mod width_from_closure {
        fn p() -> f64 {
            let shift = |x| x << 7;
            f64::from(shift(3u8))
        }
    }

    mod width_from_generic {
        fn first<T: Copy>(all: &[T]) -> T {
            all[0]
        }
        fn p() -> f64 {
            let x: u8 = first(&[129 << 1]);
            f64::from(x)
        }
    }

    mod cast_by_alias {
        type Small = u8;
        type Real = f64;
        fn p() -> f64 {
            let n = 300;
            (n as Small) as Real / 8.0 + Small::MAX as Real
        }
    }

    mod abs_diff_width {
        fn p() -> f64 {
            ((-100i8).abs_diff(100) << 1) as f64
        }
    }

    mod f32_arithmetic {
        use std::f32::consts::{PI, TAU};
        fn p() -> f64 {
            ((PI * 1e8 + 1.0 - TAU * 5e7) as f64) + 0.5
        }
    }

    mod ordered_dtypes {
        fn p() -> f64 {
            f64::from(u8::from(DType::F32 < DType::I64) + 2 * u8::from(DType::I64 < DType::F32))
        }
    }

    mod wide_literal_in_api {
        fn p() -> f64 {
            let n = 3;
            Tensor::zeros(1 << n).size(0).bound() as f64
        }
    }
}

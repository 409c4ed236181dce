//! PyTorch's answers and gradients, from `tests/cases`, through `#[model]` on every device.

/// The files of the case with this name.
macro_rules! case {
    ($name:ident) => {
        crate::case::Case::new(
            stringify!($name),
            include_bytes!(concat!("../../cases/", stringify!($name), ".safetensors")),
        )
    };
}

/// A model with an entry point for each case, and the test that calls them all. A case is its
/// inputs, its result's shape with the inputs that get gradients if any do, and its expression.
macro_rules! cases {
    (use $($library:ident)::+; $($rest:tt)*) => {
        cases!(@ [use $($library)::+;] $($rest)*);
    };
    (@ [$($import:tt)*] $(
        $name:ident($($input:ident: $dtype:ident[$($size:literal),*]),*)
        $(-> [$($result:literal),*] for $($wrt:ident),+)? => $expression:expr;
    )*) => {
        #[tensorweld::model]
        mod compiled {
            use tensorweld::prelude::*;
            $($import)*

            #[allow(dead_code)]
            fn stack(parts: impl IntoIterator<Item = Tensor>) -> Tensor {
                Tensor::stack(parts, 0)
            }

            /// The gradients, end to end, of the result's product with the cotangent.
            fn gradients(result: Tensor, cotangent: Tensor, wrt: Vec<Tensor>) -> Tensor {
                let gradients = grad((result * cotangent).sum_all(), wrt).into_iter();
                Tensor::cat(gradients.map(|g| g.to_dtype(DType::F32).reshape(-1)), 0)
            }

            $(#[forward]
            fn $name(
                $($input: Tensor![$dtype; $($size),*],)*
                $(cotangent: Tensor![f32; $($result),*])?
            ) -> (Tensor, Tensor) {
                let result = $expression;
                let all = [Tensor::zeros(0), $(gradients(result, cotangent, vec![$($wrt),+]))?];
                (result, all[all.len() - 1])
            })*
        }

        pub const NAMES: &[&str] = &[$(stringify!($name)),*];

        fn agree_with_pytorch(backend: tensorweld_tests::Backend) {
            #[allow(unused_imports)]
            use tensorweld::bf16;
            let mut model = backend.build(compiled::Model::builder());
            let mut failures = Vec::new();
            $(
                let case = case!($name);
                let (result, gradients) = model.$name(
                    $(case.input::<$dtype>(stringify!($input)),)*
                    $(case.cotangent(&[$($result),*]))?
                ).unwrap();
                failures.extend(case.check_result(&result).err());
                failures.extend(case.check_gradients(&gradients.to_vec().unwrap()).err());
            )*
            assert!(failures.is_empty(), "{}", failures.join("\n"));
        }

        tensorweld_tests::on_each_device!(agree_with_pytorch);
    };
    ($($rest:tt)*) => {
        cases!(@ [] $($rest)*);
    };
}

mod architectures;
mod arrangements;
mod attention;
mod case;
mod edges;
mod elementwise;
mod experts;
mod layers;
mod mixers;
mod singular;
mod stateful;

#[test]
fn every_case_is_run() {
    let run = [
        elementwise::NAMES,
        arrangements::NAMES,
        attention::NAMES,
        experts::NAMES,
        layers::NAMES,
        stateful::NAMES,
    ]
    .concat();
    let missing: Vec<_> = case::names().filter(|name| !run.contains(name)).collect();
    assert!(missing.is_empty(), "no model has {missing:?}");
}

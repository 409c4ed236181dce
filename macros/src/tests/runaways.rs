//! Loops in which each turn costs more than the last. Counting only their turns, they would run
//! for hours, or out of memory.

use super::evaluate;

macro_rules! runaways {
    ($($name:ident: $body:literal => $message:literal;)*) => {$(
        #[test]
        fn $name() {
            let source = concat!(
                "mod m { use tensorweld::prelude::*; #[forward] fn run(mut x: Tensor![f32]) {",
                "let (mut list, mut all) = (vec![0], Vec::new());", $body, "} }"
            );
            let errors = evaluate(source).unwrap_err();
            assert!(errors.iter().any(|error| error.contains($message)), "{errors:?}");
        }
    )*};
}

runaways! {
    copies: "loop { all.push(list.clone()); list.push(1); }" => "did not finish";
    insertions: "loop { list.insert(0, 1); }" => "did not finish";
    windows: "list.resize(900_000, 0); list.windows(450_000).count();" => "did not finish";
    comparisons: "for _ in 0..60 { list = vec![list.clone(), list]; } list == list;" => "did not finish";
    printing: "for _ in 0..60 { list = vec![list.clone(), list]; } list.to_string();" => "did not finish";
    gradients: "loop { x = x.sin(); grad(x, x); }" => "did not finish";
    axes: "for _ in 0..100 { x = x.unsqueeze(0); }" => "more than 64 axes";
}

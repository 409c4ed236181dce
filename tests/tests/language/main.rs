//! What models may be written in, and that what is written in it learns.

/// Tests that the evaluator and rustc make the same graphs of each of these models.
macro_rules! agree_with_rustc {
    ($($model:ident),*) => {$(
        #[test]
        fn $model() {
            let (evaluated, compiled) = ($model::__GRAPH, $model::__record().unwrap().to_string());
            let mut lines = evaluated.lines().zip(compiled.lines());
            assert_eq!(lines.find(|(ours, theirs)| ours != theirs), None);
            assert_eq!(evaluated.len(), compiled.len());
        }
    )*};
}

mod libraries;
mod programs;
mod random;
mod subset;
mod training;

//! What models may be written in, and that what is written in it learns.

/// Tests that the evaluator and rustc make the same graphs of each of these models.
macro_rules! agree_with_rustc {
    ($($model:ident),*) => {$(
        #[test]
        fn $model() {
            crate::assert_same_graphs($model::__GRAPH, &$model::__record().unwrap().to_string());
        }
    )*};
}

mod configs;
mod eager;
mod kernels;
mod libraries;
mod optimizers;
mod probes;
mod programs;
mod quantization;
mod random;
mod source;
mod subset;
mod training;

fn assert_same_graphs(evaluated: &str, compiled: &str) {
    // Checks are numbered by their source lines, which only the evaluator knows.
    let unnumbered = |line: &str| match line.split_once("= check ") {
        Some((before, after)) => before.to_owned() + after.trim_start_matches(char::is_numeric),
        None => line.to_owned(),
    };
    let mut lines = evaluated.lines().map(unnumbered).zip(compiled.lines().map(unnumbered));
    assert_eq!(lines.find(|(ours, theirs)| ours != theirs), None);
    assert_eq!(evaluated.lines().count(), compiled.lines().count());
}

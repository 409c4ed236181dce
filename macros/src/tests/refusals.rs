//! Rust that panics, or that the evaluator would misread, fails the build.

use super::evaluate;

#[test]
fn each_is_an_error_that_names_its_cause() {
    let cases = [
        ("let s: HashSet<usize> = [1, 1].into_iter().collect();", "a `HashSet`"),
        (
            "[(1, 2)].into_iter().collect::<std::collections::BTreeMap<_, _>>().len();",
            "a `BTreeMap`",
        ),
        ("let (a, b): (HashSet<u8>, Vec<u8>) = [(1, 2)].into_iter().unzip();", "a `HashSet`"),
        ("let s: HashSet<u8> = [1, 1].into();", "a `HashSet`"),
        ("vec![1.0, #[cfg(feature = \"big\")] 10.0];", "`#[cfg]`"),
        ("[1.0, #[cfg(test)] 10.0].len();", "`#[cfg]`"),
        ("drop(#[cfg(test)] 1, #[cfg(not(test))] 2);", "`#[cfg]`"),
        ("let f = |#[cfg(test)] a: u8| 1;", "`#[cfg]`"),
        ("let n = 32; 1u32 << n;", "32 bits by 32"),
        ("let n = 8; let x: i8 = 1 >> n;", "8 bits by 8"),
        ("5usize.clamp(8, 2);", "bounds of `clamp`"),
        ("1f64.clamp(f64::NAN, 2.0);", "bounds of `clamp`"),
        ("let mut n = 100_000; n *= n;", "does not fit in i32"),
        ("let mut n = 1; n -= 2; [0.5].get(n % 1 + 0usize);", "does not fit in usize"),
    ];
    for (body, cause) in cases {
        let source =
            format!("mod m {{ use std::collections::HashSet; #[forward] fn run() {{ {body} }} }}");
        let errors = evaluate(&source).err().unwrap_or_else(|| panic!("`{body}` builds"));
        assert!(errors[0].contains(cause), "`{body}`: {errors:?}");
    }
}

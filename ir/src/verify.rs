//! Runs the verifier of each form as it is made.
//!
//! The `verify` feature turns this on. Tests and fuzzers have it; users' builds do not pay for it.

use std::fmt::Display;

/// What is wrong with a form, if anything.
pub type Verdict = Result<(), String>;

/// Fails a verifier with a formatted message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}
pub(crate) use ensure;

/// # Panics
/// With the `verify` feature, if `verifier` finds a fault in what `pass` made of `form`.
pub fn verify(pass: &str, verifier: impl FnOnce() -> Verdict, form: &dyn Display) {
    if cfg!(feature = "verify")
        && let Err(fault) = verifier()
    {
        panic!("after `{pass}`, {fault}:\n{form}");
    }
}

/// The form that `pass` made, [verified](verify).
pub(crate) fn verified<F: Display>(pass: &str, form: F, verifier: impl FnOnce(&F) -> Verdict) -> F {
    verify(pass, || verifier(&form), &form);
    form
}

//! What a user meets at build time.

/// `TRYBUILD=overwrite` records the snapshots anew.
#[test]
fn diagnostics() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}

//! What the CUDA skeletons must avoid, since the emulator's compiler does not share NVRTC's faults.

use std::fs;
use std::path::Path;

/// Whether a branch that may be discarded has a loop with braces as its body, with no braces of its own.
/// NVRTC (12.8 and 13.0) then drops the next statement too, if that is an unrolled loop.
fn has_bare_loop(line: &str) -> bool {
    ["if constexpr", "else "].iter().flat_map(|start| line.match_indices(start)).any(|(at, _)| {
        line[at..].split_once('{').is_some_and(|(head, _)| {
            let is_loop = ["EACH(", "for (", "while ("].iter().any(|word| head.contains(word));
            is_loop && head.ends_with(") ")
        })
    })
}

#[test]
fn no_discarded_branch_is_a_bare_loop() {
    assert!(has_bare_loop("if constexpr (N > 0) EACH(i, 4) {"));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../codegen-cuda/src/kernels");
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let text = fs::read_to_string(&path).unwrap();
        let found = text.lines().find(|line| has_bare_loop(line));
        assert_eq!(found, None, "in {}", path.display());
    }
}

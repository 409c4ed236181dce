//! For a test that must not share a device, or the allocator, with others.

use std::process::Command;
use std::{env, thread};

const IN_CHILD: &str = "TENSORWELD_TEST_IS_ALONE";

/// Whether this test has its process to itself. If not, it has just passed in one that it had.
pub fn is_alone() -> bool {
    if env::var_os(IN_CHILD).is_some() {
        return true;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let output = child.env(IN_CHILD, "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
    false
}

//! Indented source text.

use std::fmt::{Arguments, Write};

#[derive(Default)]
pub struct Text {
    source: String,
    pub depth: usize,
}

impl Text {
    pub fn line(&mut self, line: Arguments) {
        for line in line.to_string().split('\n') {
            let indent = if line.is_empty() { 0 } else { 4 * self.depth };
            let _ = writeln!(self.source, "{:indent$}{line}", "");
        }
    }

    pub fn finish(self) -> String {
        self.source
    }
}

/// Adds a formatted line.
macro_rules! emit {
    ($text:expr, $($format:tt)*) => {
        $text.line(format_args!($($format)*))
    };
}

/// Adds a formatted heading, and braces around the lines that `$inside` adds.
macro_rules! block {
    ($text:expr, $heading:literal => $inside:block) => {{
        $text.line(format_args!("{} {{", format_args!($heading)));
        $text.depth += 1;
        $inside;
        $text.depth -= 1;
        $text.line(format_args!("}}"));
    }};
}

pub(crate) use {block, emit};

//! Joins the tutorial's Rust blocks into the program that they make up, for a doctest to compile.

use std::path::Path;
use std::{env, fs};

const TUTORIAL: &str = "../../docs/tutorial.md";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={TUTORIAL}");
    let page = fs::read_to_string(TUTORIAL)?;
    let program: String =
        page.split("```").filter_map(|block| block.strip_prefix("rust")).collect();
    let doctest = format!("```no_run,standalone_crate{program}```");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("tutorial.md"), doctest)?)
}

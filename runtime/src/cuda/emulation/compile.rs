//! Compiling for the emulator with g++. Libraries are kept, by content, beside the running test.

use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs};

use tensorweld_nvrtc::Cache;

use crate::cuda::driver::Unit;
use crate::{Error, Result};

const INTERFACE: &str = include_str!("block.h");

const COMMON: &str = "-std=c++17 -shared -fPIC -pipe -ffp-contract=off -fno-strict-aliasing -fwrapv \
                      -fno-exceptions -fno-math-errno";

/// The sanitizers' own libraries are left out: `block.cpp` answers the calls that they insert.
const CHECKED: &str = "-Og -DTW_HOST -w -fno-gnu-unique -fvisibility=hidden -nostdlib \
                       -fsanitize=thread,alignment,bounds,integer-divide-by-zero \
                       --param=tsan-instrument-func-entry-exit=0";

/// The path of the library that runs blocks.
pub(super) fn block_runner() -> Result<&'static str> {
    static BUILT: OnceLock<Result<String>> = OnceLock::new();
    let source = || [INTERFACE, include_str!("block.cpp"), include_str!("warp.cpp")].concat();
    BUILT.get_or_init(|| library(&source(), "-O2", &[])).as_deref().map_err(Error::clone)
}

/// The path of a library with the unit's kernels.
pub(super) fn unit(unit: &Unit) -> Result<String> {
    let exports: String =
        unit.functions.iter().map(|name| format!("\nTW_EXPORT({name})")).collect();
    let source = [INTERFACE, include_str!("cuda.h"), unit.source, &exports, "\n"].concat();
    library(&source, CHECKED, &[block_runner()?, "-lm", "-lc", "-lgcc"])
}

fn library(source: &str, flags: &str, libraries: &[&str]) -> Result<String> {
    static BUILDS: AtomicUsize = AtomicUsize::new(0);
    let key = Cache::key(&[source, COMMON, flags, &libraries.concat()].map(str::as_bytes));
    let library = folder()?.join(format!("{key}.so"));
    if !library.exists() {
        let build = format!("{}-{}", process::id(), BUILDS.fetch_add(1, Relaxed));
        let (partial, file) = (library.with_extension(build), library.with_extension("cpp"));
        fs::write(&partial, source).and_then(|()| fs::rename(&partial, &file)).map_err(describe)?;
        let output = Command::new("g++")
            .args(COMMON.split(' ').chain(flags.split(' ')))
            .arg(&file)
            .args(libraries)
            .arg("-o")
            .arg(&partial)
            .output()
            .map_err(|error| describe(error).during("emulating CUDA needs g++"))?;
        if !output.status.success() {
            let log = String::from_utf8_lossy(&output.stderr);
            let log: Vec<&str> = log.lines().take(40).collect();
            return Err(Error::device(format!("g++ failed:\n{}", log.join("\n"))));
        }
        fs::rename(partial, &library).map_err(describe)?;
    }
    Ok(library.to_string_lossy().into_owned())
}

fn folder() -> Result<PathBuf> {
    let folder = env::current_exe().map_err(describe)?.with_file_name("emulated");
    fs::create_dir_all(&folder).map_err(describe)?;
    Ok(folder)
}

pub(super) fn describe(error: impl std::error::Error) -> Error {
    Error::device(error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

//! Compiling generated CPU kernels while a test runs, into a library that the test then loads.

use std::any::TypeId;
use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::SystemTime;
use std::{env, fs};

use libloading::Library;
use tensorweld_nvrtc::Cache;
use tensorweld_runtime::embed::cpu::{Call, Kernel};

/// The kernels that `source` defines.
pub fn kernels(source: &str) -> &'static [Kernel] {
    static RUNTIME: LazyLock<PathBuf> = LazyLock::new(own_runtime);
    let export = "#[unsafe(no_mangle)] pub fn export() -> &'static [Kernel] { KERNELS }";
    exported(&format!("{source}\n{export}"), &RUNTIME).unwrap_or_else(|log| panic!("{log}"))
}

/// The build of the runtime that this test is linked with. Cargo keeps others beside it, whose
/// types may be laid out differently and have other ids.
fn own_runtime() -> PathBuf {
    let files = fs::read_dir(dependencies()).unwrap().map(|entry| entry.unwrap().path());
    let is_runtime =
        |name: &str| name.starts_with("libtensorweld_runtime-") && name.ends_with(".rlib");
    let mut builds: Vec<PathBuf> =
        files.filter(|path| is_runtime(&path.file_name().unwrap().to_string_lossy())).collect();
    builds.sort_by_key(|path| Reverse(modified(path)));
    let probe = "#[unsafe(no_mangle)] pub fn export() -> std::any::TypeId { std::any::TypeId::of::<Call>() }";
    let own = builds.into_iter().find(|build| exported(probe, build) == Ok(TypeId::of::<Call>()));
    own.expect("the runtime's rlib is beside the test")
}

/// What the `export` function of `source` returns, which must be a `T`; or the compiler's errors.
fn exported<T>(source: &str, runtime: &Path) -> Result<T, String> {
    let source = format!("use tensorweld_runtime::embed::cpu::*;\n{source}");
    let key =
        Cache::key(&[source.as_bytes(), format!("{runtime:?}{:?}", modified(runtime)).as_bytes()]);
    let folder = dependencies().join("recorded");
    let library = folder.join(format!("{key}{}", env::consts::DLL_SUFFIX));
    if !library.exists() {
        fs::create_dir_all(&folder).unwrap();
        let build = tempfile::tempdir_in(&folder).unwrap();
        let (file, output) = (build.path().join("kernels.rs"), build.path().join("kernels"));
        fs::write(&file, source).unwrap();
        let result = Command::new(env!("TENSORWELD_TESTS_RUSTC"))
            .args(["--edition=2024", "--crate-type=cdylib", "-Copt-level=2", "-Cstrip=symbols"])
            .arg(format!("-Ldependency={}", dependencies().display()))
            .arg(format!("--extern=tensorweld_runtime={}", runtime.display()))
            .args([&file, Path::new("-o"), &output])
            .output()
            .unwrap();
        fs::rename(file, library.with_extension("rs")).unwrap();
        if !result.status.success() {
            return Err(String::from_utf8_lossy(&result.stderr).into_owned());
        }
        fs::rename(output, &library).unwrap();
    }
    // SAFETY: the library was made by this compiler from the source above, and is never closed.
    unsafe {
        let library = Box::leak(Box::new(Library::new(&library).unwrap()));
        Ok(library.get::<fn() -> T>("export").unwrap()())
    }
}

fn dependencies() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().to_owned()
}

fn modified(path: &Path) -> SystemTime {
    path.metadata().and_then(|metadata| metadata.modified()).unwrap()
}

//! Where NVRTC may be installed.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// CUDA 12 comes first because its output loads on more drivers.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_120_0.dll", "nvrtc64_130_0.dll"]
} else {
    &["libnvrtc.so.12", "libnvrtc.so.13", "libnvrtc.so"]
};

/// Where [`candidates`] looks besides the loader's path, for people.
pub(crate) const PLACES: &str = "CUDA_PATH, CUDA_ROOT, CUDA_HOME, NVIDIA's wheels under \
    VIRTUAL_ENV, CONDA_PREFIX and the python3 on PATH, and /usr/local/cuda";

/// The libraries to try, best first. A bare name is left to the system's loader.
pub(crate) fn candidates() -> Vec<PathBuf> {
    let variables = |names: &[&str]| -> Vec<PathBuf> {
        names.iter().filter_map(env::var_os).filter(|v| !v.is_empty()).map(PathBuf::from).collect()
    };
    let toolkits = variables(&["CUDA_PATH", "CUDA_ROOT", "CUDA_HOME"]);
    let mut pythons = variables(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    pythons.extend(python_on_path());

    let mut found: Vec<PathBuf> = toolkits.iter().flat_map(|root| libraries_under(root)).collect();
    found.extend(NAMES.iter().map(PathBuf::from));
    for prefix in pythons {
        found.extend(site_packages(&prefix).iter().flat_map(|root| libraries_under(root)));
        found.extend(libraries_under(&prefix));
    }
    found.extend(libraries_under(Path::new("/usr/local/cuda")));
    found
}

/// The built-ins libraries beside `library`. NVRTC opens its own by bare name, which fails outside
/// the loader's path unless it is open already.
pub(crate) fn builtins(library: &Path) -> Vec<PathBuf> {
    let is_builtins = |name: &str| {
        name.starts_with("libnvrtc-builtins.so.") || name.starts_with("nvrtc-builtins64_")
    };
    let mut paths = library.parent().map(children).unwrap_or_default();
    paths.retain(|path| path.file_name().and_then(|name| name.to_str()).is_some_and(is_builtins));
    paths
}

/// NVRTC in a toolkit, or in a folder into which NVIDIA's wheels were installed.
fn libraries_under(root: &Path) -> Vec<PathBuf> {
    let packages = ["", "nvidia/cuda_nvrtc", "nvidia/cu13"].map(|package| root.join(package));
    let folders =
        packages.iter().flat_map(|p| ["lib64", "lib", "bin", "bin/x64"].map(|f| p.join(f)));
    folders
        .flat_map(|folder| NAMES.iter().map(move |name| folder.join(name)))
        .filter(|path| path.is_file())
        .collect()
}

/// The prefix of the interpreter that `python3` would run.
fn python_on_path() -> Option<PathBuf> {
    let bin = env::split_paths(&env::var_os("PATH")?).find(|bin| bin.join("python3").is_file())?;
    bin.parent().map(Path::to_owned)
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let mut versions =
        [prefix.join("lib"), prefix.join("local/lib")].map(|lib| children(&lib)).concat();
    versions
        .retain(|path| path.file_name().is_some_and(|n| n.to_string_lossy().starts_with("python")));
    versions.push(prefix.join("Lib"));
    versions.iter().flat_map(|v| [v.join("site-packages"), v.join("dist-packages")]).collect()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn wheels_are_found_with_their_builtins() {
        let prefix = tempfile::tempdir().unwrap();
        let lib = prefix.path().join("lib/python3.12/site-packages/nvidia/cu13/lib");
        fs::create_dir_all(&lib).unwrap();
        for name in ["libnvrtc.so.13", "libnvrtc-builtins.so.13.0", "libnvrtc-builtins.alt.so.13.0"]
        {
            fs::write(lib.join(name), "").unwrap();
        }
        let found: Vec<_> =
            site_packages(prefix.path()).iter().flat_map(|p| libraries_under(p)).collect();
        assert_eq!(found, [lib.join("libnvrtc.so.13")]);
        assert_eq!(builtins(&found[0]), [lib.join("libnvrtc-builtins.so.13.0")]);
    }
}

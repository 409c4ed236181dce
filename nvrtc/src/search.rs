//! Where NVRTC may be installed.

use std::collections::HashSet;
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
    VIRTUAL_ENV, CONDA_PREFIX, the Pythons on PATH, pyenv's and the user's own packages, and /usr/local/cuda";

/// The libraries to try, best first. A bare name is left to the system's loader.
pub(crate) fn candidates() -> Vec<PathBuf> {
    let variables = |names: &[&str]| -> Vec<PathBuf> {
        names.iter().filter_map(env::var_os).filter(|v| !v.is_empty()).map(PathBuf::from).collect()
    };
    let toolkits = variables(&["CUDA_PATH", "CUDA_ROOT", "CUDA_HOME"]);
    let mut pythons = variables(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    let path = env::var_os("PATH").unwrap_or_default();
    pythons.extend(env::split_paths(&path).flat_map(|folder| python_prefixes(&folder)));
    pythons.extend(variables(&["PYTHONUSERBASE"]));
    pythons.extend(variables(&["APPDATA"]).iter().flat_map(|data| children(&data.join("Python"))));
    pythons.extend(variables(&["HOME"]).iter().map(|home| home.join(".local")));

    let mut found: Vec<PathBuf> = toolkits.iter().flat_map(|root| libraries_under(root)).collect();
    found.extend(NAMES.iter().map(PathBuf::from));
    for prefix in pythons {
        found.extend(site_packages(&prefix).iter().flat_map(|root| libraries_under(root)));
        found.extend(libraries_under(&prefix));
    }
    found.extend(libraries_under(Path::new("/usr/local/cuda")));
    let mut seen = HashSet::new();
    found.retain(|path| seen.insert(path.clone()));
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
    let folders = packages
        .iter()
        .flat_map(|p| ["lib64", "lib", "bin", "bin/x64", "bin/x86_64"].map(|f| p.join(f)));
    folders
        .flat_map(|folder| NAMES.iter().map(move |name| folder.join(name)))
        .filter(|path| path.is_file())
        .collect()
}

/// The installations of the Python in this folder of `PATH`, if it has one.
fn python_prefixes(folder: &Path) -> Vec<PathBuf> {
    let names = ["python3", "python", "python.exe", "python.bat"];
    let Some(parent) = folder.parent().filter(|_| names.iter().any(|it| folder.join(it).is_file()))
    else {
        return Vec::new();
    };
    if folder.ends_with("shims") {
        // pyenv's, and those of asdf and mise.
        return ["versions", "installs/python"]
            .iter()
            .flat_map(|all| children(&parent.join(all)))
            .collect();
    }
    // On Windows the interpreter is at the top of an installation, and in `Scripts` of an environment.
    vec![parent.to_owned(), folder.to_owned()]
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let mut versions =
        [prefix.join("lib"), prefix.join("local/lib")].map(|lib| children(&lib)).concat();
    versions
        .retain(|path| path.file_name().is_some_and(|n| n.to_string_lossy().starts_with("python")));
    // On Windows, an installation and then the user's own packages.
    versions.extend([prefix.join("Lib"), prefix.to_owned()]);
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

    #[test]
    fn wheels_are_found_through_any_python() {
        for (python, packages) in [
            ("Python312/python.exe", "Python312/Lib/site-packages/nvidia/cu13/bin/x86_64"),
            ("env/Scripts/python.exe", "env/Lib/site-packages/nvidia/cuda_nvrtc/bin"),
            (
                "pyenv/shims/python3",
                "pyenv/versions/3.12.1/lib/python3.12/site-packages/nvidia/cu13/lib",
            ),
        ] {
            let root = tempfile::tempdir().unwrap();
            let (python, library) =
                (root.path().join(python), root.path().join(packages).join(NAMES[0]));
            for file in [&python, &library] {
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, "").unwrap();
            }
            let packages = python_prefixes(python.parent().unwrap())
                .into_iter()
                .flat_map(|it| site_packages(&it));
            assert_eq!(Vec::from_iter(packages.flat_map(|it| libraries_under(&it))), [library]);
        }
    }
}

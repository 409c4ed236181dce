//! Where a new crate gets Tensorweld from.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::Value;
use tensorweld_hub::Result;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The crates that `tensorweld-serve` needs, each without its `tensorweld`.
const PARTS: [&str; 11] = [
    "",
    "-codegen-cpu",
    "-codegen-cuda",
    "-gguf",
    "-hub",
    "-ir",
    "-macros",
    "-nvrtc",
    "-onnx",
    "-runtime",
    "-serve",
];

pub enum Dependency {
    Checkout(PathBuf),
    /// A folder in which all the packages are unpacked.
    Packages(PathBuf),
    Git {
        url: String,
        revision: Option<String>,
    },
    Registry,
}

impl Dependency {
    /// A folder, or a git URL that may end in `#revision`.
    pub fn named(name: &str) -> Result<Dependency> {
        if Path::new(name).is_dir() || !name.contains("://") {
            return Dependency::in_folder(Path::new(name));
        }
        let (url, revision) =
            name.split_once('#').map_or((name, None), |(url, own)| (url, Some(own.to_owned())));
        if url.contains('?') && revision.is_none() {
            return Err(
                format!("`{name}` has a query; name a commit or a tag as `#revision`").into()
            );
        }
        Ok(Dependency::Git { url: url.split('?').next().unwrap_or(url).to_owned(), revision })
    }

    /// Where this command was installed from.
    pub fn own() -> Result<Dependency> {
        match installed_from().as_ref().and_then(|source| source.split_once('+')) {
            Some(("git", url)) => Dependency::named(url),
            Some(("registry" | "sparse", _)) => Ok(Dependency::Registry),
            _ => Dependency::in_folder(Path::new(env!("CARGO_MANIFEST_DIR"))),
        }
    }

    fn in_folder(folder: &Path) -> Result<Dependency> {
        let whole = std::path::absolute(folder)?;
        let whole = if cfg!(windows) { whole } else { whole.canonicalize().unwrap_or(whole) };
        if whole.join("serve/Cargo.toml").is_file() {
            return Ok(Dependency::Checkout(whole));
        }
        let packages = whole
            .ancestors()
            .take(2)
            .find(|own| own.join(format!("tensorweld-serve-{VERSION}")).is_dir());
        let absent = || {
            format!(
                "{} does not hold Tensorweld; give --dependency a checkout's path, or a git URL that starts as https:// or ssh:// does",
                folder.display()
            )
        };
        Ok(Dependency::Packages(packages.ok_or_else(absent)?.to_owned()))
    }

    /// The end of a manifest.
    pub fn tables(&self) -> String {
        let path = |path: PathBuf| format!("{{ path = {} }}", quoted(&path.to_string_lossy()));
        let [core, serve] = match self {
            Dependency::Checkout(root) => [root.clone(), root.join("serve")].map(path),
            Dependency::Packages(_) | Dependency::Registry => [VERSION; 2].map(quoted),
            Dependency::Git { url, revision } => {
                let revision = revision
                    .as_ref()
                    .map_or(String::new(), |own| format!(", rev = {}", quoted(own)));
                [(); 2].map(|()| format!("{{ git = {}{revision} }}", quoted(url)))
            }
        };
        let mut tables =
            format!("[dependencies]\ntensorweld = {core}\ntensorweld-serve = {serve}\n");
        if let Dependency::Packages(folder) = self {
            tables += "\n[patch.crates-io]\n";
            for name in PARTS.map(|part| format!("tensorweld{part}")) {
                tables += &format!("{name} = {}\n", path(folder.join(format!("{name}-{VERSION}"))));
            }
        }
        tables
    }

    /// The versions of other crates that Tensorweld was tested with.
    pub fn lock_file(&self) -> Option<PathBuf> {
        let path = match self {
            Dependency::Checkout(root) => root.join("Cargo.lock"),
            Dependency::Packages(folder) => {
                folder.join(format!("tensorweld-serve-{VERSION}/Cargo.lock"))
            }
            _ => return None,
        };
        path.is_file().then_some(path)
    }
}

/// What `cargo install` has noted beside `bin`, such as `git+URL#revision`.
fn installed_from() -> Option<String> {
    let notes =
        fs::read(env::current_exe().ok()?.parent()?.with_file_name(".crates2.json")).ok()?;
    let notes: Value = serde_json::from_slice(&notes).ok()?;
    let source = |key: &str| {
        Some(key.strip_prefix(&format!("tensorweld {VERSION} ("))?.strip_suffix(')')?.to_owned())
    };
    notes["installs"].as_object()?.keys().find_map(|key| source(key))
}

/// JSON's strings are TOML's too.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

//! A crate outside the checkout, which gets Tensorweld as a user would.

mod api;
mod new;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

const PARTS: [&str; 11] = [
    "codegen-cpu",
    "codegen-cuda",
    "codegen-wgsl",
    "gguf",
    "hub",
    "ir",
    "macros",
    "nvrtc",
    "onnx",
    "runtime",
    "serve",
];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Every such crate builds here, so that their other dependencies are built once.
fn target() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("outside")
}

/// What the command prints, standard output first.
fn run(command: &mut Command) -> [String; 2] {
    let output = command.output().unwrap();
    let texts =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?} failed:\n{}", texts[1]);
    texts
}

struct User {
    folder: PathBuf,
    /// Two would overwrite each other's binaries.
    _alone: MutexGuard<'static, ()>,
}

impl User {
    /// A crate with the README's program and the first example. `dependency` ends its manifest.
    fn new(folder: PathBuf, dependency: &str) -> User {
        static TARGET: Mutex<()> = Mutex::new(());
        let programs = folder.join("src/bin");
        fs::create_dir_all(&programs).unwrap();
        let package = "[package]\nname = \"user\"\nedition = \"2024\"\n[dependencies]";
        fs::write(folder.join("Cargo.toml"), format!("{package}\ntensorweld = {dependency}"))
            .unwrap();
        // The lock file keeps the test to the versions of other crates that have been fetched.
        fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
        fs::copy(root().join("examples/digits.rs"), programs.join("digits.rs")).unwrap();
        let readme = fs::read_to_string(root().join("README.md")).unwrap();
        let program = readme.split("```").find_map(|block| block.strip_prefix("rust\n")).unwrap();
        fs::write(programs.join("readme.rs"), program).unwrap();
        User { folder, _alone: TARGET.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    fn cargo(&self, arguments: &str) -> [String; 2] {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(arguments.split(' ')).current_dir(&self.folder);
        run(cargo.env("CARGO_TARGET_DIR", target()).env("TENSORWELD_DEVICE", "cpu"))
    }

    fn learns(&self, program: &str, most_loss: f32) {
        let [printed, log] = self.cargo(&format!("run --bin {program}"));
        assert!(!log.contains("warning"), "{log}");
        assert!(log.contains("opt-level = 3"), "an unoptimised build says how to fix that:\n{log}");
        let loss: f32 = printed.split_whitespace().last().unwrap().parse().unwrap();
        assert!(loss < most_loss, "{loss}");
    }
}

/// The working tree is committed to a new repository, so that it is what the crate gets.
#[test]
fn from_a_git_url() {
    let folder = tempfile::tempdir().unwrap();
    let repository = folder.path().join("tensorweld");
    run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository));
    let settings = "-c user.name=test -c user.email=test@localhost -c commit.gpgsign=false";
    for arguments in ["add --all", "commit --quiet --message=Snapshot"] {
        let mut git = Command::new("git");
        git.args(settings.split(' ').chain(arguments.split(' '))).current_dir(root());
        run(git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", root()));
    }
    let dependency = format!("{{ git = \"file://{}\" }}", repository.display());
    let user = User::new(folder.path().join("user"), &dependency);
    user.learns("digits", 0.01);
    user.learns("readme", 0.05);
}

#[test]
fn from_the_packages() {
    let (folder, version) = (tempfile::tempdir().unwrap(), env!("CARGO_PKG_VERSION"));
    // Building the crate below verifies them, in a fraction of the time.
    run(Command::new(env!("CARGO"))
        .args(["package", "--workspace", "--allow-dirty", "--no-verify", "--target-dir"])
        .arg(folder.path())
        .current_dir(root()));
    let mut dependency = format!(
        "{{ version = \"{version}\", features = [\"doctor\", \"gguf\", \"onnx\"] }}\n[patch.crates-io]\n"
    );
    for name in
        PARTS.map(|part| format!("tensorweld-{part}")).into_iter().chain(["tensorweld".into()])
    {
        let archive = format!("package/{name}-{version}.crate");
        run(Command::new("tar").args(["-xzf", &archive]).current_dir(&folder));
        for file in ["LICENSE-APACHE", "LICENSE-MIT", "README.md"] {
            assert!(folder.path().join(format!("{name}-{version}/{file}")).is_file(), "{name}");
        }
        // Only what `tensorweld new` writes uses the first, and only its feature the second.
        if !["tensorweld-serve", "tensorweld-codegen-wgsl"].contains(&name.as_str()) {
            dependency += &format!("{name} = {{ path = \"../{name}-{version}\" }}\n");
        }
    }
    let user = User::new(folder.path().join("user"), &dependency);
    user.learns("readme", 0.05);

    user.cargo("build --package tensorweld --bin tensorweld");
    let doctor = || Command::new(target().join("debug/tensorweld"));
    let report = doctor().args(["doctor", "--json"]).output().unwrap().stdout;
    assert!(report.starts_with(br#"{"devices":[{"id":"cpu""#), "{}", report.escape_ascii());
    let misled = doctor().arg("doctor").env("TENSORWELD_THREADS", "many").output().unwrap();
    assert_eq!(misled.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&misled.stdout).contains("problem: TENSORWELD_THREADS"));

    new::check(&target().join("debug/tensorweld"), folder.path());

    let [_, log] = user.cargo("doc --package tensorweld --no-deps");
    assert!(!log.contains("warning"), "{log}");
    api::check(&target().join("doc/tensorweld"), &root().join("api.txt"));
}

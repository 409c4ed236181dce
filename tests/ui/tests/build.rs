//! What a user meets at build time.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

/// `TRYBUILD=overwrite` records the snapshots anew.
#[test]
fn diagnostics() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}

/// What the command prints, standard output first.
fn run(command: &mut Command) -> [String; 2] {
    let output = command.output().unwrap();
    let texts =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?} failed:\n{}", texts[1]);
    texts
}

/// The working tree is committed to a new repository, so that it is what the crate gets.
#[test]
fn a_crate_outside_the_checkout_runs_the_first_example_from_a_git_url() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let folder = tempfile::tempdir().unwrap();
    let (repository, user) = (folder.path().join("tensorweld"), folder.path().join("user"));
    run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository));
    for arguments in [&["add", "--all"][..], &["commit", "--quiet", "--message=Snapshot"]] {
        let mut git = Command::new("git");
        git.args([
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
            "-c",
            "commit.gpgsign=false",
        ]);
        run(git
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", &root)
            .current_dir(&root)
            .args(arguments));
    }

    fs::create_dir_all(user.join("src")).unwrap();
    let manifest = format!(
        "[package]\nname = \"user\"\nedition = \"2024\"\n\n\
         [dependencies]\ntensorweld = {{ git = \"file://{}\" }}\n",
        repository.display()
    );
    fs::write(user.join("Cargo.toml"), manifest).unwrap();
    // The lock file keeps the test to the versions of other crates that have been fetched.
    fs::copy(root.join("Cargo.lock"), user.join("Cargo.lock")).unwrap();
    fs::copy(root.join("examples/digits.rs"), user.join("src/main.rs")).unwrap();

    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .arg("run")
        .current_dir(&user)
        .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("user"));
    let [printed, log] = run(cargo.env("TENSORWELD_DEVICE", "cpu"));
    assert!(!log.contains("warning"), "{log}");
    assert!(log.contains("opt-level = 3"), "an unoptimised build says how to fix that:\n{log}");
    let loss: f32 = printed.trim().strip_prefix("loss ").unwrap().parse().unwrap();
    assert!(loss < 0.01, "{loss}");
}

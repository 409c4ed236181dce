//! `tensorweld new`. Building what it writes takes minutes, so that is held to a copy, which is built as
//! the example `generated` of `tensorweld-serve`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::{root, run};

/// `program` was built from the packages in `folder`.
pub fn check(program: &Path, folder: &Path) {
    let model = root().canonicalize().unwrap().join("serve/tests/model");
    let new = |name: &str, flags: &[&str]| {
        let mut command = Command::new(program);
        command.args(["new", name, "--model"]).arg(&model).args(flags).current_dir(folder);
        command
    };
    let read = |path: &str| fs::read_to_string(folder.join(path)).unwrap();

    run(&mut new("2 words", &["--quantize", "q4_k"]));
    let source =
        read("2 words/src/main.rs").replace(&format!("{model:?}"), "\"serve/tests/model\"");
    if env::var_os("TENSORWELD_UPDATE_SNAPSHOTS").is_some() {
        fs::write(model.join("src/main.rs"), &source).unwrap();
    }
    // rustfmt has joined some of the copy's lines.
    let words = |text: &str| text.replace([' ', '\n', ','], "");
    assert_eq!(words(&source), words(&fs::read_to_string(model.join("src/main.rs")).unwrap()));
    let [tree, _] = run(Command::new(env!("CARGO"))
        .args(["tree", "--depth=1"])
        .current_dir(folder.join("2 words")));
    assert!(tree.contains("tensorweld-serve v") && tree.starts_with("llm-2-words v"), "{tree}");

    run(&mut new("by-git", &["--dependency", "https://git.example/tensorweld#abc"]));
    let by_git = r#"tensorweld-serve = { git = "https://git.example/tensorweld", rev = "abc" }"#;
    assert!(read("by-git/Cargo.toml").contains(by_git));
    run(new("by-path", &["--dependency"]).arg(root()));
    assert!(
        read("by-path/Cargo.toml").contains(&format!("{:?}", model.ancestors().nth(2).unwrap()))
    );

    for (name, package) in [("模型", "llm"), ("qwen 模型 (new)", "qwen-new")] {
        run(&mut new(name, &[]));
        assert!(read(&format!("{name}/Cargo.toml")).contains(&format!("name = {package:?}")));
    }
    check_weights(program, folder, &model);

    for (name, flags, blamed) in [
        ("by-git", &[][..], "exists already"),
        ("refused", &["--context", "513"], "2 to 512 tokens"),
        ("refused", &["--dependency", "https://git.example/own?branch=dev"], "has a query"),
        ("refused", &["--dependency", "by-git/src"], "does not hold Tensorweld"),
    ] {
        let output = new(name, flags).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(blamed),
            "{output:?}"
        );
    }
    assert!(!folder.join("refused").exists() && read("by-git/Cargo.toml").contains(by_git));
}

/// Weights that cannot be loaded are refused before the build.
fn check_weights(program: &Path, folder: &Path, model: &Path) {
    let copy = folder.join("model");
    let new = |flags: &[&str]| {
        let mut command = Command::new(program);
        command.args(["new", "weighed", "--model", "model"]).args(flags).current_dir(folder);
        command
    };
    let refuses = |flags: &[&str], blamed: &str| {
        let output = new(flags).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(blamed), "{output:?}");
        assert!(!output.status.success() && !folder.join("weighed").exists());
    };
    fs::create_dir(&copy).unwrap();
    for name in ["config.json", "tokenizer.json"] {
        fs::copy(model.join(name), copy.join(name)).unwrap();
    }
    refuses(&[], "no safetensors file");
    fs::write(copy.join("model.safetensors.index.json"), r#"{"weight_map": {"a": "part"}}"#)
        .unwrap();
    refuses(&[], "part");
    let weights = fs::read(model.join("model.safetensors")).unwrap();
    fs::write(copy.join("model.safetensors"), &weights[..weights.len() - 1]).unwrap();
    refuses(&[], "cannot load");
    fs::write(copy.join("model.safetensors"), weights).unwrap();

    // A GGUF file's settings list its types so.
    let settings = fs::read_to_string(model.join("config.json")).unwrap();
    let list = |kind: &str| {
        let types = format!(r#"{{"tensor_types": {{"model.embed_tokens.weight": "{kind}"}},"#);
        fs::write(copy.join("config.json"), settings.replacen('{', &types, 1)).unwrap();
    };
    list("Q8_0");
    refuses(&["--quantize", "Q4_0"], "in Q8_0 already");
    list("BF16");
    run(&mut new(&["--quantize", "Q4_0"]));
}

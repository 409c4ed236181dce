//! `generate` and `chat`, and what the command line refuses.

use std::fs;
use std::io::Write;

use crate::models::{path, references};
use crate::process::{START, command};

/// What the program prints: its text if it succeeds, and otherwise its error.
fn run(arguments: &[&str], input: &str) -> Result<String, String> {
    let mut child = command(arguments).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let [text, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() {
        Ok(text.split_once(START).unwrap().1.to_owned())
    } else {
        Err(log)
    }
}

#[test]
fn generate_writes_what_transformers_does() {
    let (reference, flags) =
        (&references()[1], ["generate", "--temperature=0", "--tokens=80", "--ignore-eos"]);
    let (prompt, wanted) =
        (reference.prompt.as_deref().unwrap(), Ok(format!("{}\n", reference.text)));
    assert_eq!(run(&[&flags[..], &[prompt]].concat(), ""), wanted);
    assert_eq!(run(&flags, prompt), wanted);
    assert_eq!(run(&flags, &format!("\u{feff}{prompt}")), wanted);
}

#[test]
fn chat_remembers_the_conversation() {
    let chat =
        |input| run(&["chat", "--temperature=0", "--tokens=30", "--ignore-eos"], input).unwrap();
    let (first, both, second) = (chat("One\n"), chat("One\nTwo\n"), chat("Two\n"));
    assert_eq!(chat("\u{feff}One\r\n"), first);
    assert!(both.strip_prefix(&first).is_some_and(|rest| rest.len() > 1 && rest != second));
}

#[test]
fn mistakes_are_named() {
    let other = tempfile::tempdir().unwrap();
    let settings = fs::read_to_string(path("model/config.json")).unwrap();
    fs::write(other.path().join("config.json"), settings.replace("10000.0", "500.0")).unwrap();
    for (arguments, blamed) in [
        (&["serve", "--address", "0.0.0.0:0"][..], "needs a key"),
        (&["serve", "--address", "127.0.0.1:0", "--api-key="], "not empty"),
        (&["serve", "--address", "8000"], "cannot listen on 8000"),
        (&["generate", "a", "--model", other.path().to_str().unwrap()], "base: 500"),
        (&["generate", "a", "--model", "./missing"], "no folder"),
        (&["generate", "a", "--tokens", "400"], "context of 384"),
        (&["generate", "a", "--temperature", "NaN"], "`temperature` is NaN"),
    ] {
        let error = run(arguments, "").unwrap_err();
        assert!(error.contains(blamed), "{error}");
    }
}

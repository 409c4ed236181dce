//! `generate` and `chat`, and what the command line refuses.

use std::fs;
use std::io::{BufRead, BufReader, Write};

use crate::models::{path, references};
use crate::process::{START, command};

/// What the program prints: its text if it succeeds, and otherwise its error.
fn run(arguments: &[&str], input: impl AsRef<[u8]>) -> Result<String, String> {
    let mut child = command(arguments).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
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
    assert_eq!(run(&flags, format!("\u{feff}{prompt}")), wanted);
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
    let settings = settings.replace("10000.0", "500.0").replace("ForCausalLM", "Model");
    fs::write(other.path().join("config.json"), settings).unwrap();
    for (arguments, blamed) in [
        (&["serve", "--address", "0.0.0.0:0"][..], "needs a key"),
        (&["serve", "--address", "127.0.0.1:0", "--api-key="], "not empty"),
        (&["serve", "--address", "8000"], "cannot listen on 8000"),
        (
            &["generate", "a", "--model", other.path().to_str().unwrap()],
            "`rope_parameters.rope_theta` is 500",
        ),
        (&["generate", "a", "--model", "./missing"], "no folder"),
        (&["generate", "a", "--tokens", "400"], "context of 384"),
        (&["generate", "a", "--temperature", "NaN"], "`--temperature` is NaN"),
        (&["generate", "a", "--top-p", "2"], "`--top-p` is 2"),
        (&["generate", "a", "--tokens", "0"], "'--tokens <TOKENS>': it must be"),
    ] {
        let error = run(arguments, "").unwrap_err();
        assert!(error.contains(blamed), "{error}");
    }
}

#[test]
fn input_in_another_encoding_is_named() {
    for name in ["generate", "chat"] {
        let error = run(&[name], b"caf\xe9\n").unwrap_err();
        assert!(error.contains("standard input is not UTF-8"), "{error}");
    }
}

#[test]
fn a_reader_that_leaves_ends_the_program_quietly() {
    for name in ["generate", "chat"] {
        let mut child = command(&[name]).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.map(Result::unwrap).any(|line| line.ends_with(START.trim_end())));
        child.stdin.take().unwrap().write_all(b"One\n").unwrap();
        let output = child.wait_with_output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !log.contains("error"), "{log}");
    }
}

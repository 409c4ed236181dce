use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;

use super::*;

const FILES: [(&str, &str); 8] = [
    ("/own/guarded/resolve/main/config.json", "<html>"),
    ("/own/model/resolve/main/q4/big-00001-of-00002.gguf", "333"),
    ("/own/model/resolve/main/q4/big-00002-of-00002.gguf", "4444"),
    ("/own/model/resolve/main/config.json", "\u{feff}{}"),
    (
        "/own/model/resolve/main/model.safetensors.index.json",
        r#"{"weight_map": {"a": "one", "b": "two", "c": "one"}}"#,
    ),
    ("/own/model/resolve/main/one", "1"),
    ("/own/model/resolve/main/two", "22"),
    ("/own/odd/resolve/main/model.safetensors.index.json", r#"{"weight_map": {"a": "../one"}}"#),
];

/// A hub on loopback that wants the token `secret`, and the paths that it is asked for. A mirror gives
/// none of the hub's own headers.
fn hub(cache: &Path, is_mirror: bool) -> (Hub, Arc<Mutex<Vec<String>>>) {
    let (listener, asked) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (endpoint, log) = (format!("http://{}", listener.local_addr().unwrap()), asked.clone());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let path = head[0].split(' ').nth(1).unwrap();
            log.lock().unwrap().push(path.to_owned());
            let (status, body) = match FILES.iter().find(|file| file.0 == path) {
                _ if !head.iter().any(|line| line.ends_with("Bearer secret")) => (401, ""),
                Some((_, body)) => (200, *body),
                None => (404, ""),
            };
            let length = body.len();
            let own = format!(
                "etag: {length}\r\nx-repo-commit: abc\r\ncontent-range: bytes 0-0/{length}\r\n"
            );
            let own = match body {
                "<html>" => "content-type: text/html; charset=utf-8\r\n",
                _ if is_mirror => "",
                _ => &own,
            };
            let _ = write!(
                stream,
                "HTTP/1.1 {status} -\r\n{own}content-length: {length}\r\nconnection: close\r\n\r\n{body}"
            );
        }
    });
    (
        Hub { endpoint, cache: cache.to_owned(), token: Some("secret".into()), is_offline: false },
        asked,
    )
}

type Result<T, E> = std::result::Result<T, E>;

#[test]
fn shards_are_fetched_once_and_then_need_no_network() {
    for is_mirror in [false, true] {
        let cache = tempfile::tempdir().unwrap();
        let (hub, asked) = hub(cache.path(), is_mirror);
        let use_all = |hub: Hub| {
            let source = Source::among("own/model", hub).unwrap();
            assert_eq!(source.config().unwrap(), "{}");
            assert_eq!(source.read("chat_template.jinja").unwrap(), None);
            let index = source.weights().unwrap();
            assert!(index.starts_with(cache.path()));
            assert_eq!(
                ["one", "two"].map(|shard| read(&index.with_file_name(shard)).unwrap()),
                ["1", "22"]
            );
        };
        use_all(hub.clone());
        asked.lock().unwrap().clear();
        use_all(hub.clone());
        use_all(Hub { is_offline: true, ..hub });
        assert!(asked.lock().unwrap().is_empty());
    }
}

#[test]
fn a_gguf_file_on_the_hub_comes_with_all_its_parts() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, asked) = hub(cache.path(), false);
    let error =
        Source::among("own/model/q4/big-00002-of-00002.gguf", hub).err().unwrap().to_string();
    assert!(error.contains("cannot read") && error.contains("big-00001-of-00002.gguf"), "{error}");
    assert!(asked.lock().unwrap().iter().any(|path| path.ends_with("q4/big-00002-of-00002.gguf")));
}

#[test]
fn a_failure_says_what_to_change() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, asked) = hub(cache.path(), false);
    let failure = |name: &str, hub: Hub| {
        Source::among(name, hub).and_then(|own| own.weights()).unwrap_err().to_string()
    };
    assert!(
        failure("own/model", Hub { is_offline: true, ..hub.clone() }).contains("HF_HUB_OFFLINE")
    );
    assert!(failure("../missing", hub.clone()).contains("no folder, no GGUF file"));
    assert!(asked.lock().unwrap().is_empty());
    assert!(failure("own/model", Hub { token: None, ..hub.clone() }).contains("HF_TOKEN"));
    // What is needed may have been uploaded since.
    for _ in 0..2 {
        asked.lock().unwrap().clear();
        assert!(failure("own/other", hub.clone()).contains("the hub has no model.safetensors"));
        assert!(asked.lock().unwrap().iter().any(|path| path.ends_with("/model.safetensors")));
    }
    assert!(failure("own/odd", hub).contains("not beside it"));
}

#[test]
fn a_page_for_signing_in_is_not_kept() {
    let cache = tempfile::tempdir().unwrap();
    let source = Source::among("own/guarded", hub(cache.path(), true).0).unwrap();
    assert!(source.config().unwrap_err().to_string().contains("is a web page"));
    assert!(!cache.path().join("mirrored/own--guarded/config.json").exists());
}

#[test]
fn a_folder_stands_for_its_one_gguf_file() {
    let folder = tempfile::tempdir().unwrap();
    let failure = || {
        let source = Source::open(folder.path().to_str().unwrap());
        source.and_then(|own| own.check_tokenizer()).unwrap_err().to_string()
    };
    assert!(failure().contains("has no tokenizer.json"));
    for name in ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "._a.gguf"] {
        fs::write(folder.path().join(name), "cut").unwrap();
    }
    assert!(failure().contains("cannot read") && failure().contains("a-00001-of-00002.gguf"));
    fs::write(folder.path().join("b.gguf"), "cut").unwrap();
    assert!(failure().contains("several models"));
}

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::*;

const FILES: [(&str, &str); 12] = [
    ("/own/whole/resolve/main/pytorch_model.bin", "55555"),
    ("/own/part/resolve/main/model.safetensors.index.json", r#"{"weight_map": {"a": "one"}}"#),
    ("/own/slow/resolve/main/config.json", "one byte after another, for longer than the patience"),
    ("/own/stalled/resolve/main/config.json", "never all"),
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

const PATIENCE: Duration = Duration::from_secs(2);

/// A hub on loopback that wants the token `secret`, and the paths that it is asked for. A mirror gives
/// none of the hub's own headers. It never answers for `own/silent`.
fn hub(cache: &Path, is_mirror: bool) -> (Hub, Arc<Mutex<Vec<String>>>) {
    let (listener, asked) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (endpoint, log) = (format!("http://{}", listener.local_addr().unwrap()), asked.clone());
    thread::spawn(move || {
        let mut stalled = Vec::new();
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
            let start = format!(
                "HTTP/1.1 {status} -\r\n{own}content-length: {length}\r\nconnection: close\r\n\r\n"
            );
            let is_probe = head.iter().any(|line| line.ends_with("bytes=0-0"));
            match path.split('/').nth(2).unwrap() {
                "silent" => stalled.push(stream),
                "stalled" => {
                    let _ = write!(stream, "{start}{}", &body[..1]);
                    stalled.push(stream);
                }
                "slow" if !is_probe => {
                    stream.write_all(start.as_bytes()).unwrap();
                    for byte in body.bytes() {
                        thread::sleep(PATIENCE / 40);
                        stream.write_all(&[byte]).unwrap();
                    }
                }
                _ => _ = write!(stream, "{start}{body}"),
            }
        }
    });
    let (cache, token) = (cache.to_owned(), Some("secret".into()));
    (Hub { endpoint, cache, token, is_offline: false, patience: 30 * PATIENCE }, asked)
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

#[test]
fn a_hub_that_stalls_is_an_error_but_a_slow_one_is_not() {
    let check = |name: &str, is_mirror| {
        let cache = tempfile::tempdir().unwrap();
        let hub = Hub { patience: PATIENCE, ..hub(cache.path(), is_mirror).0 };
        let source = Source::among(name, hub.clone()).unwrap();
        let error = match name {
            "own/slow" => return assert!(source.config().unwrap().ends_with("the patience")),
            "own/silent" if is_mirror => source.check_weights().unwrap_err(),
            _ => source.config().unwrap_err(),
        };
        assert!(error.to_string().contains("sent nothing for 2s"), "{error}");
        assert_eq!(Hub { is_offline: true, ..hub }.file(name, "config.json").unwrap(), None);
    };
    thread::scope(|scope| {
        for name in ["own/silent", "own/stalled", "own/slow"] {
            for is_mirror in [false, true] {
                scope.spawn(move || check(name, is_mirror));
            }
        }
    });
}

#[test]
fn weights_are_checked_without_a_download() {
    let cache = tempfile::tempdir().unwrap();
    let hub = hub(cache.path(), false).0;
    let check = |name: &str, hub: &Hub| {
        Source::among(name, hub.clone()).unwrap().check_weights().map_err(|why| why.to_string())
    };
    assert_eq!([check("own/model", &hub), check("own/whole", &hub)], [Ok(()), Ok(())]);
    let offline = Hub { is_offline: true, ..hub.clone() };
    for (name, hub, blamed) in [
        ("own/other", &hub, "has no model.safetensors"),
        ("own/part", &hub, "has no one"),
        ("own/whole", &Hub { token: None, ..hub.clone() }, "HF_TOKEN"),
        // These are not in the cache.
        ("own/model", &offline, "has no one"),
        ("own/whole", &offline, "HF_HUB_OFFLINE"),
    ] {
        let error = check(name, hub).unwrap_err();
        assert!(error.contains(blamed), "{error}");
    }
}

#[test]
fn a_file_in_another_encoding_is_named() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), b"\xff\xfe{\0}\0").unwrap();
    let error = Source::open(folder.path().to_str().unwrap()).unwrap().config().unwrap_err();
    assert!(error.to_string().contains("config.json is not UTF-8"), "{error}");
}

//! The server, as its clients see it.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::{Value, json};

use crate::models::{eventually, path, references};
use crate::process::{Served, reply};

fn long(choices: usize, streams: bool) -> Value {
    json!({"prompt": "a", "max_tokens": 380, "ignore_eos": true, "n": choices, "stream": streams})
}

fn code((status, body): (u16, String)) -> (u16, String) {
    let body: Value = serde_json::from_str(&body).unwrap();
    (status, body["error"]["code"].as_str().unwrap_or_default().to_owned())
}

#[test]
#[ignore = "needs the Python in TENSORWELD_PYTHON to have `openai`"]
fn client_of_openai_gets_what_it_expects() {
    let served = Served::start(&["--api-key", "secret", "--name", "own/tiny"]);
    let mut python = Command::new(env::var("TENSORWELD_PYTHON").unwrap_or("python3".into()));
    let output = python.arg(path("client.py")).env("ADDRESS", &served.address).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_repeated_prompt_gets_noise_of_its_own() {
    let served = Served::start(&[]);
    let request = json!({"prompt": ["a", "a"], "n": 2, "temperature": 2, "ignore_eos": true});
    let answer: Value = serde_json::from_str(&reply(served.complete(&request)).1).unwrap();
    let texts = answer["choices"].as_array().unwrap().iter().map(|own| own["text"].as_str());
    assert_eq!(BTreeSet::from_iter(texts).len(), 4, "{answer}");
}

#[test]
fn a_key_guards_all_but_the_health_and_the_page() {
    let served = Served::start(&["--api-key", "secret"]);
    let status = |line, headers| reply(served.send(line, headers, "")).0;
    for line in [
        "GET /v1/models",
        "GET /v1/models/model",
        "GET /metrics",
        "POST /v1/completions",
        "POST /v1/chat/completions",
    ] {
        assert_eq!(
            [status(line, ""), status(line, "Authorization: Bearer secre\r\n")],
            [401; 2],
            "{line}"
        );
        assert_ne!(status(line, "Authorization: bearer secret\r\nHost: llm.example\r\n"), 401);
    }
    assert_eq!([status("GET /health", ""), status("GET /", "")], [200; 2]);
}

#[test]
fn bad_requests_are_refused_in_the_error_format() {
    let served = Served::start(&["--body-limit", "100000", "--queue", "2"]);
    let huge = json!({"prompt": "a ".repeat(45_000)}).to_string();
    for (line, headers, body, status, wanted) in [
        ("POST /v1/completions", "", "{", 400, "invalid_json"),
        ("POST /v1/completions", "", "[]", 400, "invalid_json"),
        ("POST /v1/completions", "Content-Length: 100001\r\n", "", 413, "body_too_large"),
        ("POST /v1/completions", "", &" ".repeat(20 << 20), 413, "body_too_large"),
        ("POST /v1/completions", "", &huge, 400, "context_length_exceeded"),
        (
            "POST /v1/completions",
            "",
            r#"{"prompt": "a", "max_tokens": 18446744073709551615}"#,
            400,
            "context_length_exceeded",
        ),
        ("POST /v1/completions", "", r#"{"prompt": "a", "n": 18446744073709551615}"#, 400, ""),
        (
            "POST /v1/completions",
            "",
            r#"{"prompt": "a", "metadata": {}, "functions": []}"#,
            200,
            "",
        ),
        (
            "POST /v1/chat/completions",
            "",
            r#"{"chat_template_kwargs": {"continue_final_message": true}}"#,
            400,
            "unsupported_parameter",
        ),
        (
            "POST /v1/chat/completions",
            "",
            r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "a", "cache_control": {}}]}]}"#,
            400,
            "unsupported_parameter",
        ),
        ("GET /v1/completions", "", "", 405, "method_not_allowed"),
        ("POST /v1/embeddings", "", "", 404, "unknown_url"),
        ("GET /v1/models", "Host: llm.example\r\n", "", 403, "not_local"),
        (
            "GET /v1/models",
            "Host: localhost:1\r\nOrigin: http://llm.example\r\n",
            "",
            403,
            "not_local",
        ),
        ("GET /v1/models", "Host: [::1]:1\r\nOrigin: http://[::1]:1\r\n", "", 200, ""),
    ] {
        assert_eq!(
            code(reply(served.send(line, headers, body))),
            (status, wanted.to_owned()),
            "{line} {headers} {body:.80}"
        );
    }
}

#[test]
fn a_full_queue_refuses_and_a_client_that_leaves_frees_its_pages() {
    let served = Served::start(&["--queue", "194"]);
    for streams in [true, false] {
        let before = served.metric("generated_tokens_total");
        let client = served.complete(&long(200, streams));
        eventually(|| served.metric("pages_used") > 0);
        assert_eq!(code(reply(served.complete(&long(200, false)))), (429, "queue_full".into()));
        drop(client);
        eventually(|| {
            ["pages_used", "requests_running", "requests_waiting"].map(|name| served.metric(name))
                == [0; 3]
        });
        assert!(served.metric("generated_tokens_total") - before < 200 * 380);
    }
    assert!(served.metric("requests_cancelled_total") > 200);
    assert_eq!(served.metric("requests_refused_total"), 2);
}

#[test]
fn sigterm_lets_running_and_waiting_requests_finish() {
    let mut served = Served::start(&[]);
    let (streamed, whole) = (served.complete(&long(4, true)), served.complete(&long(4, false)));
    eventually(|| served.metric("requests_total") == 8);
    served.terminate();
    let events = reply(streamed).1;
    assert!(
        events.ends_with("data: [DONE]\n\n")
            && events.matches(r#""finish_reason":"length""#).count() == 4
    );
    assert_eq!(
        serde_json::from_str::<Value>(&reply(whole).1).unwrap()["usage"]["completion_tokens"],
        4 * 380
    );
    assert!(served.child.wait().unwrap().success());
}

#[test]
fn sigterm_waits_for_requests_that_are_arriving_but_not_for_idle_connections() {
    let mut served = Served::start(&[]);
    let connect = |start: &str| {
        let mut stream = TcpStream::connect(&served.address).unwrap();
        stream.write_all(start.as_bytes()).unwrap();
        stream
    };
    let request = "POST /v1/completions HTTP/1.1\r\nContent-Length: 15\r\n\r\n{\"prompt\": \"a\"}";
    // One is cut in its headers, and one in its body.
    let arriving = [30, request.len() - 3].map(|cut| (connect(&request[..cut]), &request[cut..]));
    let mut idle = [connect(""), connect("GET /health HTTP/1.1\r\n\r\n")];
    idle[1].read_exact(&mut [0]).unwrap();
    assert_eq!(served.metric("requests_total"), 0);
    served.terminate();
    idle.iter_mut().for_each(|stream| _ = stream.read_to_end(&mut Vec::new()).unwrap());
    // Longer than clients have to read their answers.
    thread::sleep(Duration::from_secs(6));
    for (mut stream, rest) in arriving {
        stream.write_all(rest.as_bytes()).unwrap();
        assert_eq!(reply(stream).0, 200);
    }
    assert!(served.child.wait().unwrap().success());
}

#[test]
fn text_offsets_count_only_what_is_in_the_text() {
    let served = Served::start(&[]);
    let (start_token, first_byte_of_two, plain) = ("256", "127", "64");
    for (token, wanted) in
        [(start_token, [0, 0, 0]), (first_byte_of_two, [0, 1, 2]), (plain, [0, 1, 2])]
    {
        let request =
            json!({"prompt": "a", "max_tokens": 3, "logprobs": 0, "logit_bias": {token: 100}});
        let answer: Value = serde_json::from_str(&reply(served.complete(&request)).1).unwrap();
        assert_eq!(answer["choices"][0]["logprobs"]["text_offset"], json!(wanted), "{answer}");
    }
}

#[test]
fn a_template_sees_keys_in_the_order_that_they_were_sent() {
    let model = tempfile::tempdir().unwrap();
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        fs::copy(path("model").join(name), model.path().join(name)).unwrap();
    }
    let template = "{{ raise_exception([messages, tools] | tojson) }}";
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let served = Served::start(&["--model", model.path().to_str().unwrap()]);
    let messages = r#"[{"role": "user", "content": "a", "name": "b"}]"#;
    let tools = r#"[{"type": "function", "function": {"name": "f", "description": "d"}}]"#;
    let body =
        format!(r#"{{"messages": {messages}, "chat_template_kwargs": {{"tools": {tools}}}}}"#);
    let answer = reply(served.send("POST /v1/chat/completions", "", &body)).1;
    let error = serde_json::from_str::<Value>(&answer).unwrap()["error"]["message"].take();
    assert!(error.as_str().unwrap().contains(&format!("[{messages}, {tools}]")), "{error}");
}

#[test]
#[cfg(target_os = "linux")]
fn ten_thousand_mixed_requests_leave_memory_flat() {
    let (served, all) = (Served::start(&[]), references());
    let client = |seed: u64, count: usize| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..count {
            // Most are short, so that the test is. The long ones make ever new pages to share.
            let known =
                if random.u8(..16) == 0 { &all[2].ids[..random.usize(60..140)] } else { &[] };
            let prompt = [known, &[random.u32(..256), random.u32(..256)]].concat();
            let mut body = json!({"prompt": prompt, "max_tokens": random.usize(1..4), "stream": random.bool()});
            body["prompt"][0] = random.u32(..20).into();
            let (name, value) = [
                ("top_k", json!(5)),
                ("logprobs", json!(3)),
                ("stop", json!("e")),
                ("presence_penalty", json!(1)),
                ("seed", json!(1)),
            ][random.usize(..5)]
            .clone();
            body[name] = value;
            if random.u8(..10) == 0 {
                (body["max_tokens"], body["stream"]) = (200.into(), true.into());
                served.complete(&body).read_exact(&mut [0; 200]).unwrap();
            } else {
                assert_eq!(reply(served.complete(&body)).0, 200);
            }
        }
    };
    let resident_after = |first: u64, count: usize| -> u64 {
        thread::scope(|scope| {
            (first..first + 10).for_each(|seed| _ = scope.spawn(move || client(seed, count / 10)))
        });
        eventually(|| {
            ["pages_used", "requests_running", "requests_waiting"].map(|name| served.metric(name))
                == [0; 3]
        });
        let status = fs::read_to_string(format!("/proc/{}/status", served.child.id())).unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    let (warm, after) = (resident_after(0, 2000), resident_after(10, 8000));
    println!("{warm} KiB after 2,000 requests, and {after} KiB after 10,000");
    assert!(after < warm + 768, "{warm} KiB grew to {after} KiB");
    assert!(
        served.metric("requests_total") == 10_000
            && served.metric("requests_cancelled_total") > 500
    );
}

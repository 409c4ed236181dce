//! What a server and a client refuse.

use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tensorweld::remote::Client;
use tensorweld::{Array, Device, ErrorKind};
use tensorweld_tests::Backend;

use super::{TOKEN, client, cosine, get, request, serve_mlp, server, sine};
use crate::models::{assert_mentions, mlp, snapshot};

#[test]
fn the_token_is_needed_and_never_shown() {
    let unstarted = server(mlp::Model::builder(), Backend::Cpu);
    let described = format!("{unstarted:?}");
    let serving = unstarted.start().unwrap();
    let address = serving.address();
    assert!(address.ip().is_loopback());
    assert!(!format!("{described} {serving:?} {:?}", client(address)).contains(TOKEN));

    for wrong in ["", &TOKEN[..5], &format!("{TOKEN}s")] {
        for line in
            ["GET /v1/devices", "GET /v1/status", "POST /v1/sessions", "PUT /v1/sessions/a/0"]
        {
            assert_eq!(request(address, wrong, &format!("{line} HTTP/1.1"), &[]).0, 401, "{line}");
        }
    }
    for (token, kind) in [("hunter2", ErrorKind::Connection), ("hunter2\r\nx", ErrorKind::Input)] {
        let error = client(address).token(token).connect().unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
        assert_mentions(error, kind, &["token"]);
    }
    let open = server(mlp::Model::builder(), Backend::Cpu).token(" ").start();
    assert_mentions(open.unwrap_err(), ErrorKind::Input, &["TENSORWELD_TOKEN"]);
}

#[test]
fn devices_are_listed() {
    let serving = serve_mlp();
    let listed = get(serving.address(), "/v1/devices");
    assert_eq!(listed["serving"], "cpu");
    assert_eq!(listed["devices"], json!(Device::list().devices));
}

#[test]
fn a_bad_address_is_explained() {
    for address in ["remote://127.0.0.1", "remote://:1", "remote:1", "remote://a:b@127.0.0.1:0"] {
        let error = address.parse::<Device>().unwrap_err();
        assert_mentions(error, ErrorKind::Input, &["remote://host:port"]);
    }
    let serving = serve_mlp();
    let taken = serving.address().to_string();
    let second = server(mlp::Model::builder(), Backend::Cpu).address(&taken).start();
    assert_mentions(second.unwrap_err(), ErrorKind::Connection, &["cannot listen", &taken]);
}

#[test]
fn another_model_is_refused() {
    let serving = server(sine::Model::builder(), Backend::Cpu).start().unwrap();
    let device = client(serving.address()).connect().unwrap();
    for error in [cosine::Model::new(&device).err(), mlp::Model::new(&device).err()] {
        assert_mentions(error.unwrap(), ErrorKind::Input, &["this model differs"]);
    }
    sine::Model::new(&device).unwrap();
}

#[test]
fn clients_and_requests_are_limited() {
    let limited = server(sine::Model::builder(), Backend::Cpu).max_clients(1);
    let serving = limited.max_request_bytes(16 << 10).start().unwrap();
    let first = client(serving.address()).connect().unwrap();
    let refusal = client(serving.address()).connect().unwrap_err();
    assert_mentions(refusal, ErrorKind::Connection, &["as many clients as it allows, 1"]);
    drop(first);
    let device = client(serving.address()).connect().unwrap();

    let (mut model, long) = (sine::Model::new(&device).unwrap(), vec![1.0f32; 5000]);
    assert_mentions(model.scale(&long).unwrap_err(), ErrorKind::Input, &["at most 16384"]);
    let array = Array::new(&device, &long).unwrap();
    assert_mentions(model.scale(&array).unwrap_err(), ErrorKind::Input, &["at most 16384"]);
    let head = "PUT /v1/sessions/a/0 HTTP/1.1\r\ncontent-length: 16385";
    assert_eq!(request(serving.address(), TOKEN, head, &[]).0, 413);

    // Many calls, and weights several times the limit, go in parts.
    (0..300).for_each(|call| drop(model.scale(&long[..call * 10]).unwrap()));
    let mut local = sine::Model::builder().seed(5).build(&Device::cpu()).unwrap();
    model.copy_weights_from(&mut local).unwrap();
    assert_eq!(snapshot(&mut model), snapshot(&mut local));
}

#[test]
fn commands_that_do_not_fit_are_refused() {
    let serving = server(sine::Model::builder(), Backend::Cpu).start().unwrap();
    let (_, welcome) = request(serving.address(), TOKEN, "POST /v1/sessions HTTP/1.1", &[]);
    let session = serde_json::from_slice::<Value>(&welcome).unwrap()["session"].clone();
    let put = |number: u64, body: &[u8]| {
        let (session, length) = (session.as_str().unwrap(), body.len());
        let head =
            format!("PUT /v1/sessions/{session}/{number} HTTP/1.1\r\ncontent-length: {length}");
        request(serving.address(), TOKEN, &head, body)
    };
    assert_eq!(put(0, b"not safetensors").0, 400);
    assert_eq!(put(5, b"").0, 409);

    let fingerprint = &get(serving.address(), "/v1/devices")["model"];
    let call =
        |entry, given| json!({ "Call": { "entry": entry, "arguments": given, "results": 9 } });
    let cases = [
        (call(7, json!([])), "unknown entry point"),
        (call(0, json!([])), "number of arguments"),
        (call(0, json!(["Flat"])), "`x` is u8, not f32"),
        (call(0, json!([{ "Array": 5 }])), "unknown array"),
        (json!({ "Read": 99 }), "unknown state"),
        (json!({ "Part": { "state": 0, "offset": u64::MAX } }), "does not fit"),
        (json!({ "Commit": [0] }), "do not make up"),
    ];
    let mut number = 0;
    let mut answer = |command: Value| {
        let text = json!([command]).to_string();
        let view = |bytes| TensorView::new(Dtype::U8, vec![<[u8]>::len(bytes)], bytes).unwrap();
        let batch = [("json", view(text.as_bytes())), ("0.0", view(&[1, 2, 3]))];
        let (_, reply) = put(number, &safetensors::serialize(batch, None).unwrap());
        number += 1;
        let reply = SafeTensors::deserialize(&reply).unwrap();
        String::from_utf8_lossy(reply.tensor("json").unwrap().data()).into_owned()
    };
    for (action, why) in cases {
        let built =
            answer(json!({ "Build": { "model": 0, "fingerprint": fingerprint, "seed": 0 } }));
        assert!(built.contains("Ok"), "{built}");
        let said = answer(json!({ "Model": [0, action] }));
        assert!(said.contains(why), "`{why}` is not in {said}");
    }
}

#[test]
fn tls_carries_calls_to_a_trusted_server_alone() {
    let folder = tempfile::tempdir().unwrap();
    let [certificate, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name));
    let flags = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
                 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    let made =
        Command::new("openssl").args(flags.split(' ')).current_dir(&folder).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    let plain = || server(sine::Model::builder(), Backend::Cpu);
    let swapped = plain().tls(&key, &certificate).start().unwrap_err();
    assert_mentions(swapped, ErrorKind::Input, &["key.pem as a TLS certificate"]);

    let serving = plain().tls(&certificate, &key).start().unwrap();
    let secure = || Client::new(&format!("remotes://{}", serving.address())).token(TOKEN);
    let device = secure().certificate(&certificate).connect().unwrap();
    let [far, near] = [device, Device::cpu()]
        .map(|device| sine::Model::new(&device).unwrap().scale([0.5]).unwrap().item().unwrap());
    assert_eq!(far, near);
    assert_mentions(secure().connect().unwrap_err(), ErrorKind::Connection, &["certificate"]);
    let error = client(serving.address()).connect().unwrap_err();
    assert_mentions(error, ErrorKind::Connection, &["write `remotes://`"]);
    let open = plain().start().unwrap();
    let error = Client::new(&format!("remotes://{}", open.address())).token(TOKEN).connect();
    assert_mentions(error.unwrap_err(), ErrorKind::Connection, &["write `remote://`"]);
}

//! Models that are served on loopback.

mod failures;
mod guards;
#[cfg(unix)]
mod page;
mod relay;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::Value;
use tensorweld::remote::{Client, Server, Serving};
use tensorweld::{Array, Builder, Device, ErrorKind, model};
use tensorweld_tests::{Backend, on_each_device};

use crate::models::{assert_mentions, examples, mlp, snapshot};
use crate::variants::{self, stack};

const TOKEN: &str = "a-secret-for-tests";

on_each_device!(a_served_model_gives_the_same_bits, a_bad_index_is_reported_once);

macro_rules! scaler {
    ($name:ident, $activation:ident) => {
        #[model]
        mod $name {
            use tensorweld::{nn::Linear, prelude::*};

            const B: Dim = Dim::up_to(100_000);

            #[init]
            fn init() -> Linear {
                Linear::new(2, 8000)
            }

            #[forward]
    fn scale(layer: &Linear, x: Tensor![f32; B]) -> Tensor {
                (x.tap("given") * layer.weight.get().sum_all()).$activation()
            }
        }
    };
}

// Their tensors and entry points are alike.
scaler!(sine, sin);
scaler!(cosine, cos);

fn server<M>(builder: Builder<M>, backend: Backend) -> Server {
    let builder =
        builder.portable_tier(matches!(backend, Backend::GpuPortable | Backend::WgpuPlain));
    Server::new(builder, &backend.device()).address("0").token(TOKEN)
}

fn serve_mlp() -> Serving {
    server(mlp::Model::builder(), Backend::Cpu).start().unwrap()
}

fn client(address: SocketAddr) -> Client {
    Client::new(&format!("remote://{address}")).token(TOKEN)
}

/// The status and the body of the reply to a request, whose head lacks only the host and the token.
fn request(address: SocketAddr, token: &str, head: &str, body: &[u8]) -> (u16, Vec<u8>) {
    let mut stream = TcpStream::connect(address).unwrap();
    let head = format!(
        "{head}\r\nhost: {address}\r\nauthorization: Bearer {token}\r\nconnection: close\r\n\r\n"
    );
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).unwrap();
    let body = reply.windows(4).position(|four| four == b"\r\n\r\n").unwrap() + 4;
    (str::from_utf8(&reply[9..12]).unwrap().parse().unwrap(), reply.split_off(body))
}

fn get(address: SocketAddr, path: &str) -> Value {
    let (status, body) = request(address, TOKEN, &format!("GET {path} HTTP/1.1"), &[]);
    assert_eq!(status, 200);
    serde_json::from_slice(&body).unwrap()
}

#[track_caller]
fn until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never came about");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Queues steps of several sizes, and gives their losses unread.
fn learn(model: &mut mlp::Model, steps: usize) -> Vec<Array<f32>> {
    let step = |step: usize| {
        let (x, y) = examples(4 + step % 3);
        model.learn(&x, &y, 1e-2).unwrap()
    };
    (0..steps).map(step).collect()
}

fn bits(losses: &[Array<f32>]) -> Vec<u32> {
    losses.iter().map(|loss| loss.item().unwrap().to_bits()).collect()
}

fn a_served_model_gives_the_same_bits(backend: Backend) {
    let serving = server(mlp::Model::builder(), backend).start().unwrap();
    let device = client(serving.address()).connect().unwrap();
    assert_eq!(device.name(), backend.device().name());
    let mut far = mlp::Model::builder().seed(7).build(&device).unwrap();
    let mut near = backend.build(mlp::Model::builder().seed(7));
    // On the CPU, more than a batch holds.
    let steps = if backend == Backend::Emulated { 4 } else { 600 };
    assert_eq!(bits(&learn(&mut far, steps)), bits(&learn(&mut near, steps)));

    // Arrays stay on the server from one call to the next.
    let (x, _) = examples(100);
    let chain = |model: &mut mlp::Model| {
        let x = Array::new(model.device(), (&x, [100, 12])).unwrap();
        let (dropped, _) = model.thin(&x).unwrap();
        let doubled = model.double(dropped).unwrap();
        let logits = model.fork().unwrap().logits(doubled).unwrap();
        (logits.shape().to_vec(), logits.to_vec().unwrap(), x.to_vec().unwrap())
    };
    assert_eq!(chain(&mut far), chain(&mut near));

    let folder = tempfile::tempdir().unwrap();
    let [ours, theirs] = ["near", "far"].map(|name| folder.path().join(name));
    near.save_state(&ours).unwrap();
    far.save_state(&theirs).unwrap();
    assert_eq!(fs::read(&ours).unwrap(), fs::read(&theirs).unwrap());
    let mut resumed = mlp::Model::new(&device).unwrap();
    resumed.load_state(&ours).unwrap();
    assert_eq!(bits(&learn(&mut resumed, 2)), bits(&learn(&mut near, 2)));
    assert_eq!(snapshot(&mut resumed), snapshot(&mut near));

    // Trained there, used here, and back again.
    let mut laptop = mlp::Model::new(&Device::cpu()).unwrap();
    laptop.copy_weights_from(&mut resumed).unwrap();
    far.copy_weights_from(&mut laptop).unwrap();
    near.save(&ours).unwrap();
    for model in [&mut laptop, &mut far] {
        model.save(&theirs).unwrap();
        assert_eq!(fs::read(&ours).unwrap(), fs::read(&theirs).unwrap());
    }
}

fn a_bad_index_is_reported_once(backend: Backend) {
    let serving = server(mlp::Model::builder(), backend).start().unwrap();
    let mut model = mlp::Model::new(&client(serving.address()).connect().unwrap()).unwrap();
    let (before, (x, y)) = (snapshot(&mut model), examples(2));
    assert_mentions(model.learn(&x[1..], &y, 0.1).unwrap_err(), ErrorKind::Input, &["`x`"]);

    let losses = [model.learn(&x, [0i64, 99], 0.1).unwrap(), model.learn(&x, &y, 0.1).unwrap()];
    assert_mentions(model.sync().unwrap_err(), ErrorKind::Index, &["99", "models.rs"]);
    assert!(losses.iter().all(|loss| loss.item().is_err()));
    assert_eq!(snapshot(&mut model), before);

    let loss = model.learn(&x, [0i64, 77], 0.1).unwrap();
    assert_mentions(loss.item().unwrap_err(), ErrorKind::Index, &["77"]);
    model.learn(&x, &y, 0.1).unwrap().item().unwrap();
    assert_eq!(model.get::<i64>("AdamW.steps").unwrap().item().unwrap(), 1);
}

#[test]
fn a_served_model_can_be_looked_into() {
    let serving = server(sine::Model::builder(), Backend::Cpu).start().unwrap();
    let [device, other] = [(); 2].map(|()| client(serving.address()).connect().unwrap());
    let mut model = sine::Model::new(&device).unwrap();
    model.start_profile();
    model.scale([1.0, 2.0]).unwrap();
    assert_eq!(Some(model.finish_profile().launches().len()), model.kernel_count("scale"));
    assert_eq!(model.tapped::<f32>("given").unwrap().to_vec().unwrap(), [1.0, 2.0]);
    assert!(model.explain().contains("scale: "));

    model.check_finite(true);
    assert_mentions(model.scale([f32::NAN]).unwrap_err(), ErrorKind::NotANumber, &["`x`"]);
    let fork = model.fork().unwrap();
    let zeros = vec![0.0; 16_000];
    assert_mentions(model.set::<f32>("weight", &zeros).unwrap_err(), ErrorKind::Shared, &["fork"]);
    drop(fork);
    model.set::<f32>("weight", &zeros).unwrap();
    assert_eq!(model.scale([3.0]).unwrap().item().unwrap(), 0.0);

    for (place, why) in [(other, "another connection"), (Device::cpu(), "is on cpu")] {
        let stranger = Array::<f32>::new(&place, [1.0]).unwrap();
        assert_mentions(model.scale(stranger).unwrap_err(), ErrorKind::Input, &[why]);
    }
}

#[test]
fn weights_copy_between_models_that_have_the_same() {
    let mut source = sine::Model::builder().seed(1).build(&Device::cpu()).unwrap();
    let mut twin = cosine::Model::new(&Device::cpu()).unwrap();
    assert_ne!(snapshot(&mut twin), snapshot(&mut source));
    twin.copy_weights_from(&mut source).unwrap();
    let error = twin.copy_weights_from(&mut mlp::Model::new(&Device::cpu()).unwrap()).unwrap_err();
    assert_mentions(error, ErrorKind::Checkpoint, &["missing: `weight`", "`hidden.weight`"]);
    assert_eq!(snapshot(&mut twin), snapshot(&mut source));
}

#[test]
fn a_client_works_inside_an_async_runtime() {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let serving = serve_mlp();
        let devices = [client(serving.address()).connect().unwrap(), Device::cpu()];
        let [far, near] = devices.map(|own| bits(&learn(&mut mlp::Model::new(&own).unwrap(), 2)));
        assert_eq!(far, near);
    });
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn lists_come_from_a_server_of_the_same_variant() {
    for (size, builder) in variants::builders() {
        let serving = server(builder, Backend::Cpu).start().unwrap();
        let device = client(serving.address()).connect().unwrap();
        variants::check(size, stack::Model::new(&device, size).unwrap());
        let other = stack::Model::new(&device, stack::Size::Deep);
        assert_eq!(other.is_ok(), matches!(size, stack::Size::Deep));
    }
}

/// `cargo test --workspace` builds the example.
#[test]
fn char_gpt_trains_on_its_server() {
    let folder = tempfile::tempdir().unwrap();
    let program = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/char_gpt");
    let char_gpt = |flags: &str| {
        let mut command = Command::new(&program);
        command.args(flags.split(' ')).env("TENSORWELD_TOKEN", TOKEN).current_dir(&folder);
        command
    };
    let mut server = char_gpt("--serve 0 --device cpu");
    let refusal =
        char_gpt("--serve 0 --device cpu").env_remove("TENSORWELD_TOKEN").output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("set TENSORWELD_TOKEN"));
    let mut server = Running(server.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(server.0.stdout.take().unwrap()).lines();
    let greeting = lines.next().unwrap().unwrap();
    let address = greeting.rsplit(' ').next().unwrap();
    assert!(address.starts_with("remote://127.0.0.1:"), "{greeting}");

    fs::write(folder.path().join("text"), "so long as men can breathe. ".repeat(24)).unwrap();
    let [near, far] = [("near", "cpu"), ("far", address)].map(|(name, device)| {
        let flags = "--text text --steps 2 --batch 1 --sample 3";
        let run = char_gpt(&format!("{flags} --device {device} --checkpoint {name}")).output();
        let run = run.unwrap();
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
        (run.stdout, fs::read(folder.path().join(name)).unwrap())
    });
    assert!(near == far);
}

//! Slow and broken networks.

use std::time::Duration;

use tensorweld::{Array, Device, ErrorKind};
use tensorweld_tests::Backend;

use super::relay::{Relay, Weather};
use super::{bits, client, get, learn, serve_mlp, server, until};
use crate::models::{assert_mentions, examples, mlp, snapshot};

/// Holds a model to a local one that took each run of steps once.
fn assert_took(model: &mut mlp::Model, runs: &[usize]) {
    let mut local = mlp::Model::new(&Device::cpu()).unwrap();
    runs.iter().for_each(|&steps| drop(learn(&mut local, steps)));
    let steps = model.get::<i64>("AdamW.steps").unwrap().item().unwrap();
    assert_eq!(steps as usize, runs.iter().sum::<usize>());
    assert_eq!(snapshot(model), snapshot(&mut local));
}

#[test]
fn steps_do_not_wait_for_replies() {
    let serving = serve_mlp();
    let relay = Relay::to(serving.address());
    let mut model = mlp::Model::new(&client(relay.address).connect().unwrap()).unwrap();
    relay.set(Weather::HoldsReplies);
    learn(&mut model, 50);
    relay.set(Weather::Clear);
    // They all run, though nothing asks for them.
    until(|| get(serving.address(), "/v1/status")["runs"][0]["entries"][0]["calls"] == 50);
    assert_took(&mut model, &[50]);
}

#[test]
fn a_step_whose_reply_is_lost_is_applied_once() {
    let serving = server(mlp::Model::builder(), Backend::Cpu).lease(Duration::from_secs(3600));
    let serving = serving.start().unwrap();
    let relay = Relay::to(serving.address());
    let mut model = mlp::Model::new(&client(relay.address).connect().unwrap()).unwrap();
    relay.set(Weather::CutsReplies(2));
    bits(&learn(&mut model, 3));
    assert!(relay.is(Weather::CutsReplies(0)));
    assert_took(&mut model, &[3]);
}

#[test]
fn a_lasting_failure_is_an_error_and_loses_nothing() {
    let serving = serve_mlp();
    let (x, y) = examples(4);
    for (weather, why) in [
        (Weather::CutsReplies(usize::MAX), "the connection failed"),
        (Weather::HoldsReplies, "in time"),
        (Weather::Down, "the connection failed"),
    ] {
        let relay = Relay::to(serving.address());
        let device = client(relay.address).timeout(Duration::from_secs(3)).connect().unwrap();
        let mut model = mlp::Model::new(&device).unwrap();
        relay.set(weather);
        let losses = learn(&mut model, 1);
        assert_mentions(losses[0].item().unwrap_err(), ErrorKind::Connection, &["remote://", why]);

        // Repeating the step would apply it twice, so that is refused even once the network is back.
        relay.set(Weather::Clear);
        mlp::Model::new(&device).unwrap().sync().unwrap();
        model.save(tempfile::tempdir().unwrap().path().join("rescued")).unwrap();
        let refusal = model.learn(&x, &y, 1e-2).unwrap_err();
        assert_mentions(refusal, ErrorKind::Connection, &["was not made", "sync()"]);
        model.sync().unwrap();
        assert!(losses[0].item().unwrap() > 0.0);
        learn(&mut model, 2);
        assert_took(&mut model, &[1, 2]);
    }
}

#[test]
fn an_error_whose_report_is_lost_is_reported_again() {
    let serving = serve_mlp();
    let relay = Relay::to(serving.address());
    let device = client(relay.address).connect().unwrap();
    let [mut model, other] = [(); 2].map(|()| mlp::Model::new(&device).unwrap());
    relay.set(Weather::Down);
    model.learn(&examples(1).0, [99i64], 1e-2).unwrap();
    assert_eq!(model.sync().unwrap_err().kind(), ErrorKind::Connection);
    relay.set(Weather::Clear);
    other.sync().unwrap();
    assert_mentions(model.sync().unwrap_err(), ErrorKind::Index, &["99"]);
    model.sync().unwrap();
}

#[test]
fn what_a_vanished_client_held_is_freed_but_an_idle_one_is_kept() {
    let lease = Duration::from_secs(4);
    // A device of its own, because arrays' memory is counted for the whole device.
    let device = Device::cpu_with(1, "");
    let server = tensorweld::remote::Server::new(mlp::Model::builder(), &device);
    let serving = server.address("0").token(super::TOKEN).lease(lease).start().unwrap();
    let status = || get(serving.address(), "/v1/status");
    let mut idle = mlp::Model::new(&client(serving.address()).connect().unwrap()).unwrap();
    bits(&learn(&mut idle, 1));
    let alone = status()["memory"].clone();

    let relay = Relay::to(serving.address());
    let mut lost = mlp::Model::new(&client(relay.address).connect().unwrap()).unwrap();
    let x = Array::new(lost.device(), (&examples(1000).0, [1000, 12])).unwrap();
    lost.logits(&x).unwrap().to_vec().unwrap();
    for kind in ["models", "arrays"] {
        assert!(status()["memory"][kind].as_u64() > alone[kind].as_u64());
    }
    relay.set(Weather::Down);
    until(|| status()["clients"] == 1 && status()["memory"] == alone);

    relay.set(Weather::Clear);
    assert_mentions(lost.sync().unwrap_err(), ErrorKind::Connection, &["gone", "checkpoint"]);
    assert_took(&mut idle, &[1]);
    drop(idle);
    until(|| status()["clients"] == 0 && status()["memory"]["models"] == 0);
}

#[test]
fn a_server_that_stops_is_an_error() {
    let serving = serve_mlp();
    let model = mlp::Model::new(&client(serving.address()).connect().unwrap()).unwrap();
    drop(serving);
    assert_eq!(model.sync().unwrap_err().kind(), ErrorKind::Connection);
}

//! The live page, and the figures behind it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::{TOKEN, client, get, learn, serve_mlp};
use crate::models::mlp;

#[test]
fn a_long_run_is_thinned_and_outlasts_its_client() {
    let serving = serve_mlp();
    let mut model = mlp::Model::new(&client(serving.address()).connect().unwrap()).unwrap();
    let losses: Vec<f32> =
        learn(&mut model, 1500).iter().map(|loss| loss.item().unwrap()).collect();
    drop(model);
    let status = get(serving.address(), "/v1/status");
    let entry = &status["runs"][0]["entries"][0];
    assert_eq!(entry["calls"], 1500);
    assert!(entry["per_second"].as_f64().unwrap() > 0.0);
    let points: Vec<(usize, f32)> =
        serde_json::from_value(entry["curves"][0]["points"].clone()).unwrap();
    assert!((500..=1000).contains(&points.len()) && points[points.len() - 1].0 > 1495);
    assert!(points.iter().all(|&(step, loss)| loss == losses[step - 1]));
}

/// The page once its script has run.
fn rendered(url: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
                 --disable-background-networking --disable-component-update --no-proxy-server \
                 --virtual-time-budget=2500 --dump-dom";
    let is_root = fs::metadata(&profile).unwrap().uid() == 0;
    let output = Command::new("chromium")
        .args(flags.split(' ').chain(is_root.then_some("--no-sandbox")))
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(url)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).split("<script>").next().unwrap().to_owned()
}

#[test]
#[ignore = "needs Chromium"]
fn browser_shows_the_loss_the_rate_and_the_memory() {
    let serving = serve_mlp();
    let mut model = mlp::Model::new(&client(serving.address()).connect().unwrap()).unwrap();
    let last = learn(&mut model, 40)[39].item().unwrap();

    let page = rendered(&format!("http://{}/#token={TOKEN}", serving.address()));
    let after =
        |start: &str, end: char| page.split(start).nth(1).unwrap().split(end).next().unwrap();
    assert_eq!(after("<polyline points=\"", '"').split(' ').count(), 40);
    assert!((after("at step 40: ", '<').parse::<f32>().unwrap() / last - 1.0).abs() < 1e-3);
    assert!(after("40 steps, ", ' ').parse::<f32>().unwrap() > 0.0);
    assert!(after("Device memory in use: ", ' ').parse::<f32>().unwrap() > 0.0);
    assert!(page.contains("<form hidden") && page.contains("1 client<"));

    let page = rendered(&format!("http://{}/#token=wrong", serving.address()));
    assert!(page.contains("<form>") && page.contains("not the server's token"));
    assert!(!page.contains("<polyline"));
}

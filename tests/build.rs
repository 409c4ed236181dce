//! Finds out which tools are here, so that tests which need a missing one are reported as ignored.

use std::env;
use std::process::Command;

use tensorweld_nvrtc::{ENVIRONMENT, Nvrtc};

fn main() {
    let on_linux = env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    let has_gcc = Command::new("g++").arg("--version").output().is_ok();
    for (name, found) in [("emulator", on_linux && has_gcc), ("nvrtc", Nvrtc::find().is_ok())] {
        println!("cargo::rustc-check-cfg=cfg({name})");
        if found {
            println!("cargo::rustc-cfg={name}");
        }
    }
    for variable in ENVIRONMENT.iter().filter(|&&name| name != "CUDA_COMPUTE_CAP") {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    println!("cargo::rustc-env=TENSORWELD_TESTS_RUSTC={}", env::var("RUSTC").unwrap());
}

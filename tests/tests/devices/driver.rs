//! Faults of the NVIDIA driver, played by a stand-in library in a process of its own.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, fs};

use tensorweld::{Device, Result};

use crate::models::{examples, mlp};

const IN_CHILD: &str = "TENSORWELD_TEST_STAND_IN";

/// The functions that do more than succeed.
const STAND_IN: &str = r#"
#include <cstdlib>
#include <cstring>
#define BEHAVES(name, ...) extern "C" int name(__VA_ARGS__)
BEHAVES(cuDriverGetVersion, int* version) { *version = VERSION; return 0; }
BEHAVES(cuInit) { return INIT; }
BEHAVES(cuDeviceGetCount, int* count) { *count = 1; return 0; }
BEHAVES(cuDeviceGetName, char* name) { strcpy(name, "Stand-in"); return 0; }
BEHAVES(cuDeviceTotalMem_v2, size_t* bytes) { *bytes = 3 << 20; return 0; }
BEHAVES(cuDeviceGetAttribute, int* value, int which) { *value = which == 75 ? MAJOR : which == 20 ? MODE : 0; return 0; }
BEHAVES(cuGetErrorString, int, const char** text) { *text = "it is planted"; return 0; }
BEHAVES(cuMemHostAlloc, void** memory, size_t bytes) { *memory = malloc(bytes); return 0; }
BEHAVES(cuMemAlloc_v2, size_t* address) { *address = 4096; return ALLOCATE; }
BEHAVES(cuModuleLoadData) { return LOAD; }
BEHAVES(cuLaunchKernelEx) { return LAUNCH; }
"#;

fn attempt() -> Result<String> {
    let device = Device::auto()?;
    mlp::Model::new(&device)?.logits(examples(2).0)?.to_vec()?;
    Ok(format!("ran on {device}"))
}

/// What a process says when its driver is built with this definition, and lacks this function.
fn outcome(definition: &str, lacking: &str, keep_nvrtc: bool) -> String {
    let usual =
        ["VERSION=13000", "INIT=0", "MAJOR=9", "MODE=0", "ALLOCATE=0", "LOAD=0", "LAUNCH=0"];
    let words = include_str!("../../../runtime/src/cuda/nvidia/library.rs")
        .split(|c: char| !c.is_alphanumeric() && c != '_');
    let is_function = |word: &&str| {
        word.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase))
    };
    let plain = BTreeSet::from_iter(words.filter(is_function)).into_iter();
    let plain = plain.filter(|&name| {
        name != lacking && !STAND_IN.split(['(', ',', ')']).any(|word| word == name)
    });
    let source = plain
        .fold(STAND_IN.to_owned(), |text, name| text + "BEHAVES(" + name + ") { return 0; }\n");

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("driver.cpp"), source).unwrap();
    let mut compiler = Command::new("g++");
    compiler.current_dir(&folder).args([
        "-w",
        "-shared",
        "-fPIC",
        "driver.cpp",
        "-o",
        "libcuda.so",
    ]);
    assert!(
        compiler
            .args(usual.iter().chain([&definition]).map(|d| format!("-D{d}")))
            .status()
            .unwrap()
            .success()
    );

    let mut child = Command::new(env::current_exe().unwrap());
    child
        .args(["driver_faults_are_errors_that_say_why", "--nocapture"])
        .env_remove("TENSORWELD_DEVICE");
    if !keep_nvrtc {
        child.env_clear();
    }
    let output = child.env(IN_CHILD, "1").env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    assert!(output.status.success(), "{definition}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[cfg_attr(not(all(emulator, nvrtc)), ignore = "needs Linux, g++ and NVRTC")]
fn driver_faults_are_errors_that_say_why() {
    if env::var_os(IN_CHILD).is_some() {
        let direct = Device::cuda(0).map(|device| device.to_string());
        return println!("auto: {:?}\ncuda: {direct:?}\n{}", attempt(), Device::list());
    }
    for (definition, lacking, keep_nvrtc, parts) in [
        ("VERSION=12020", "", false, &["too old (it has CUDA 12.2)", "driver 550"][..]),
        ("INIT=0", "cuGraphLaunch", false, &["it lacks cuGraphLaunch", "driver 550"]),
        (
            "INIT=100",
            "",
            false,
            &["ran on cpu", "note: the NVIDIA driver sees no GPU", "--gpus all", "No problems"],
        ),
        (
            "INIT=803",
            "",
            false,
            &["cuda:0 cannot be used: it is planted (error 803 from cuInit)", "reboot"],
        ),
        ("MODE=2", "", false, &["problem: cuda:0: Stand-in is set to run nothing", "nvidia-smi"]),
        (
            "MAJOR=7",
            "",
            false,
            &[
                "auto: Err",
                "TENSORWELD_DEVICE=cpu",
                "problem: cuda:0: Stand-in has compute capability 7.0",
            ],
        ),
        (
            "LOAD=222",
            "",
            false,
            &[
                "no code that this GPU can load",
                "CUDA_COMPUTE_CAP=90",
                "Stand-in, sm_90, 3 MiB",
                "CUDA 13.0, libcuda.so",
            ],
        ),
        (
            "LOAD=222",
            "",
            true,
            &["no code that this GPU can load", "an NVRTC newer than the driver"],
        ),
        ("ALLOCATE=2", "", true, &["auto: Err(allocating 16 bytes"]),
        (
            "LAUNCH=701",
            "",
            true,
            &["auto: Err(`logits`: kernel `", "error 701 from cuLaunchKernelEx"],
        ),
    ] {
        let outcome = outcome(definition, lacking, keep_nvrtc);
        if outcome.contains("NVRTC   none") && definition == "LOAD=222" {
            assert!(outcome.contains("compiling for sm_90a: NVRTC was not found"), "{outcome}");
        }
        for part in parts {
            assert!(outcome.contains(part), "with {definition}, `{part}` is not in:\n{outcome}");
        }
    }
}

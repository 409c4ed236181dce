//! `char_gpt --distributed` under `mpirun`. `cargo test --workspace` builds the example.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use safetensors::SafeTensors;

/// The example's command line for a run in `folder`, after that of its launcher.
fn char_gpt(folder: &Path, checkpoint: &str, more: &str) -> Vec<PathBuf> {
    let tests = env::current_exe().unwrap();
    let program = tests.ancestors().nth(2).unwrap().join("examples/char_gpt");
    fs::write(folder.join("text"), "to be, or not to be, that is the question. ".repeat(16))
        .unwrap();
    let flags = format!("--device cpu --text text --sample 0 --checkpoint {checkpoint} {more}");
    [program].into_iter().chain(flags.split(' ').map(PathBuf::from)).collect()
}

/// Runs a rank with each of these command lines.
fn mpirun(folder: &Path, ranks: [Vec<PathBuf>; 2]) -> Output {
    let mut command = Command::new("timeout");
    command
        .args(["300", "mpirun", "-n", "1"])
        .args(&ranks[0])
        .args([":", "-n", "1"])
        .args(&ranks[1]);
    // Containers run as root and may show one core. The ranks need no network.
    let settings = [
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,vader"),
        ("TENSORWELD_THREADS", "1"),
    ];
    command.envs(settings).current_dir(folder).output().unwrap()
}

fn succeeded(output: Output) -> String {
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{errors}");
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches("val_loss").count(), 1);
    errors
}

fn floats(path: &Path) -> Vec<(String, Vec<f32>)> {
    let bytes = fs::read(path).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(_, tensor)| tensor.dtype() == safetensors::Dtype::F32);
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let values = |data: &[u8]| data.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    tensors.into_iter().map(|(name, tensor)| (name, values(tensor.data()))).collect()
}

#[test]
fn two_ranks_match_one_process_and_resume_after_one_dies() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let both = |more: &str| [(); 2].map(|()| char_gpt(folder, "job", more));
    succeeded(mpirun(folder, both("--distributed --batch 1 --steps 2")));

    // The second rank leaves while the first waits for its gradients.
    let mut uneven = both("--distributed --batch 1 --steps 4");
    uneven[1] = char_gpt(folder, "text", "--distributed --batch 1 --steps 4");
    let failed = mpirun(folder, uneven);
    assert!(!failed.status.success() && failed.status.code() != Some(124), "{failed:?}");
    assert!(String::from_utf8_lossy(&failed.stderr).contains("error: "), "{failed:?}");

    let said = succeeded(mpirun(folder, both("--distributed --batch 1 --steps 4")));
    assert!(said.contains("resuming"));
    for steps in [2, 4] {
        let alone = char_gpt(folder, "alone", &format!("--batch 2 --steps {steps}"));
        succeeded(Command::new(&alone[0]).args(&alone[1..]).current_dir(folder).output().unwrap());
    }
    let [job, alone] = ["job", "alone"].map(|name| floats(&folder.join(name)));
    assert!(job.len() > 100 && job.len() == alone.len());
    for ((name, ours), (_, wanted)) in job.iter().zip(&alone) {
        let square = |x: f32| f64::from(x).powi(2);
        let error: f64 = ours.iter().zip(wanted).map(|(a, b)| square(a - b)).sum();
        let size: f64 = wanted.iter().copied().map(square).sum();
        assert!(error.sqrt() <= 1e-3 * size.sqrt(), "{name} is off by {}", (error / size).sqrt());
    }
}

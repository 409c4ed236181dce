//! Prints the version of the NVRTC that a build would use, or where it was looked for.

use std::process::ExitCode;

fn main() -> ExitCode {
    match tensorweld_nvrtc::Nvrtc::find().map(|nvrtc| nvrtc.version()) {
        Ok((major, minor)) => println!("NVRTC {major}.{minor}"),
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

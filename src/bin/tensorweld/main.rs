//! The `tensorweld` command.

mod dependency;
mod new;

use std::process::ExitCode;

use clap::Parser;

/// Tensorweld compiles tensor programs while `cargo build` runs.
#[derive(Parser)]
#[command(name = "tensorweld", version)]
enum Command {
    /// Says what this machine can run models on, and fails if a device that is present cannot be used
    Doctor {
        /// Prints it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Writes a crate that serves a language model
    New(new::Options),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Doctor { json } => {
            let inventory = tensorweld::Device::list();
            println!("{}", if json { inventory.to_json() } else { inventory.to_string() });
            ExitCode::from(u8::from(!inventory.problems.is_empty()))
        }
        Command::New(options) => new::write(&options).map_or_else(
            |error| {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        ),
    }
}

//! `tensorweld doctor [--json]` says what this machine can run models on, and fails if a device
//! that is present cannot be used.

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let as_json = arguments == ["doctor", "--json"];
    if !as_json && arguments != ["doctor"] {
        eprintln!("usage: tensorweld doctor [--json]");
        return ExitCode::from(2);
    }
    let inventory = tensorweld::Device::list();
    println!("{}", if as_json { inventory.to_json() } else { inventory.to_string() });
    ExitCode::from(u8::from(!inventory.problems.is_empty()))
}

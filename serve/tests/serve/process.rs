//! The chat model's program, in a process of its own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitCode, Stdio};

use serde_json::Value;

use crate::models::{chat_program, eventually, metric};

const ARGUMENTS: &str = "TENSORWELD_TEST_ARGUMENTS";
/// Comes after what the test harness prints.
pub const START: &str = "the program starts\n";

#[test]
#[ignore = "other tests run it"]
fn program() {
    let Ok(arguments) = std::env::var(ARGUMENTS) else { return };
    print!("{START}");
    let code = chat_program().main(["llm"].into_iter().chain(arguments.split('\n')));
    std::process::exit(i32::from(code != ExitCode::SUCCESS));
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["process::program", "--exact", "--ignored", "--nocapture"])
        .env(ARGUMENTS, arguments.join("\n"));
    command
        .env("TENSORWELD_DEVICE", "cpu")
        .env("TENSORWELD_THREADS", "1")
        .env_remove("TENSORWELD_API_KEY");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub struct Served {
    pub child: Child,
    pub address: String,
}

impl Served {
    pub fn start(flags: &[&str]) -> Served {
        let mut child =
            command(&[&["serve", "--address", "127.0.0.1:0"], flags].concat()).spawn().unwrap();
        let lines = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let mut lines = lines.inspect(|line| println!("{line}"));
        let address = lines
            .find_map(|line| Some(line.strip_prefix("listening on http://")?.to_owned()))
            .unwrap();
        drop(lines);
        Served { child, address }
    }

    /// Sends a request's first line, its further headers and its body.
    pub fn send(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let length = if headers.contains("Content-Length") {
            String::new()
        } else {
            format!("Content-Length: {}\r\n", body.len())
        };
        stream
            .write_all(format!("{line} HTTP/1.0\r\n{headers}{length}\r\n{body}").as_bytes())
            .unwrap();
        stream
    }

    pub fn complete(&self, body: &Value) -> TcpStream {
        self.send("POST /v1/completions", "", &body.to_string())
    }

    /// Sends SIGTERM, and waits until it takes no more connections.
    pub fn terminate(&self) {
        let kill = Command::new("sh").args(["-c", &format!("kill {}", self.child.id())]).status();
        assert!(kill.unwrap().success());
        eventually(|| TcpStream::connect(&self.address).is_err());
    }

    pub fn metric(&self, name: &str) -> u64 {
        metric(&reply(self.send("GET /metrics", "", "")).1, name)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The status and the body.
pub fn reply(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.to_owned())
}

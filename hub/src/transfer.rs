//! Shows a download's progress, and gives up on one that makes none.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{panic, thread};

use hf_hub::api::Progress;
use indicatif::{ProgressBar, ProgressStyle};

use crate::Result;

const STYLE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} ({eta})";

/// What a download reports to.
#[derive(Clone)]
pub struct Meter {
    bar: ProgressBar,
    heartbeat: Sender<()>,
}

/// Runs `download` until it has reported nothing for `patience`. hf-hub has no timeout to set, so it
/// runs on a thread, which is left behind if it stalls.
pub fn watched<T: Send + 'static>(
    patience: Duration,
    download: impl FnOnce(Meter) -> Result<T> + Send + 'static,
) -> Result<T> {
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(STYLE)?);
    let (heartbeat, beats) = mpsc::channel();
    let meter = Meter { bar: bar.clone(), heartbeat };
    let worker = thread::Builder::new().name("download".into()).spawn(|| download(meter))?;
    let end = loop {
        if let Err(end) = beats.recv_timeout(patience) {
            break end;
        }
    };
    bar.finish_and_clear();
    match end {
        RecvTimeoutError::Disconnected => worker.join().unwrap_or_else(|why| panic::resume_unwind(why)),
        RecvTimeoutError::Timeout => Err(format!(
            "it has sent nothing for {patience:?}; try again, or set HF_HUB_DOWNLOAD_TIMEOUT to more seconds"
        )
        .into()),
    }
}

impl Progress for Meter {
    fn init(&mut self, size: usize, name: &str) {
        self.bar.set_length(size as u64);
        self.bar.set_message(name.to_owned());
        self.update(0);
    }

    fn update(&mut self, size: usize) {
        self.bar.inc(size as u64);
        let _ = self.heartbeat.send(());
    }

    fn finish(&mut self) {}
}

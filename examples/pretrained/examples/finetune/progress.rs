//! What a run has done so far, which it keeps in its output folder.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::{Deserialize, Serialize};
use tensorweld::Instance;
use tensorweld_pretrained::Result;

const FILE: &str = "progress.json";

/// What must stay the same for a run to go on.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub pictures: u64,
    pub model: String,
    pub batch: usize,
    pub rate: f32,
    pub seed: u64,
}

/// The validation after an epoch.
#[derive(Serialize, Deserialize)]
pub struct Epoch {
    pub steps: usize,
    pub loss: f32,
    pub accuracy: f32,
}

#[derive(Serialize, Deserialize)]
pub struct Progress {
    settings: Settings,
    /// How many saves there have been.
    saves: usize,
    /// Each step's training loss.
    pub losses: Vec<f32>,
    pub epochs: Vec<Epoch>,
}

impl Progress {
    /// The run in `output`, which must have had these settings, or else a new one.
    pub fn open(output: &Path, settings: Settings) -> Result<Progress> {
        fs::create_dir_all(output).map_err(|error| format!("{output:?}: {error}"))?;
        let path = output.join(FILE);
        let progress: Progress = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok(Progress { settings, saves: 0, losses: vec![], epochs: vec![] });
            }
            read => serde_json::from_slice(&read.map_err(|error| format!("{path:?}: {error}"))?)
                .map_err(|error| format!("{path:?} is damaged: {error}"))?,
        };
        let was = &progress.settings;
        let differences = [
            (was.pictures != settings.pictures, "other pictures".to_owned()),
            (was.model != settings.model, format!("--model {:?}", was.model)),
            (was.batch != settings.batch, format!("--batch {}", was.batch)),
            (was.rate != settings.rate, format!("--rate {}", was.rate)),
            (was.seed != settings.seed, format!("--seed {}", was.seed)),
        ];
        match differences.into_iter().find(|own| own.0) {
            None => Ok(progress),
            Some((_, was)) => {
                Err(format!("the run in {output:?} has {was}; a new one needs another --output")
                    .into())
            }
        }
    }

    /// The file of the model's state. Saves take turns between two, so that the one which `FILE`
    /// stands for is whole wherever a save is interrupted.
    pub fn state(&self, output: &Path) -> Option<PathBuf> {
        (self.saves > 0).then(|| state_file(output, self.saves))
    }

    pub fn save<M>(&mut self, model: &mut Instance<M>, output: &Path) -> Result<()> {
        let earlier = self.state(output);
        self.saves += 1;
        model.save_state(state_file(output, self.saves))?;
        let partial = output.join(FILE).with_extension("partial");
        let mut file = fs::File::create(&partial)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.sync_all()?;
        fs::rename(partial, output.join(FILE))?;
        Ok(earlier.map_or(Ok(()), fs::remove_file)?)
    }

    /// The first epoch with the lowest validation loss, counting from zero.
    pub fn best(&self) -> usize {
        let loss = |epoch: &usize| self.epochs[*epoch].loss;
        (0..self.epochs.len()).min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap_or(0)
    }

    /// How many epochs have followed it.
    pub fn stalled(&self) -> usize {
        self.epochs.len().saturating_sub(self.best() + 1)
    }
}

fn state_file(output: &Path, save: usize) -> PathBuf {
    output.join(format!("state-{}.safetensors", save % 2))
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "validation loss {:.4}, accuracy {:.1}%", self.loss, 100.0 * self.accuracy)
    }
}

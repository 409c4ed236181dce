//! The command line of a program that was compiled for one model.

use std::ffi::OsString;
use std::io::{read_to_string, stdin};
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use tensorweld::Device;
use tensorweld::models::decoder::Config;
use tensorweld::models::read_config;
use tensorweld_hub::Source;

use crate::Result;
use crate::network::{Ends, Layer, Network, Split, Whole, is_gpu};
use crate::server::{Server, ServerOptions};
use crate::settings;
use crate::terminal::{ReaderLeft, Terminal, Writing, input};
use crate::text::Vocabulary;

/// Runs the language model that this program was compiled for.
#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    command: Command,
    /// A name on the hub, a folder or a GGUF file, with the settings that this program was compiled for
    #[arg(long, global = true)]
    model: Option<String>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    device: String,
    /// Puts only this many layers on the GPU, and the others on the CPU
    #[arg(long, global = true, value_name = "N")]
    gpu_layers: Option<usize>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Answers OpenAI's clients, and shows a chat page
    Serve {
        #[command(flatten)]
        options: ServerOptions,
        /// What clients call the model [default: its name on the hub, or that of its folder or file]
        #[arg(long)]
        name: Option<String>,
    },
    /// Answers each line of standard input
    Chat {
        /// A first message, that tells the model how to answer
        #[arg(long, value_name = "TEXT")]
        system: Option<String>,
        #[command(flatten)]
        writing: Writing,
    },
    /// Continues a text
    Generate {
        /// The text [default: standard input]
        #[arg(conflicts_with = "prompt")]
        text: Option<String>,
        /// The same, as a flag
        #[arg(long)]
        prompt: Option<String>,
        #[command(flatten)]
        writing: Writing,
    },
}

type Loader = fn(&Path, &Device, usize) -> Result<Box<dyn Network>>;

/// The commands `serve`, `chat` and `generate`, for the networks that a crate has compiled.
#[must_use]
pub struct Program {
    model: &'static str,
    config: &'static str,
    on_cpu: Option<Loader>,
    on_gpu: Option<Loader>,
    on_both: Option<Loader>,
}

/// A model that [`split_network!`](crate::split_network) has made.
pub trait Divided {
    #[doc(hidden)]
    const LOAD: Loader;
}

impl<E: Ends, L: Layer> Divided for Split<E, L> {
    const LOAD: Loader = |weights, gpu, layers| Ok(Box::new(Self::load(weights, gpu, layers)?));
}

fn load_whole<M: Whole>(weights: &Path, device: &Device, _: usize) -> Result<Box<dyn Network>> {
    Ok(Box::new(M::load(weights, device)?))
}

impl Program {
    /// `model` is where the weights are unless `--model` says, and `config` the `config.json` that the
    /// networks were compiled from.
    pub fn new(model: &'static str, config: &'static str) -> Program {
        Program { model, config, on_cpu: None, on_gpu: None, on_both: None }
    }

    /// The network for the CPU.
    pub fn on_cpu<M: Whole>(self) -> Program {
        Program { on_cpu: Some(load_whole::<M>), ..self }
    }

    /// The network for a GPU.
    pub fn on_gpu<M: Whole>(self) -> Program {
        Program { on_gpu: Some(load_whole::<M>), ..self }
    }

    /// The network for `--gpu-layers`.
    pub fn on_both<M: Divided>(self) -> Program {
        Program { on_both: Some(M::LOAD), ..self }
    }

    /// Does what the command line says, and prints the error if there is one.
    pub fn main(
        self,
        arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    ) -> ExitCode {
        match self.run(Options::parse_from(arguments)) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) if error.is::<ReaderLeft>() => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            }
        }
    }

    /// Loads the network that suits `device`, with at most `gpu_layers` layers on a GPU.
    pub fn load(
        &self,
        weights: &Path,
        device: &Device,
        gpu_layers: Option<usize>,
    ) -> Result<Box<dyn Network>> {
        let layers = read_config(self.config, Config::from_json)?.layer_count();
        let (loader, place, device) = match (is_gpu(device), gpu_layers) {
            (_, Some(0)) => (self.on_cpu, "the CPU", &Device::cpu()),
            (false, None) => (self.on_cpu, "the CPU", device),
            (false, Some(_)) => {
                return Err(format!("--gpu-layers needs a GPU, but the device is {device}").into());
            }
            (true, Some(count)) if count < layers => (self.on_both, "--gpu-layers", device),
            (true, _) => (self.on_gpu, "a GPU", device),
        };
        let load = loader.ok_or_else(|| format!("this program has no network for {place}"))?;
        load(weights, device, gpu_layers.unwrap_or(layers))
    }

    fn run(&self, Options { command, model, device, gpu_layers }: Options) -> Result<()> {
        let model = model.as_deref().unwrap_or(self.model);
        let open = || {
            let source = Source::open(model)?;
            settings::check(model, &source.config()?, self.config)?;
            let vocabulary = Vocabulary::read(|file| source.read(file))?;
            let device: Device =
                if gpu_layers == Some(0) { Device::cpu() } else { device.parse()? };
            eprintln!("device {device}: {}", device.name());
            Result::Ok((self.load(&source.weights()?, &device, gpu_layers)?, vocabulary))
        };
        let terminal = |writing| {
            open().and_then(|(network, vocabulary)| Terminal::new(network, vocabulary, writing))
        };
        let outcome = match command {
            Command::Serve { options, name } => Server::bind(options).and_then(|server| {
                let (network, vocabulary) = open()?;
                let name = name.unwrap_or_else(|| short_name(self.model));
                eprintln!("model {name}");
                server.run(&name, network, vocabulary)
            }),
            Command::Chat { system, writing } => terminal(writing).and_then(|own| own.chat(system)),
            Command::Generate { text, prompt, writing } => {
                let given = text.or(prompt);
                let prompt = input(given.map_or_else(|| read_to_string(stdin()), Ok))?;
                terminal(writing).and_then(|own| own.generate(&prompt))
            }
        };
        outcome.map_err(|error| match error.downcast_ref().map(tensorweld::Error::kind) {
            Some(tensorweld::ErrorKind::OutOfMemory) => {
                format!("{error}\nhelp: use --gpu-layers, or build again with fewer `positions` or with fewer bits").into()
            }
            _ => error,
        })
    }
}

/// A name on the hub, or the last part of a path.
fn short_name(model: &str) -> String {
    let path = Path::new(model);
    let last = path.file_name().filter(|_| path.is_absolute()).and_then(|name| name.to_str());
    last.unwrap_or(model).to_owned()
}

//! Says what is in a photograph, with ResNet-18.
//!
//! ```text
//! cargo run --release --example classify -- photo.jpg
//! ```

use std::path::PathBuf;
use std::process::ExitCode;

use image::imageops::FilterType;
use tensorweld::{Device, model};
use tensorweld_pretrained::{Result, Source};

const RESNET18: &str = "timm/resnet18.a1_in1k";
/// timm's configurations have no names for ImageNet's classes, and this one does.
const CLASS_NAMES: &str = "microsoft/resnet-50";
/// The side to which an image is scaled before its middle is cut out.
const SCALED_SIDE: u32 = 235;
const SIDE: u32 = 224;

#[model]
mod classifier {
    use tensorweld::models::resnet::{Config, ResNet};
    use tensorweld::prelude::*;

    pub const CONFIG: &str = include_str!("../configs/resnet18.json");

    #[init]
    fn init() -> ResNet {
        ResNet::new(Config::from_json(&Json::parse(CONFIG)))
    }

    /// The logits, and the five likeliest classes with their probabilities.
    #[forward]
    fn classify(net: &ResNet, pixels: Tensor![u8; 1, 224, 224, 3]) -> (Tensor, Tensor, Tensor) {
        let mean = Tensor::from_values([0.485, 0.456, 0.406]);
        let deviation = Tensor::from_values([0.229, 0.224, 0.225]);
        let logits = net.forward(((pixels / 255.0 - mean) / deviation).movedim(-1, 1));
        let (probabilities, classes) = logits.softmax(-1).topk(5, -1);
        (logits, classes, probabilities)
    }
}

/// Prints the five likeliest ImageNet classes of an image.
#[derive(clap::Parser)]
struct Options {
    /// A JPEG or PNG file
    image: PathBuf,
    /// A Hugging Face name or a folder, with timm's ResNet-18
    #[arg(long, default_value = RESNET18)]
    model: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: String,
}

fn load(source: &Source, device: &Device) -> Result<classifier::Model> {
    source.check_config(classifier::CONFIG)?;
    Ok(classifier::Model::builder().checkpoint(source.weights()?).build(device)?)
}

fn classify(options: Options) -> Result<()> {
    let read = || image::ImageReader::open(&options.image)?.with_guessed_format()?.decode();
    let photo = read().map_err(|error| format!("{}: {error}", options.image.display()))?;
    let margin = (SCALED_SIDE - SIDE) / 2;
    let square = photo.resize_to_fill(SCALED_SIDE, SCALED_SIDE, FilterType::CatmullRom);
    let pixels = square.crop_imm(margin, margin, SIDE, SIDE).into_rgb8().into_raw();

    let mut model =
        load(&Source::new(&options.model), &tensorweld_pretrained::device(&options.device)?)?;
    let (_, classes, probabilities) = model.classify(pixels)?;
    let names = Source::new(CLASS_NAMES).json("config.json");
    let names = names
        .inspect_err(|error| eprintln!("the classes have no names: {error}"))
        .unwrap_or_default();
    for (class, probability) in classes.to_vec()?.into_iter().zip(probabilities.to_vec()?) {
        let name = names["id2label"][class.to_string()].as_str().unwrap_or_default();
        println!("{:5.1}%  {class:3}  {name}", 100.0 * probability);
    }
    Ok(())
}

fn main() -> ExitCode {
    tensorweld_pretrained::run(classify)
}

#[test]
#[ignore = "downloads the weights"]
fn published_resnet_matches_timm() -> Result<()> {
    let pixels: Vec<u8> =
        (0..u64::from(SIDE * SIDE * 3)).map(|at| (at * at / 4099 % 256) as u8).collect();
    let (logits, classes, _) = load(&Source::new(RESNET18), &Device::cpu())?.classify(pixels)?;
    let wanted = tensorweld_pretrained::reference("resnet18");
    tensorweld_pretrained::assert_matches(&logits.to_vec()?, 10, &wanted["logits"]);
    assert_eq!(serde_json::Value::from(classes.to_vec()?), wanted["classes"]);
    Ok(())
}

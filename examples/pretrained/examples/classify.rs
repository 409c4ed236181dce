//! Says what is in a photograph, with ResNet-18.
//!
//! ```text
//! cargo run --release --example classify -- photo.jpg
//! ```

use std::path::PathBuf;
use std::process::ExitCode;

use image::{DynamicImage, imageops::FilterType};
use serde_json::{Value, from_value, json};
use tensorweld::{Device, model};
use tensorweld_pretrained::{Result, Source};

const RESNET18: &str = "timm/resnet18.a1_in1k";
/// timm's configurations have no names for ImageNet's classes, and this one does.
const CLASS_NAMES: &str = "microsoft/resnet-50";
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
    fn classify(
        net: &ResNet,
        pixels: Tensor![u8; 1, 224, 224, 3],
        mean: Tensor![f32; 3],
        deviation: Tensor![f32; 3],
    ) -> (Tensor, Tensor, Tensor) {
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

/// How a model's images are prepared.
#[derive(Debug)]
struct Preparation {
    /// The side to which an image is scaled before its middle is cut out.
    scaled_side: u32,
    keeps_aspect: bool,
    filter: FilterType,
    mean: [f32; 3],
    deviation: [f32; 3],
}

impl Preparation {
    /// From the `pretrained_cfg` of a `config.json`, which an old file has at its top.
    fn new(config: &Value) -> Result<Self> {
        let settings = config.get("pretrained_cfg").unwrap_or(config);
        let get = |key: &str, timms: Value| {
            settings.get(key).filter(|it| !it.is_null()).cloned().unwrap_or(timms)
        };
        let refusal = |key: &str| {
            format!("this program cannot prepare images with {key} = {}", settings[key])
        };
        let triple = |key, timms| from_value::<[f32; 3]>(get(key, timms)).map_err(|_| refusal(key));
        if triple("input_size", json!([3, SIDE, SIDE]))? != [3.0, SIDE as f32, SIDE as f32] {
            return Err(refusal("input_size").into());
        }
        let share = get("crop_pct", json!(0.875)).as_f64().filter(|it| (0.1..=1.0).contains(it));
        Ok(Self {
            scaled_side: (f64::from(SIDE) / share.ok_or_else(|| refusal("crop_pct"))?) as u32,
            keeps_aspect: match get("crop_mode", json!("center")).as_str() {
                Some(mode @ ("center" | "squash")) => mode == "center",
                _ => return Err(refusal("crop_mode").into()),
            },
            filter: match get("interpolation", json!("bicubic")).as_str() {
                Some("bicubic") => FilterType::CatmullRom,
                Some("bilinear") => FilterType::Triangle,
                _ => return Err(refusal("interpolation").into()),
            },
            mean: triple("mean", json!([0.485, 0.456, 0.406]))?,
            deviation: triple("std", json!([0.229, 0.224, 0.225]))?,
        })
    }

    fn pixels(&self, photo: &DynamicImage) -> Vec<u8> {
        let resize = if self.keeps_aspect {
            DynamicImage::resize_to_fill
        } else {
            DynamicImage::resize_exact
        };
        let margin = (self.scaled_side - SIDE) / 2;
        let square = resize(photo, self.scaled_side, self.scaled_side, self.filter);
        square.crop_imm(margin, margin, SIDE, SIDE).into_rgb8().into_raw()
    }
}

fn load(source: &Source, device: &Device) -> Result<classifier::Model> {
    source.check_config(classifier::CONFIG)?;
    Ok(classifier::Model::builder().checkpoint(source.weights()?).build(device)?)
}

fn classify(options: Options) -> Result<()> {
    let read = || image::ImageReader::open(&options.image)?.with_guessed_format()?.decode();
    let photo = read().map_err(|error| format!("{}: {error}", options.image.display()))?;
    let source = Source::new(&options.model);
    let how = Preparation::new(&source.json("config.json")?)?;
    let mut model = load(&source, &tensorweld_pretrained::device(&options.device)?)?;
    let (_, classes, probabilities) =
        model.classify(how.pixels(&photo), how.mean, how.deviation)?;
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
    let source = Source::new(RESNET18);
    let Preparation { mean, deviation, .. } = Preparation::new(&source.json("config.json")?)?;
    let (logits, classes, _) = load(&source, &Device::cpu())?.classify(pixels, mean, deviation)?;
    let wanted = tensorweld_pretrained::reference("resnet18");
    tensorweld_pretrained::assert_matches(&logits.to_vec()?, 10, &wanted["logits"]);
    assert_eq!(Value::from(classes.to_vec()?), wanted["classes"]);
    Ok(())
}

#[test]
fn images_are_prepared_as_the_model_says() {
    let read = |settings| Preparation::new(&json!({"pretrained_cfg": settings}));
    let how =
        read(json!({"crop_pct": 0.95, "mean": [0.5, 0.5, 0.5], "crop_mode": "squash"})).unwrap();
    assert_eq!((how.scaled_side, how.mean, how.keeps_aspect), (235, [0.5; 3], false));
    assert_eq!(how.pixels(&DynamicImage::new_rgb8(9, 4)).len(), 224 * 224 * 3);
    let error = read(json!({"input_size": [3, 160, 160]})).unwrap_err().to_string();
    assert!(error.contains("input_size = [3,160,160]"), "{error}");
}

use std::fs;
use std::path::Path;

use clap::Parser;
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use tensorweld_pretrained::Result;

use crate::folder::Folder;
use crate::progress::{Epoch, Progress, Settings};
use crate::{Options, finetune, picture};

/// Stripes that run down or across.
fn stripes(is_upright: bool, width: u32) -> DynamicImage {
    let shade = |x, y| [30, 220][((if is_upright { x } else { y }) / width % 2) as usize];
    RgbImage::from_fn(64, 48, |x, y| Rgb([shade(x, y); 3])).into()
}

fn put(root: &Path, name: &str, picture: &DynamicImage) -> Result<()> {
    fs::create_dir_all(root.join(name).parent().ok_or("no folder")?)?;
    Ok(picture.save_with_format(root.join(name), ImageFormat::Png)?)
}

/// The folder, and what was skipped.
fn read(root: &Path) -> (Result<Folder>, Vec<String>) {
    let mut skipped = Vec::new();
    (Folder::read(root, &root.join("run"), |why| skipped.push(why)), skipped)
}

#[test]
fn a_folder_is_read_as_its_owner_sees_it() -> Result<()> {
    let (root, plain) = (tempfile::tempdir()?, stripes(true, 4));
    let (root, odd) = (root.path(), "<b> & 'é' 猫");
    for name in ["a/ONE.PNG", "a/misnamed.JPG", "a/2024/deep", &format!("{odd}/1.png"), "loose.png"]
    {
        put(root, name, &plain)?;
    }
    put(root, &format!("{odd}/grey.png"), &plain.to_luma16().into())?;
    for name in [".cache/1.png", "__MACOSX/a/1.png", "a/._ONE.PNG", "a/Thumbs.db", "run/1.png"] {
        put(root, name, &plain)?;
    }
    fs::write(root.join("a/cut.png"), &fs::read(root.join("a/ONE.PNG"))?[..60])?;
    fs::write(root.join("a/empty.jpg"), "")?;
    fs::write(root.join("a/notes.txt"), "taken in May")?;

    let (folder, skipped) = read(root);
    let folder = folder?;
    assert_eq!(folder.classes, [odd, "a"]);
    let labels = [&folder.learnt, &folder.held_out]
        .map(|own| Vec::from_iter(own.iter().map(|own| own.label)));
    assert_eq!(labels, [vec![0, 1, 1], vec![0, 1]]);
    let names = ["loose.png", "cut.png", "empty.jpg", "notes.txt"];
    assert_eq!(skipped.len(), names.len(), "{skipped:?}");
    assert!(skipped.iter().zip(names).all(|(why, name)| why.contains(name)), "{skipped:?}");

    put(root, "a/new.png", &plain)?;
    assert_ne!(read(root).0?.digest, folder.digest);
    let refusal = |root: &Path| read(root).0.err().map(|why| why.to_string()).unwrap_or_default();
    assert!(refusal(&root.join("a")).contains("2 to 1000 classes, not 1"));
    assert!(refusal(&root.join("missing")).contains("missing"));
    put(root, "rare/1.png", &plain)?;
    assert!(refusal(root).contains("rare\" must have"));
    Ok(())
}

#[test]
fn a_picture_is_whole_upright_and_on_white() -> Result<()> {
    let root = tempfile::tempdir()?;
    let path = root.path().join("picture");
    let mut encoder = JpegEncoder::new(fs::File::create(&path)?);
    // One tag: the orientation is 6, a quarter turn clockwise.
    encoder.set_exif_metadata(
        b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0".into(),
    )?;
    stripes(true, 32).write_with_encoder(encoder)?;
    let turned = picture::open(&path)?;
    assert_eq!(turned.dimensions(), (48, 64));
    assert!(turned[(24, 8)][0] < 50 && turned[(24, 56)][0] > 200);

    let jpeg = fs::read(&path)?;
    fs::write(&path, [&jpeg[..], b"a phone's video"].concat())?;
    assert!(picture::open(&path)? == turned);
    fs::write(&path, &jpeg[..jpeg.len() - 30])?;
    assert!(picture::open(&path).is_err_and(|why| why.to_string().contains("cut short")));

    let veiled = RgbaImage::from_fn(2, 1, |x, _| Rgba([10, 20, 30, 255 * x as u8]));
    put(root.path(), "picture", &veiled.into())?;
    let veiled = picture::open(&path)?;
    assert_eq!(veiled.as_raw(), &[255, 255, 255, 10, 20, 30]);
    assert_eq!(picture::crop(&veiled, Some(1)).len(), 224 * 224 * 3);
    Ok(())
}

#[test]
fn patience_counts_from_the_first_lowest_loss() -> Result<()> {
    let output = tempfile::tempdir()?;
    let settings = Settings { pictures: 0, model: String::new(), batch: 1, rate: 0.1, seed: 0 };
    let mut progress = Progress::open(output.path(), settings)?;
    let stalled = [0.5, 0.6, 0.4, 0.4, 0.9].map(|loss| {
        progress.epochs.push(Epoch { steps: 1, loss, accuracy: 0.0 });
        progress.stalled()
    });
    assert_eq!((stalled, progress.best()), ([0, 1, 0, 1, 2], 2));
    Ok(())
}

#[test]
#[ignore = "downloads the weights"]
fn published_resnet_learns_stripes_and_resumes_bit_for_bit() -> Result<()> {
    let root = tempfile::tempdir()?;
    let [pictures, whole, broken] =
        ["pictures", "whole", "broken"].map(|name| root.path().join(name));
    for width in 3..6 {
        put(&pictures, &format!("down/{width}.png"), &stripes(true, width))?;
        put(&pictures, &format!("across/{width}.png"), &stripes(false, width))?;
    }
    let run = |output: &Path, flags: &str| {
        let paths = ["finetune".as_ref(), pictures.as_path(), "--output".as_ref(), output];
        let flags = flags.split(' ').chain(["--device", "cpu"]).map(Path::new);
        finetune(Options::try_parse_from(paths.into_iter().chain(flags))?)
    };
    run(&whole, "--epochs 3")?;
    run(&broken, "--epochs 1")?;
    let refusal = run(&broken, "--epochs 3 --seed 1").unwrap_err().to_string();
    assert!(refusal.contains("has --seed 0"), "{refusal}");
    run(&broken, "--epochs 3")?;
    for file in ["progress.json", "state-1.safetensors", "best.safetensors", "loss.svg"] {
        assert!(fs::read(whole.join(file))? == fs::read(broken.join(file))?, "{file}");
    }
    let Progress { losses, .. } = serde_json::from_slice(&fs::read(whole.join("progress.json"))?)?;
    assert!(losses[2] < 0.75 * losses[0], "{losses:?}");
    Ok(())
}

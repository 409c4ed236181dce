//! Reading a picture, and cutting out the square that the network sees.

use std::io::Cursor;
use std::path::Path;

use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};
use tensorweld_pretrained::Result;
use zune_jpeg::{JpegDecoder, zune_core::options::DecoderOptions};

use crate::tuner::SIDE;

/// The picture as a viewer shows it: upright, and on white where it is transparent.
pub fn open(path: &Path) -> Result<RgbImage> {
    decode(path).map_err(|error| format!("{path:?}: {}", error.to_string().trim_end()).into())
}

fn decode(path: &Path) -> Result<RgbImage> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let format = reader.format();
    let mut decoder = reader.into_decoder()?;
    // `into_decoder` leaves this to its caller. A damaged header can claim any size.
    image::Limits::default().reserve(decoder.total_bytes())?;
    if format == Some(ImageFormat::Jpeg) {
        check_whole(&std::fs::read(path)?)?;
    }
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    if !picture.color().has_alpha() {
        return Ok(picture.into_rgb8());
    }
    let picture = picture.into_rgba8();
    Ok(RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let [red, green, blue, alpha] = picture.get_pixel(x, y).0.map(u16::from);
        Rgb([red, green, blue].map(|own| (255 - (255 - own) * alpha / 255) as u8))
    }))
}

/// `image` fills what a cut JPEG lacks with grey. A whole one may have more after its end marker.
fn check_whole(jpeg: &[u8]) -> Result<()> {
    if !jpeg.ends_with(&[0xFF, 0xD9]) {
        let strict = DecoderOptions::default().set_strict_mode(true);
        let decoded = JpegDecoder::new_with_options(Cursor::new(jpeg), strict).decode();
        decoded.map_err(|error| format!("the JPEG is cut short or damaged: {error}"))?;
    }
    Ok(())
}

/// The pixels of its middle square, or with a seed of a random and somewhat smaller one.
pub fn crop(picture: &RgbImage, seed: Option<u64>) -> Vec<u8> {
    let (width, height) = picture.dimensions();
    let mut random = seed.map(fastrand::Rng::with_seed);
    let full = width.min(height);
    let side = random.as_mut().map_or(full, |random| random.u32(full - full / 4..=full));
    let [left, top] = [width - side, height - side]
        .map(|spare| random.as_mut().map_or(spare / 2, |random| random.u32(..=spare)));
    let square = imageops::crop_imm(picture, left, top, side, side);
    imageops::resize(&*square, SIDE as u32, SIDE as u32, FilterType::CatmullRom).into_raw()
}

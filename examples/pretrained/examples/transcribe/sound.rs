//! Reads a WAV file as one channel at Whisper's sample rate.

use std::fs::File;
use std::io::ErrorKind::UnexpectedEof;
use std::ops::RangeInclusive;
use std::path::Path;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters, WindowFunction};
use symphonia::core::errors::Error;
use symphonia::core::formats::FormatReader;
use symphonia::core::io::MediaSourceStream;
use symphonia::default::formats::WavReader;
use tensorweld::models::whisper::SAMPLE_RATE;
use tensorweld_pretrained::Result;

const RATES: RangeInclusive<usize> = 1_000..=768_000;

pub fn read(path: &Path) -> Result<Vec<f32>> {
    let stream = MediaSourceStream::new(Box::new(File::open(path)?), Default::default());
    let mut file = WavReader::try_new(stream, Default::default()).map_err(|error| match error {
        Error::IoError(error) if error.kind() == UnexpectedEof => {
            "the file is empty, or ends within its header".to_owned()
        }
        Error::IoError(error) => error.to_string(),
        _ => format!("this is not a WAV file that can be read ({error})"),
    })?;
    let track = file.tracks().first().ok_or("the file has no sound")?;
    let format =
        track.codec_params.as_ref().and_then(|it| it.audio()).ok_or("the file has no sound")?;
    let (rate, promised) = (format.sample_rate.unwrap_or(0) as usize, track.num_frames);
    if !RATES.contains(&rate) {
        let (least, most) = RATES.into_inner();
        return Err(
            format!("the sample rate is {rate} Hz, but must be from {least} to {most}").into()
        );
    }
    let mut decoder =
        symphonia::default::get_codecs().make_audio_decoder(format, &Default::default())?;

    let (mut sound, mut interleaved) = (Vec::new(), Vec::<f32>::new());
    loop {
        let decoded =
            match file.next_packet().and_then(|it| it.map(|it| decoder.decode(&it)).transpose()) {
                Ok(Some(decoded)) => decoded,
                Ok(None) => break,
                Err(Error::IoError(error)) if error.kind() == UnexpectedEof => break,
                Err(error) => return Err(error.into()),
            };
        let channels = decoded.spec().channels().count();
        decoded.copy_to_vec_interleaved(&mut interleaved);
        sound.extend(
            interleaved.chunks(channels).map(|it| it.iter().sum::<f32>() / channels as f32),
        );
    }

    let seconds = |samples: usize| samples as f64 / rate as f64;
    if sound.is_empty() {
        return Err("the file has no samples".into());
    }
    if let Some(at) = sound.iter().position(|sample| !sample.is_finite()) {
        return Err(format!("the sample at {:.3} s is {}", seconds(at), sound[at]).into());
    }
    // This is also what a program that wrote to a pipe leaves.
    if promised.is_some_and(|promised| promised > sound.len() as u64) {
        let (path, length) = (path.display(), seconds(sound.len()));
        eprintln!("warning: {path} ends after {length:.1} s, sooner than its header says");
    }
    // Floats may be on any scale, such as that of 16-bit integers.
    let peak = sound.iter().fold(1.0, |peak, sample| sample.abs().max(peak));
    sound.iter_mut().for_each(|sample| *sample /= peak);
    if rate == SAMPLE_RATE { Ok(sound) } else { resampled(&sound, rate) }
}

fn resampled(sound: &[f32], rate: usize) -> Result<Vec<f32>> {
    // The filter is as long in time, and so as sharp, at every rate above Whisper's.
    let taps = 128 * rate.div_ceil(SAMPLE_RATE);
    let filter = SincInterpolationParameters::new(taps, WindowFunction::BlackmanHarris2);
    let ratio = SAMPLE_RATE as f64 / rate as f64;
    let mut resampler = Async::new_sinc(ratio, 1.0, &filter, 8192, 1, FixedAsync::Input)?;
    let input = InterleavedSlice::new(sound, 1, sound.len())?;
    Ok(resampler.process_all(&input, sound.len(), None)?.take_data())
}

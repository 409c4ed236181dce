use std::f64::consts::TAU;
use std::path::Path;

use serde_json::json;
use tensorweld::Device;
use tensorweld_pretrained::{Result, Source, assert_matches, reference};

use super::decoding::{Rules, Transcriber};
use super::{WHISPER_TINY, sound};

const INTEGERS: u16 = 1;
const FLOATS: u16 = 3;

fn wav(kind: u16, bits: u16, channels: u16, rate: u32, data: &[u8]) -> Vec<u8> {
    let (frame, length) = (channels * bits / 8, data.len() as u32);
    let pair = |first: u16, second: u16| u32::from(first) | u32::from(second) << 16;
    let format = [16, pair(kind, channels), rate, rate * u32::from(frame), pair(frame, bits)];
    let format = format.map(u32::to_le_bytes).concat();
    let sizes = [length + 36, length].map(u32::to_le_bytes);
    [b"RIFF", &sizes[0][..], b"WAVEfmt ", &format, b"data", &sizes[1], data].concat()
}

fn read(bytes: &[u8]) -> Result<Vec<f32>> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    sound::read(file.path())
}

#[test]
fn every_kind_of_wav_file_gives_the_same_sound() {
    let tone =
        |hertz: f64, at: usize, rate: u32| 0.2 * (TAU * hertz * at as f64 / f64::from(rate)).sin();
    for (kind, bits, channels, rate) in [
        (INTEGERS, 8, 1, 8_000),
        (INTEGERS, 16, 2, 44_100),
        (INTEGERS, 24, 2, 48_000),
        (INTEGERS, 32, 3, 16_000),
        (FLOATS, 32, 1, 96_000),
        (FLOATS, 64, 2, 11_025),
    ] {
        let mut data = Vec::new();
        for at in 0..rate as usize / 5 {
            // Resampling must remove what is too high, and only the last channel has any sound.
            let high = if rate > 20_000 { tone(9_000.0, at, rate) } else { 0.0 };
            for channel in 1..=channels {
                let share = if channel == channels { f64::from(channels) } else { 0.0 };
                let sample = share * (tone(50.0, at, rate) + high);
                match (kind, bits) {
                    (FLOATS, 32) => data.extend((sample as f32).to_le_bytes()),
                    (FLOATS, _) => data.extend(sample.to_le_bytes()),
                    (_, 8) => data.push((128.0 + sample * 128.0).round() as u8),
                    _ => data.extend(
                        &((sample * f64::from(i32::MAX)) as i32).to_le_bytes()
                            [4 - bits as usize / 8..],
                    ),
                }
            }
        }
        let sound = read(&wav(kind, bits, channels, rate, &data)).unwrap();
        assert!(sound.len().abs_diff(3200) <= 1, "{rate} Hz gave {} samples", sound.len());
        for (at, &sample) in sound.iter().enumerate().take(3000).skip(200) {
            let error = (f64::from(sample) - tone(50.0, at, 16_000)).abs();
            assert!(error < 0.015, "{bits} bits at {rate} Hz are off by {error} at {at}");
        }
    }
}

#[test]
fn a_damaged_file_is_refused_and_one_cut_short_gives_what_it_has() {
    let whole = wav(INTEGERS, 16, 1, 16_000, &[0, 64].repeat(5000));
    assert_eq!(read(&whole[..44 + 6001]).unwrap(), [0.5; 3000]);
    let loud = [16_384_f32, -32_768.0].map(f32::to_le_bytes).concat();
    assert_eq!(read(&wav(FLOATS, 32, 1, 16_000, &loud)).unwrap(), [0.5, -1.0]);
    for (bytes, cause) in [
        (&[][..], "is empty"),
        (&whole[..30], "within its header"),
        (&whole[..44], "no samples"),
        (b"ID3 and then an MP3 file", "not a WAV file"),
        (&wav(INTEGERS, 16, 1, 16_000, &[]), "no samples"),
        (&wav(INTEGERS, 16, 0, 16_000, &[0; 8]), "not a WAV file"),
        (&wav(INTEGERS, 16, 1, 1, &[0; 8]), "1 Hz"),
        (&wav(FLOATS, 32, 1, 16_000, &f32::NAN.to_le_bytes()), "NaN"),
    ] {
        let error = read(bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn phrases_lie_between_rising_times() {
    // Tokens 0 and 1 are words, 2 ends the text, and 5 to 8 are times.
    let rules: Rules = serde_json::from_value(json!({
        "eos_token_id": 2, "decoder_start_token_id": 3, "no_timestamps_token_id": 4,
        "max_initial_timestamp_index": 1, "suppress_tokens": [3], "begin_suppress_tokens": [0],
    }))
    .unwrap();
    let words = [9.0, 8.0, 1.0, 10.0, 0.0, 5.0, 4.0, 3.0, 2.0];
    assert_eq!(rules.choose(&words, &[], false), Some(1));
    assert_eq!(rules.choose(&words, &[5, 0], true), Some(0));
    assert_eq!(rules.choose(&words, &[5, 0, 7], true), Some(7));
    let times = [1.0, 0.0, 0.0, 0.0, 9.0, 0.5, 0.6, 0.7, 0.8];
    assert_eq!(rules.choose(&times, &[], true), Some(6));
    assert_eq!(rules.choose(&times, &[5], true), Some(0));
    assert_eq!(rules.choose(&times, &[5, 0], true), Some(8));
    assert_eq!(rules.choose(&times, &[7, 0], true), Some(0));

    let mut unfinished = vec![5, 0, 7, 7, 1];
    assert_eq!((rules.drop_unfinished(&mut unfinished), unfinished), (Some(4), vec![5, 0, 7]));
    assert_eq!(rules.drop_unfinished(&mut vec![5, 0, 7, 7, 1, 8]), None);
}

#[test]
#[ignore = "downloads the weights"]
fn published_whisper_matches_transformers() -> Result<()> {
    let speech = sound::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("speech.wav"))?;
    let (source, wanted) = (Source::new(WHISPER_TINY), reference("whisper"));
    let mut transcriber = Transcriber::load(&source, &Device::cpu())?;
    let mut tokens = |sound: &[f32], language| {
        let mut all = Vec::<u32>::new();
        let keep = |tokens: &[u32]| {
            all.extend(tokens);
            Ok(())
        };
        transcriber.transcribe(sound, language, keep).map(|()| json!(all))
    };
    let error = tokens(&speech, Some("english")).unwrap_err().to_string();
    assert!(error.contains("`english`") && error.contains(" en "), "{error}");
    // The second time, the speech crosses the end of the first 30 seconds.
    let long = [&speech[..], &vec![0.0; 26 * 16_000 - speech.len()], &speech].concat();
    assert_eq!(tokens(&long, Some("en"))?, wanted["long_tokens"]);
    assert_eq!(tokens(&speech, None)?, wanted["tokens"]);
    let logits = transcriber.model.step(50258, 0)?.to_vec()?;
    assert_matches(&logits, 499, &wanted["logits"]);
    Ok(())
}

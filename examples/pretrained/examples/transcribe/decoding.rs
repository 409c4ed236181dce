//! Whisper's greedy decoding, with the rules that transformers' `generate` applies by default.

use std::collections::BTreeMap;

use serde::Deserialize;
use tensorweld::Device;
use tensorweld::models::{mappings, whisper::HOP};
use tensorweld_pretrained::{Result, Source};

use crate::listener::{self, CAPACITY, FRAMES, MELS};

/// How many frames apart the times are that tokens can name.
const TICK: usize = 2;
/// How many frames at each end of a spectrogram reach past its sound.
const MARGIN: usize = 2;

/// The special tokens, from `generation_config.json`.
#[derive(Deserialize)]
pub struct Rules {
    decoder_start_token_id: u32,
    /// Text comes before it.
    eos_token_id: u32,
    /// Timestamps come after it.
    no_timestamps_token_id: u32,
    max_initial_timestamp_index: Option<u32>,
    #[serde(default)]
    suppress_tokens: Vec<u32>,
    #[serde(default)]
    begin_suppress_tokens: Vec<u32>,
    /// A model of English alone has no languages or tasks.
    #[serde(default)]
    lang_to_id: BTreeMap<String, u32>,
    #[serde(default)]
    task_to_id: BTreeMap<String, u32>,
}

pub struct Transcriber {
    pub model: listener::Model,
    rules: Rules,
}

impl Transcriber {
    pub fn load(source: &Source, device: &Device) -> Result<Transcriber> {
        source.check_config(listener::CONFIG)?;
        let rules = serde_json::from_value(source.json("generation_config.json")?)
            .map_err(|error| format!("generation_config.json of `{}`: {error}", source.name()))?;
        let builder =
            listener::Model::builder().checkpoint_with(source.weights()?, &mappings::whisper());
        Ok(Transcriber { model: builder.build(device)?, rules })
    }

    /// Gives `write` the text of each stretch of up to 30 seconds. In a longer sound the model marks
    /// where its phrases end, and the next stretch starts after the last whole one.
    pub fn transcribe(
        &mut self,
        sound: &[f32],
        language: Option<&str>,
        mut write: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<()> {
        let language = language.map(|code| self.rules.language(code)).transpose()?.flatten();
        let spectrogram = self.spectrogram(sound)?;
        let (mut rest, is_timed) = (&spectrogram[..], spectrogram.len() > FRAMES * MELS);
        self.model.listen(fitted(rest, FRAMES * MELS))?;
        let mut prompt = vec![self.rules.decoder_start_token_id];
        prompt.extend(if language.is_some() { language } else { self.likeliest_language()? });
        prompt.extend(self.rules.task_to_id.get("transcribe"));
        prompt.extend((!is_timed).then_some(self.rules.no_timestamps_token_id));
        loop {
            let mut tokens = self.decode(&prompt, is_timed)?;
            let heard = is_timed.then(|| self.rules.drop_unfinished(&mut tokens)).flatten();
            tokens.retain(|&token| token < self.rules.eos_token_id);
            write(&tokens)?;
            rest = rest.get(heard.unwrap_or(FRAMES) * MELS..).unwrap_or_default();
            if rest.is_empty() {
                return Ok(());
            }
            self.model.listen(fitted(rest, FRAMES * MELS))?;
        }
    }

    /// `[frames, MELS]`, made in overlapping pieces. A short sound is filled up with silence.
    fn spectrogram(&mut self, sound: &[f32]) -> Result<Vec<f32>> {
        let (frames, mut all) = (FRAMES.max(sound.len() / HOP), Vec::new());
        while all.len() < frames * MELS {
            let first = (all.len() / MELS).saturating_sub(MARGIN);
            let piece = self.model.spectrogram(fitted(&sound[first * HOP..], FRAMES * HOP))?;
            let end = (frames - first).min(if frames > FRAMES { FRAMES - MARGIN } else { FRAMES });
            all.extend(&piece.to_vec()?[all.len() - first * MELS..end * MELS]);
        }
        // `log_mel` keeps each piece within 2 of its own peak, where the whole has one.
        let floor = all.iter().copied().fold(f32::MIN, f32::max) - 2.0;
        Ok(all.into_iter().map(|level: f32| level.max(floor)).collect())
    }

    fn logits(&mut self, token: u32, start: usize) -> Result<Vec<f32>> {
        Ok(self.model.step(i64::from(token), start as i64)?.to_vec()?)
    }

    fn likeliest_language(&mut self) -> Result<Option<u32>> {
        let logits = self.logits(self.rules.decoder_start_token_id, 0)?;
        let is_language = |token| self.rules.lang_to_id.values().any(|&own| own == token);
        Ok(likeliest(scored(&logits).filter(|it| is_language(it.0))).map(|it| it.0))
    }

    fn decode(&mut self, prompt: &[u32], is_timed: bool) -> Result<Vec<u32>> {
        let mut tokens = prompt.to_vec();
        for start in 0..CAPACITY - 1 {
            let logits = self.logits(tokens[start], start)?;
            if start + 1 < prompt.len() {
                continue;
            }
            match self.rules.choose(&logits, &tokens[prompt.len()..], is_timed) {
                Some(token) if token != self.rules.eos_token_id => tokens.push(token),
                _ => break,
            }
        }
        Ok(tokens.split_off(prompt.len()))
    }
}

impl Rules {
    fn language(&self, code: &str) -> Result<Option<u32>> {
        let token = self.lang_to_id.get(&format!("<|{code}|>")).copied();
        let mut known =
            Vec::from_iter(self.lang_to_id.keys().map(|it| it.trim_matches(['<', '|', '>'])));
        known.extend(known.is_empty().then_some("en"));
        match known.contains(&code) {
            true => Ok(token),
            false => {
                Err(format!("`{code}` is none of this model's languages: {}", known.join(" "))
                    .into())
            }
        }
    }

    fn is_time(&self, token: u32) -> bool {
        token > self.no_timestamps_token_id
    }

    /// The token to follow `written`.
    pub fn choose(&self, logits: &[f32], written: &[u32], is_timed: bool) -> Option<u32> {
        let allowed = scored(logits).filter(|(token, _)| {
            !(self.suppress_tokens.contains(token)
                || written.is_empty() && self.begin_suppress_tokens.contains(token))
        });
        if !is_timed {
            return likeliest(allowed).map(|it| it.0);
        }
        let may_follow = self.timing(written);
        let (times, others): (Vec<_>, Vec<_>) =
            allowed.filter(|it| may_follow(it.0)).partition(|it| self.is_time(it.0));
        // Many times are nearly as good as each other, so they compete with a word together.
        let word = likeliest(others).filter(|(_, word)| {
            times.iter().map(|(_, time)| (time - word).exp()).sum::<f32>() <= 1.0
        });
        word.or_else(|| likeliest(times)).map(|it| it.0)
    }

    /// Which tokens may follow `written`, where each phrase lies between two times that rise.
    fn timing(&self, written: &[u32]) -> impl Fn(u32) -> bool {
        let latest = written.iter().copied().rfind(|&token| self.is_time(token));
        let zero = self.no_timestamps_token_id + 1;
        let first = zero..=self.max_initial_timestamp_index.map_or(u32::MAX, |most| zero + most);
        move |token| match *written {
            _ if token == self.no_timestamps_token_id => false,
            [] => first.contains(&token),
            [.., word, end] if self.is_time(end) && !self.is_time(word) => {
                token >= end || (self.eos_token_id..zero).contains(&token)
            }
            [.., start] if self.is_time(start) => !self.is_time(token),
            _ => !self.is_time(token) || Some(token) > latest,
        }
    }

    /// Removes a phrase that was begun but not ended, and gives the frame where the one before ended.
    pub fn drop_unfinished(&self, tokens: &mut Vec<u32>) -> Option<usize> {
        if matches!(tokens[..], [.., word, end] if self.is_time(end) && !self.is_time(word)) {
            return None;
        }
        let end = tokens.windows(2).rposition(|pair| pair.iter().all(|&it| self.is_time(it)))?;
        tokens.truncate(end + 1);
        Some((tokens[end] - self.no_timestamps_token_id - 1) as usize * TICK)
    }
}

/// The first `length` values, with zeros for any that are missing.
fn fitted(values: &[f32], length: usize) -> Vec<f32> {
    values.iter().copied().chain(std::iter::repeat(0.0)).take(length).collect()
}

fn scored(logits: &[f32]) -> impl Iterator<Item = (u32, f32)> {
    (0..).zip(logits.iter().copied())
}

fn likeliest(scored: impl IntoIterator<Item = (u32, f32)>) -> Option<(u32, f32)> {
    scored.into_iter().min_by(|a, b| b.1.total_cmp(&a.1))
}

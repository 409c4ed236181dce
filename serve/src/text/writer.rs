//! Turns an answer's tokens into text as they come, and ends it at a stop string.

use std::sync::Arc;

use super::Vocabulary;
use crate::engine::{Answer, Finish, Token};

pub struct Writer {
    /// None once it has ended.
    answer: Option<Answer>,
    vocabulary: Arc<Vocabulary>,
    /// The text is not the continuation of another, and has not begun.
    is_first: bool,
    characters: Characters,
    stops: Stops,
}

/// A token, and the text that is certain once it has come.
pub struct Piece {
    pub token: Token,
    pub text: String,
    /// The number of the character in which it begins, in the answer before a stop cuts that.
    pub offset: usize,
}

impl Writer {
    pub fn new(
        answer: Answer,
        vocabulary: Arc<Vocabulary>,
        stops: Vec<String>,
        continues: bool,
    ) -> Writer {
        let stops = Stops { stops, held: String::new() };
        Writer {
            answer: Some(answer),
            vocabulary,
            is_first: !continues,
            characters: Characters::default(),
            stops,
        }
    }

    /// None after the last, and an error if the model fails.
    pub async fn next(&mut self) -> Option<Result<Piece, crate::Refusal>> {
        let Some(mut token) = self.answer.as_mut()?.next().await else {
            self.answer = None;
            return Some(Err(crate::Refusal::Stopped));
        };
        let is_shown = token.finish != Some(Finish::Stop) && !self.vocabulary.is_special(token.id);
        let bytes = match is_shown {
            true => self.vocabulary.spell(token.id, std::mem::take(&mut self.is_first)),
            false => Vec::new(),
        };
        let (offset, is_last) = (self.characters.offset_of(&bytes), token.finish.is_some());
        let (text, has_stopped) =
            self.stops.pass(&self.characters.complete(&bytes, is_last), is_last);
        if has_stopped {
            token.finish = Some(Finish::Stop);
        }
        if let Some(answer) = self.answer.take_if(|_| token.finish.is_some()) {
            answer.close();
        }
        Some(Ok(Piece { token, text, offset }))
    }
}

#[derive(Default)]
struct Characters {
    /// How many are complete.
    count: usize,
    /// The first bytes of one whose last have yet to come.
    open: Vec<u8>,
}

impl Characters {
    /// The number of the character in which `bytes` begin, if they come next.
    fn offset_of(&self, bytes: &[u8]) -> usize {
        let start = [&self.open, &bytes[..bytes.len().min(1)]].concat();
        self.count + String::from_utf8_lossy(&start).chars().count().saturating_sub(1)
    }

    fn complete(&mut self, bytes: &[u8], is_last: bool) -> String {
        self.open.extend(bytes);
        let tail = self.open.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on =
            !is_last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let rest = self.open.split_off(self.open.len() - if may_go_on { tail.len() } else { 0 });
        let text = String::from_utf8_lossy(&std::mem::replace(&mut self.open, rest)).into_owned();
        self.count += text.chars().count();
        text
    }
}

struct Stops {
    stops: Vec<String>,
    /// The end of the text, while a stop may begin there.
    held: String,
}

impl Stops {
    /// What can be shown now, and whether a stop follows it.
    fn pass(&mut self, text: &str, is_last: bool) -> (String, bool) {
        self.held += text;
        if let Some(at) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            return (self.held[..at].to_owned(), true);
        }
        let may_begin = |&at: &usize| {
            !is_last && self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]))
        };
        let at =
            self.held.char_indices().map(|(at, _)| at).find(may_begin).unwrap_or(self.held.len());
        (self.held.drain(..at).collect(), false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_counts_the_characters_of_the_text() {
        let tokens: [&[u8]; 8] = [b"a\xc3", b"\xa9b", b"", b"\xa9", b"\xf0\x9f", b"", b"c", b"d"];
        let (mut characters, mut text) = (Characters::default(), String::new());
        let offsets = tokens.map(|bytes| {
            let offset = characters.offset_of(bytes);
            text += &characters.complete(bytes, false);
            offset
        });
        assert_eq!((&*text, offsets), ("aéb\u{fffd}\u{fffd}cd", [0, 1, 3, 3, 4, 4, 5, 6]));
    }

    #[test]
    fn any_cut_gives_the_text_of_the_whole() {
        let mut random = fastrand::Rng::with_seed(0);
        let parts: [&[u8]; 6] = [b"a", b"b", "é".as_bytes(), "😀".as_bytes(), b"\xf0\x9f", b"\xff"];
        for _ in 0..2000 {
            let bytes = Vec::from_iter(
                (0..random.usize(1..12)).flat_map(|_| parts[random.usize(..6)]).copied(),
            );
            let whole = String::from_utf8_lossy(&bytes);
            let (mut characters, mut stops) =
                (Characters::default(), Stops { stops: vec!["aaé".into()], held: String::new() });
            let (mut shown, mut has_stopped, mut rest) = (String::new(), false, &bytes[..]);
            while !has_stopped && !rest.is_empty() {
                let piece = rest.split_off(..random.usize(1..=rest.len().min(3))).unwrap();
                let passed =
                    stops.pass(&characters.complete(piece, rest.is_empty()), rest.is_empty());
                (shown, has_stopped) = (shown + &passed.0, passed.1);
            }
            assert_eq!(
                (&*shown, has_stopped),
                (whole.split("aaé").next().unwrap(), whole.contains("aaé"))
            );
        }
    }
}

//! Intermediate values that the host may read.

use std::collections::BTreeMap;

use super::{mistake, try_attempt, with};
use crate::Tensor;

impl Tensor {
    /// This value, which the host can also read after the call, as `model.tapped(name)`.
    ///
    /// Where an entry point passes one name several times, as in a layer that is repeated, the
    /// values are `name.0`, `name.1` and so on. A tapped value is always computed and stored.
    /// Outside a model this does nothing.
    pub fn tap(self, name: &str) -> Tensor {
        try_attempt("tap", || {
            self.id()?;
            if with(|recorder| recorder.eager.is_some()) {
                return Ok(());
            }
            if with(|recorder| recorder.initialising) {
                return Err(mistake("`#[init]` has no call after which to read a value")
                    .help("keep it in a `Buffer`, and read that with `model.get`"));
            }
            if with(|recorder| recorder.turn.is_some()) {
                return Err(mistake("a value inside a `scan` or a `checkpoint` is not kept")
                    .help("return it from the body, and tap the result"));
            }
            with(|recorder| recorder.taps.push((name.to_owned(), self)));
            Ok(())
        });
        self
    }
}

/// Takes the entry point's taps, each under a name of its own.
pub(super) fn take_named() -> Vec<(String, Tensor)> {
    let mut taps = with(|recorder| std::mem::take(&mut recorder.taps));
    let mut places: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    for (place, (name, _)) in taps.iter().enumerate() {
        places.entry(name.clone()).or_default().push(place);
    }
    for (name, repeats) in places.iter().filter(|(_, repeats)| repeats.len() > 1) {
        for (number, &place) in repeats.iter().enumerate() {
            let numbered = format!("{name}.{number}");
            if places.contains_key(&numbered) {
                let clash = format!("`{name}` is repeated, so `{numbered}` names two values");
                try_attempt::<()>("tap", || Err(mistake(clash).help("rename one of them")));
            }
            taps[place].0 = numbered;
        }
    }
    taps
}

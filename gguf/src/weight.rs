//! A weight as transformers has it, and where its rows are in the files.

use std::ops::Range;

use tensorweld_ir::{DType, Quantization};

use crate::blocks::{Form, Kind, READABLE};
use crate::header::Stored;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Weight {
    pub shape: Vec<usize>,
    /// The length of a row. A vector's rows are its elements.
    pub cols: usize,
    spans: Vec<Span>,
    pub(crate) turn: Option<Turn>,
    /// Undoes what the converter did to each value.
    pub(crate) undo: Option<fn(f32) -> f32>,
}

/// Rows that follow each other in a file.
#[derive(Clone, Copy)]
struct Span {
    kind: Kind,
    file: usize,
    offset: u64,
    rows: usize,
}

/// The elements of each so many `rows` make `[outer, inner]` equal pieces, which are transposed.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub rows: usize,
    pub outer: usize,
    pub inner: usize,
}

impl Weight {
    pub(crate) fn new(name: &str, Stored { kind, shape, file, offset }: Stored) -> Result<Weight> {
        let kind = kind.map_err(|kind| {
            Error(format!("`{name:.100}` is {kind}, but only {READABLE} are read"))
        })?;
        let is_vector = shape.len() == 1 && matches!(kind, Kind::Floats(_));
        let cols = if is_vector { 1 } else { shape[shape.len() - 1] };
        let spans = vec![Span { kind, file, offset, rows: shape.iter().product::<usize>() / cols }];
        Ok(Weight { shape, cols, spans, turn: None, undo: None })
    }

    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.rows).sum()
    }

    /// The type that holds it as it is. It has none if it joins tensors of different types, or if
    /// putting its columns in order would break up its blocks.
    pub fn kind(&self) -> Option<Kind> {
        let kind = self.spans[0].kind;
        let piece =
            self.turn.map_or(self.cols, |own| own.rows * self.cols / (own.outer * own.inner));
        let is_kept =
            self.spans.iter().all(|span| span.kind == kind) && piece.is_multiple_of(kind.block().0);
        if self.undo.is_some() { Some(Kind::Floats(DType::F32)) } else { is_kept.then_some(kind) }
    }

    /// The type that a model had best store it in.
    pub(crate) fn nearest_kind(&self) -> Kind {
        let is_floats = self.spans.iter().all(|span| matches!(span.kind, Kind::Floats(_)));
        let finest =
            if is_floats { Kind::Floats(DType::F32) } else { Kind::Quantized(Quantization::Q8_0) };
        self.kind().unwrap_or(finest)
    }

    /// Its rows in these ranges, one after another.
    pub(crate) fn pick(&self, ranges: impl IntoIterator<Item = Range<usize>>) -> Weight {
        let spans = Vec::from_iter(ranges.into_iter().flat_map(|range| self.within(range)));
        let mut picked = Weight { spans, ..self.clone() };
        picked.shape[0] = picked.rows();
        picked
    }

    /// Their rows, one after another.
    pub(crate) fn join(parts: impl IntoIterator<Item = Weight>, shape: Vec<usize>) -> Weight {
        let spans = parts.into_iter().flat_map(|part| part.spans).collect();
        Weight { cols: shape[shape.len() - 1], shape, spans, turn: None, undo: None }
    }

    fn within(&self, rows: Range<usize>) -> impl Iterator<Item = Span> {
        let mut end = 0;
        self.spans.iter().filter_map(move |span| {
            let first = end;
            end += span.rows;
            let (from, to) = (rows.start.max(first), rows.end.min(end));
            (from < to).then(|| {
                let skipped = span.kind.bytes((from - first) * self.cols) as u64;
                Span { offset: span.offset + skipped, rows: to - from, ..*span }
            })
        })
    }

    /// These rows, as f32s or in a form that its [`kind`](Self::kind) has. `fetch` takes a file's
    /// number, an offset and a length.
    pub fn read<E>(
        &self,
        rows: Range<usize>,
        form: Form,
        fetch: impl Fn(usize, u64, usize) -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        let unit = self.turn.map_or(1, |turn| turn.rows);
        let (whole, mut bytes) =
            (rows.start / unit * unit..rows.end.next_multiple_of(unit), Vec::new());
        for Span { kind, file, offset, rows } in self.within(whole.clone()) {
            kind.convert(&fetch(file, offset, kind.bytes(rows * self.cols))?, form, &mut bytes);
        }
        if let Some(undo) = self.undo {
            for value in bytes.as_chunks_mut().0 {
                *value = undo(f32::from_le_bytes(*value)).to_le_bytes();
            }
        }
        let Some(Turn { outer, inner, .. }) = self.turn.filter(|_| !bytes.is_empty()) else {
            return Ok(bytes);
        };
        let (row, mut turned) = (bytes.len() / whole.len(), Vec::with_capacity(bytes.len()));
        let piece = unit * row / (outer * inner);
        for own in bytes.chunks(unit * row) {
            for at in 0..outer * inner {
                turned.extend(&own[(at % outer * inner + at / outer) * piece..][..piece]);
            }
        }
        turned.drain(..(rows.start - whole.start) * row);
        turned.truncate(rows.len() * row);
        Ok(turned)
    }
}

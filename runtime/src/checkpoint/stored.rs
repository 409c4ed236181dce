//! The tensors of a checkpoint, whose bytes are read only when they are needed.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use tensorweld_ir::{DType, Quantization};

use super::convert;
use super::shard::Shard;
use crate::Result;
use crate::memory::{PIECE, host_vec};

/// What a checkpoint holds.
#[derive(Default)]
pub(super) struct Stored<'a> {
    pub tensors: BTreeMap<String, Tensor<'a>>,
    pub metadata: HashMap<String, String>,
}

#[derive(Clone)]
pub(super) struct Tensor<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Its bytes are these, one after another.
    runs: Vec<Run<'a>>,
}

#[derive(Clone)]
struct Run<'a> {
    place: Place<'a>,
    start: usize,
    length: usize,
}

#[derive(Clone)]
enum Place<'a> {
    Memory(&'a [u8]),
    Owned(Arc<Vec<u8>>),
    File { shard: &'a Shard, offset: u64 },
    Computed(Arc<dyn Computed>),
}

/// Bytes that are made from a file's as they are read.
pub(super) trait Computed: Send + Sync {
    fn read(&self, start: usize, length: usize) -> Result<Vec<u8>>;

    /// The list of parts that these f32s are widened from, if they have this format and rows of `cols`.
    fn parts(&self, format: Quantization, cols: usize) -> Option<Vec<Arc<dyn Computed>>>;
}

impl<'a> Tensor<'a> {
    fn new(dtype: Dtype, shape: Vec<usize>, length: usize, place: Place<'a>) -> Self {
        Tensor { dtype, shape, runs: vec![Run { place, start: 0, length }] }
    }

    pub fn in_memory(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Self {
        Tensor::new(convert::stored(dtype), shape.to_vec(), bytes.len(), Place::Memory(bytes))
    }

    pub fn owning(dtype: Dtype, shape: Vec<usize>, bytes: Vec<u8>) -> Self {
        Tensor::new(dtype, shape, bytes.len(), Place::Owned(Arc::new(bytes)))
    }

    /// `data` is where the shard's header ends.
    pub fn in_file(shard: &'a Shard, data: u64, info: &TensorInfo) -> Self {
        let (start, end) = info.data_offsets;
        let place = Place::File { shard, offset: data + start as u64 };
        Tensor::new(info.dtype, info.shape.clone(), end - start, place)
    }

    #[cfg_attr(not(feature = "gguf"), expect(dead_code))]
    pub fn computed(dtype: Dtype, shape: Vec<usize>, source: Arc<dyn Computed>) -> Self {
        let length = shape.iter().product::<usize>() * (dtype.bitsize() / 8);
        Tensor::new(dtype, shape, length, Place::Computed(source))
    }

    /// The list of its parts, if its file has all its rows in this format.
    pub fn parts(&self, format: Quantization) -> Option<Vec<Self>> {
        let (&cols, leading) = self.shape.split_last()?;
        let (row, layouts) = (cols * size_of::<f32>(), format.encoding().parts(cols).list());
        let mut parts = Vec::from_iter(layouts.iter().map(|&(dtype, cols)| Tensor {
            dtype: convert::stored(dtype),
            shape: [leading, &[cols]].concat(),
            runs: Vec::new(),
        }));
        for Run { place, start, length } in &self.runs {
            let Place::Computed(source) = place else { return None };
            let sources =
                source.parts(format, cols).filter(|_| start % row == 0 && length % row == 0)?;
            for ((part, source), (dtype, cols)) in parts.iter_mut().zip(sources).zip(&layouts) {
                let [start, length] = [start, length].map(|own| own / row * cols * dtype.size());
                part.runs.push(Run { place: Place::Computed(source), start, length });
            }
        }
        Some(parts)
    }

    /// `shape` has as many elements.
    pub fn reshaped(self, shape: Vec<usize>) -> Self {
        Tensor { shape, ..self }
    }

    /// The parts differ only in the size of `axis`.
    pub fn cat(parts: &[Self], axis: usize) -> Self {
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let lines = Vec::from_iter(parts.iter().map(|part| part.lines(axis, 0..part.shape[axis])));
        let count = lines.iter().map(Vec::len).max().unwrap_or(0);
        let runs =
            (0..count).flat_map(|at| lines.iter().filter_map(move |own| own.get(at)).flatten());
        Tensor { dtype: parts[0].dtype, shape, runs: runs.cloned().collect() }
    }

    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Self {
        let mut shape = self.shape.clone();
        shape[axis] = range.len();
        Tensor { dtype: self.dtype, shape, runs: self.lines(axis, range).concat() }
    }

    /// For each position along the axes before `axis`, the runs of this range along it.
    fn lines(&self, axis: usize, range: Range<usize>) -> Vec<Vec<Run<'a>>> {
        if self.length() == 0 {
            return Vec::new();
        }
        let count: usize = self.shape[..axis].iter().product();
        let step = self.length() / count / self.shape[axis];
        let start = |line: usize| (line * self.shape[axis] + range.start) * step;
        (0..count).map(|line| self.cut(start(line), range.len() * step)).collect()
    }

    /// The runs that hold these of its bytes.
    fn cut(&self, start: usize, length: usize) -> Vec<Run<'a>> {
        let mut end = 0;
        let overlap = |run: &Run<'a>| {
            let first = end;
            end += run.length;
            let (from, to) = (start.max(first), (start + length).min(end));
            (from < to).then(|| Run {
                place: run.place.clone(),
                start: run.start + from - first,
                length: to - from,
            })
        };
        self.runs.iter().filter_map(overlap).collect()
    }

    fn length(&self) -> usize {
        self.runs.iter().map(|run| run.length).sum()
    }

    pub fn bytes(&self) -> Result<Cow<'a, [u8]>> {
        self.read(0, self.length())
    }

    /// The bytes in order, a few whole elements at a time.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Cow<'a, [u8]>>> {
        let piece = |start| self.read(start, PIECE.min(self.length() - start));
        (0..self.length()).step_by(PIECE).map(piece)
    }

    pub fn equals(&self, other: &Tensor) -> Result<bool> {
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        for (own, other) in self.pieces().zip(other.pieces()) {
            if own? != other? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn read(&self, start: usize, length: usize) -> Result<Cow<'a, [u8]>> {
        let runs = self.cut(start, length);
        if let [only] = &runs[..] {
            return only.read();
        }
        let mut bytes = host_vec(length)?;
        runs.iter().try_for_each(|run| run.read().map(|own| bytes.extend_from_slice(&own)))?;
        Ok(bytes.into())
    }
}

impl<'a> Run<'a> {
    fn read(&self) -> Result<Cow<'a, [u8]>> {
        let Run { start, length, .. } = *self;
        Ok(match &self.place {
            Place::Memory(bytes) => bytes[start..][..length].into(),
            Place::Owned(bytes) => bytes[start..][..length].to_vec().into(),
            Place::File { shard, offset } => shard.read(offset + start as u64, length)?.into(),
            Place::Computed(source) => source.read(start, length)?.into(),
        })
    }
}

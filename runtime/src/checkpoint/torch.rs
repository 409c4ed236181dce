//! The tensors in a file that `torch.save` wrote: a zip archive, or pickles in a row before
//! PyTorch 1.6. Errors continue the sentence "cannot load PATH:".

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use rawzip::{CompressionMethod, RECOMMENDED_BUFFER_SIZE, ZipArchive};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::pickle::{Id, Object, Pickle};
use super::shard::Shard;
use super::stored::Tensor;
use crate::Result;
use crate::memory::host_vec;

/// The most bytes of all the keys together. Dictionaries that hold each other have keys without end.
const MOST_KEY_BYTES: usize = 1 << 24;
/// How many times the file's size its tensors may take once they are in row-major order.
const MOST_GROWTH: u64 = 4;

/// Where each storage's bytes lie in the file.
type Storages = HashMap<String, Range<u64>>;
type Parsed<T> = std::result::Result<T, Box<dyn Error>>;

/// A tensor, as the pickle describes it. The offset and the strides count elements.
struct View<'p> {
    storage: &'p str,
    dtype: Dtype,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// Whether a file that starts like this is PyTorch's. A safetensors header's length may look the same.
pub(super) fn is_own(opening: &[u8]) -> bool {
    matches!(opening, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..])
        && opening.get(4..9) != Some(b"\0\0\0\0{")
}

/// The tensors in its dictionaries. Those of a nested one have its key and a dot before theirs.
pub(super) fn read(shard: &Shard) -> Result<BTreeMap<String, Tensor<'_>>> {
    let damaged = |why| shard.refusal(format!("it is no PyTorch pickle that can be read ({why})"));
    let parsed = if shard.read(0, 2)? == b"PK" { archive(shard) } else { in_a_row(shard) };
    let (pickle, storages) = parsed.map_err(damaged)?;
    let (mut tensors, mut room) = (BTreeMap::new(), shard.length().saturating_mul(MOST_GROWTH));
    for (key, view) in views(&pickle).map_err(damaged)? {
        let found = storages.get(view.storage).and_then(|storage| view.stretch(shard, storage));
        let stretch =
            found.ok_or_else(|| damaged(format!("`{key}` lies outside its data").into()))?;
        let tensor = if view.is_row_major() {
            stretch.reshaped(view.shape)
        } else {
            let bytes = view
                .shape
                .iter()
                .fold(view.size() as u64, |all, &own| all.saturating_mul(own as u64));
            let cost = bytes.max((stretch.shape[0] * view.size()) as u64);
            room = room.checked_sub(cost).ok_or_else(|| {
                shard.refusal(format!(
                    "`{key}` is a view of far more than the file holds; save a `clone()` of it"
                ))
            })?;
            let gathered = view.gather(&stretch.bytes()?)?;
            Tensor::owning(view.dtype, view.shape, gathered)
        };
        tensors.insert(key, tensor);
    }
    if tensors.is_empty() {
        return Err(
            shard.refusal("its pickle holds no dictionary of tensors; save `model.state_dict()`")
        );
    }
    Ok(tensors)
}

fn archive(shard: &Shard) -> Parsed<(Pickle, Storages)> {
    let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_seekable(shard.file(), &mut buffer)?;
    let (mut entries, mut members) = (archive.entries(&mut buffer), Storages::new());
    while let Some(entry) = entries.next_entry()? {
        let path = String::from_utf8_lossy(entry.file_path().as_bytes()).into_owned();
        // Everything is in one folder, which is named after the file.
        let name = path.split_once('/').map_or("", |(_, name)| name);
        if name == "constants.pkl" || entry.compression_method() != CompressionMethod::STORE {
            return Err("`torch.save` did not write it; save `model.state_dict()` with that".into());
        }
        let (start, end) = archive.get_entry(entry.wayfinder())?.compressed_data_range();
        members.insert(name.strip_prefix("data/").unwrap_or(name).to_owned(), start..end);
    }
    let member = |range: &Range<u64>| {
        let mut file = shard.file();
        file.seek(SeekFrom::Start(range.start))
            .map(|_| BufReader::new(file.take(range.end - range.start)))
    };
    if members.get("byteorder").map(member).transpose()?.is_some_and(|order| {
        order.bytes().next().is_some_and(|first| first.is_ok_and(|own| own == b'b'))
    }) {
        return Err("it is big-endian".into());
    }
    Ok((Pickle::read(member(members.get("data.pkl").ok_or("it has no data.pkl")?)?)?, members))
}

/// A magic number, a version, the machine, the data and the storages' keys. Then each storage has
/// its count of elements before it.
fn in_a_row(shard: &Shard) -> Parsed<(Pickle, Storages)> {
    let mut input = BufReader::new(shard.file());
    input.rewind()?;
    (0..3).try_for_each(|_| Pickle::read(&mut input).map(drop))?;
    let (pickle, keys) = (Pickle::read(&mut input)?, Pickle::read(&mut input)?);
    let types: HashMap<_, _> =
        (0..pickle.objects.len()).filter_map(|id| storage(&pickle, id)).collect();
    let (mut storages, mut end) = (Storages::new(), input.stream_position()?);
    for &key in keys.items(keys.root).ok_or("it lists no storages")? {
        let (key, dtype) = keys
            .text(key)
            .and_then(|key| types.get_key_value(key))
            .ok_or("a storage has no type")?;
        let mut count = [0; 8];
        input.seek(SeekFrom::Start(end)).and_then(|_| input.read_exact(&mut count))?;
        let start = end + 8;
        end = u64::from_le_bytes(count)
            .saturating_mul(dtype.bitsize() as u64 / 8)
            .saturating_add(start);
        storages.insert((*key).to_owned(), start..end);
    }
    Ok((pickle, storages))
}

fn views(pickle: &Pickle) -> Parsed<Vec<(String, View<'_>)>> {
    let (mut found, mut pending, mut spent) = (Vec::new(), vec![(String::new(), pickle.root)], 0);
    while let Some((path, id)) = pending.pop() {
        match &pickle.objects[id] {
            Object::Dict(entries) => {
                for &[key, value] in entries.as_chunks().0 {
                    let key = pickle
                        .text(key)
                        .map(str::to_owned)
                        .or(pickle.int(key).map(|own| own.to_string()));
                    let key = key.unwrap_or_default();
                    spent += path.len() + key.len() + 1;
                    if spent > MOST_KEY_BYTES {
                        return Err("its keys are too long".into());
                    }
                    pending
                        .push((if path.is_empty() { key } else { format!("{path}.{key}") }, value));
                }
            }
            &Object::Call(function, _)
                if pickle
                    .text(function)
                    .is_some_and(|name| name.starts_with("torch._utils._rebuild")) =>
            {
                let view = View::of(pickle, id)
                    .ok_or_else(|| format!("`{path}` is no dense tensor of a usual type"))?;
                found.push((path, view));
            }
            _ => {}
        }
    }
    Ok(found)
}

/// The key and the element type, if this refers to a whole storage.
fn storage(pickle: &Pickle, id: Id) -> Option<(&str, Dtype)> {
    let Object::Persistent(reference) = pickle.objects[id] else { return None };
    let &[_, class, key, _device, _count, ref part @ ..] = pickle.items(reference)? else {
        return None;
    };
    let dtype = match pickle.text(class)?.strip_prefix("torch.")?.strip_suffix("Storage")? {
        "Double" => Dtype::F64,
        "Float" => Dtype::F32,
        "Half" => Dtype::F16,
        "BFloat16" => Dtype::BF16,
        "Long" => Dtype::I64,
        "Int" => Dtype::I32,
        "Short" => Dtype::I16,
        "Char" => Dtype::I8,
        "Byte" => Dtype::U8,
        "Bool" => Dtype::BOOL,
        _ => return None,
    };
    part.iter().all(|&own| pickle.items(own).is_none()).then_some((pickle.text(key)?, dtype))
}

impl<'p> View<'p> {
    fn of(pickle: &'p Pickle, id: Id) -> Option<View<'p>> {
        const MOST_AXES: usize = 64;
        let arguments = |id: Id, names: &[&str]| match pickle.objects[id] {
            Object::Call(function, all)
                if names
                    .contains(&pickle.text(function)?.strip_prefix("torch._utils._rebuild_")?) =>
            {
                pickle.items(all)
            }
            _ => None,
        };
        let id = arguments(id, &["parameter", "parameter_with_state"])
            .and_then(<[Id]>::first)
            .map_or(id, |&own| own);
        // A seventh argument marks a tensor that is negated or conjugated lazily.
        let all = arguments(id, &["tensor", "tensor_v2"]).filter(|all| all.len() < 7)?;
        let &[data, offset, shape, strides, ..] = all else { return None };
        let number = |&id: &Id| usize::try_from(pickle.int(id)?).ok();
        let numbers = |id| {
            pickle
                .items(id)
                .filter(|all| all.len() <= MOST_AXES)?
                .iter()
                .map(number)
                .collect::<Option<Vec<_>>>()
        };
        let ((storage, dtype), shape, strides) =
            (storage(pickle, data)?, numbers(shape)?, numbers(strides)?);
        shape.iter().try_fold(8usize, |bytes, &size| bytes.checked_mul(size.max(1)))?;
        (shape.len() == strides.len()).then_some(View {
            storage,
            dtype,
            offset: number(&offset)?,
            shape,
            strides,
        })
    }

    fn size(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    fn is_row_major(&self) -> bool {
        let step =
            |wanted, (size, stride)| (size == 1 || stride == wanted).then_some(wanted * size);
        self.shape.contains(&0) || self.axes().rev().try_fold(1, step).is_some()
    }

    /// The storage from its first element to its last, if they are all inside it and the file.
    fn stretch<'s>(&self, shard: &'s Shard, storage: &Range<u64>) -> Option<Tensor<'s>> {
        let reach = |count: usize, (size, stride): (usize, usize)| {
            count.checked_add((size - 1).checked_mul(stride)?)
        };
        let count = if self.shape.contains(&0) { 0 } else { self.axes().try_fold(1, reach)? };
        let end = self.offset.checked_add(count)?.checked_mul(self.size())?;
        let info = TensorInfo {
            dtype: self.dtype,
            shape: vec![count],
            data_offsets: (self.offset * self.size(), end),
        };
        let is_inside = storage.start.checked_add(end as u64)? <= storage.end.min(shard.length());
        is_inside.then(|| Tensor::in_file(shard, storage.start, &info))
    }

    /// The elements in row-major order.
    fn gather(&self, stretch: &[u8]) -> Result<Vec<u8>> {
        let (count, size) = (self.shape.iter().product(), self.size());
        let mut bytes = host_vec(count * size)?;
        for flat in 0..count {
            let step = |(at, rest): (usize, usize), (size, stride)| {
                (at + rest % size * stride, rest / size)
            };
            let (at, _) = self.axes().rev().fold((0, flat), step);
            bytes.extend_from_slice(&stretch[at * size..][..size]);
        }
        Ok(bytes)
    }
}

//! Memory that objects to every access that a device would get wrong in silence.

use std::collections::HashMap;

use tensorweld_ir::interpret::Elements;
use tensorweld_ir::plan::Location;
use tensorweld_ir::{DType, Literal};

/// A piece of work that is not ordered with any other of its wave.
pub type Worker = (usize, i64, i64);

#[derive(Clone, Copy, Default)]
struct Byte {
    /// The element that this byte is part of, and which part.
    holds: Option<(DType, Literal, usize)>,
    /// The latest wave to write it, and who did.
    writer: Option<(usize, Worker)>,
    /// The latest wave to read it, and who did if there was only one.
    reader: Option<(usize, Option<Worker>)>,
}

/// A binding: the buffer (for the arena, at offset zero), the byte it starts at, and its type.
#[derive(Clone, Copy, Debug)]
pub struct Pointer {
    pub buffer: Location,
    pub start: i64,
    pub dtype: DType,
}

#[derive(Default)]
pub struct Memory {
    buffers: HashMap<Location, Vec<Byte>>,
    pub wave: usize,
}

impl Memory {
    pub fn allocate(&mut self, buffer: Location, bytes: usize) {
        self.buffers.insert(buffer, vec![Byte::default(); bytes]);
    }

    pub fn upload(&mut self, buffer: Location, dtype: DType, elements: &[Literal]) {
        self.allocate(buffer, elements.len() * dtype.size());
        for (at, &element) in (0..).zip(elements) {
            self.store(Pointer { buffer, start: 0, dtype }, at, element, (0, 0, 0));
        }
    }

    /// Has no effect after the first time.
    pub fn upload_table(&mut self, table: usize, dtype: DType, words: &[u64]) {
        let elements = words.iter().flat_map(|&word| match dtype {
            DType::F32 => [word as u32, (word >> 32) as u32]
                .map(|bits| Literal::Float(f32::from_bits(bits)))
                .into(),
            _ => vec![Literal::Int(word as i64)],
        });
        if !self.buffers.contains_key(&Location::Table(table)) {
            let wave = std::mem::take(&mut self.wave);
            self.upload(Location::Table(table), dtype, &Vec::from_iter(elements));
            self.wave = wave;
        }
    }

    pub fn download(&mut self, buffer: Location, dtype: DType) -> Elements {
        self.wave += 1;
        let count = (self.buffers[&buffer].len() / dtype.size()) as i64;
        (0..count).map(|at| self.load(Pointer { buffer, start: 0, dtype }, at, (0, 0, 0))).collect()
    }

    fn bytes(&mut self, pointer: Pointer, element: i64) -> &mut [Byte] {
        let size = pointer.dtype.size();
        let buffer = self.buffers.get_mut(&pointer.buffer).expect("the buffer exists");
        let at = usize::try_from(pointer.start + element * size as i64).ok();
        let bytes = at
            .filter(|at| element >= 0 && at % size == 0)
            .and_then(|at| buffer.get_mut(at..at + size));
        bytes.unwrap_or_else(|| panic!("element {element} of {pointer:?} is outside its buffer"))
    }

    pub fn load(&mut self, pointer: Pointer, element: i64, worker: Worker) -> Literal {
        let wave = self.wave;
        let mut value = Literal::Int(0);
        for (part, byte) in self.bytes(pointer, element).iter_mut().enumerate() {
            match byte.holds {
                Some((dtype, own, place)) if (dtype, place) == (pointer.dtype, part) => value = own,
                _ => panic!("element {element} of {pointer:?} is read but was not written"),
            }
            let races = byte.writer.is_some_and(|(own, _)| own == wave);
            assert!(!races, "element {element} of {pointer:?} is read in the wave that writes it");
            let is_shared = byte.reader.is_some_and(|(own, by)| own == wave && by != Some(worker));
            byte.reader = Some((wave, (!is_shared).then_some(worker)));
        }
        value
    }

    pub fn store(&mut self, pointer: Pointer, element: i64, value: Literal, worker: Worker) {
        let wave = self.wave;
        for (part, byte) in self.bytes(pointer, element).iter_mut().enumerate() {
            let races = byte.reader.is_some_and(|(own, by)| own == wave && by != Some(worker))
                || byte.writer.is_some_and(|(own, _)| own == wave);
            assert!(!races, "element {element} of {pointer:?} is written while another uses it");
            byte.holds = Some((pointer.dtype, value, part));
            byte.writer = Some((wave, worker));
        }
    }
}

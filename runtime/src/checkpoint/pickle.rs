//! Reads a Python pickle as data. A call in it is only written down: nothing is imported or run.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

/// The most bytes of one pickle. A state dict's takes about a hundred for each tensor.
const LONGEST: u64 = 1 << 25;

/// A place among a pickle's objects, which may be shared or hold themselves.
pub(super) type Id = usize;

pub(super) enum Object {
    Int(i64),
    Text(String),
    /// A tuple, a list or a set.
    Items(Vec<Id>),
    /// Keys and values by turns.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(String),
    /// What a function would give for a tuple of arguments.
    Call(Id, Id),
    /// A reference to something outside the pickle.
    Persistent(Id),
    Other,
}

pub(super) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

struct Machine<R> {
    input: R,
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

fn malformed() -> io::Error {
    io::Error::other("its instructions do not fit together")
}

impl Pickle {
    /// Reads one in protocol 2 to 5, and no further.
    pub fn read(input: impl BufRead) -> io::Result<Pickle> {
        let (objects, stack, marks, memo) = Default::default();
        let mut machine = Machine { input: input.take(LONGEST), objects, stack, marks, memo };
        loop {
            match machine.number(1)? as u8 {
                b'.' => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
                opcode => machine.step(opcode)?,
            }
        }
    }

    pub fn int(&self, id: Id) -> Option<i64> {
        if let Object::Int(value) = self.objects[id] { Some(value) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) | Object::Global(text) = &self.objects[id] {
            Some(text)
        } else {
            None
        }
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }
}

impl<R: BufRead> Machine<R> {
    /// The opcodes are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> io::Result<()> {
        let made = match opcode {
            0x88 | 0x89 => Object::Int((opcode == 0x88).into()),
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => Object::Int((self.number(4)? as i32).into()),
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 8 => Object::Other,
                bytes => {
                    let sign = -i64::from(bytes.last() >= Some(&0x80));
                    Object::Int(bytes.iter().rfold(sign, |high, &low| high << 8 | i64::from(low)))
                }
            },
            b'U' | 0x8c | b'T' | b'X' => {
                let bytes = self.counted(if matches!(opcode, b'U' | 0x8c) { 1 } else { 4 })?;
                Object::Text(String::from_utf8_lossy(&bytes).into_owned())
            }
            b'N' => Object::Other,
            b'G' => self.number(8).map(|_| Object::Other)?,
            b'C' => self.counted(1).map(|_| Object::Other)?,
            b'B' | 0x8b => self.counted(4).map(|_| Object::Other)?,
            b')' | b']' | 0x8f => Object::Items(Vec::new()),
            0x85..=0x87 => Object::Items(self.last(usize::from(opcode - 0x84))?),
            b't' | 0x91 => Object::Items(self.since_mark()?),
            b'}' => Object::Dict(Vec::new()),
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => match self.last(2).map(|parts| [0, 1].map(|at| &self.objects[parts[at]]))? {
                [Object::Text(module), Object::Text(name)] if module.len() + name.len() < 256 => {
                    Object::Global(format!("{module}.{name}"))
                }
                _ => Object::Other,
            },
            b'R' | 0x81 => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match &self.objects[function] {
                    Object::Global(name) if name == "collections.OrderedDict" => {
                        Object::Dict(Vec::new())
                    }
                    _ => Object::Call(function, arguments),
                }
            }
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.objects.len());
        self.objects.push(made);
        Ok(())
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8) -> io::Result<()> {
        match opcode {
            0x80 => _ = self.number(1)?,
            0x95 => _ = self.number(8)?,
            b'(' => self.marks.push(self.stack.len()),
            // An object's attributes are of no use here.
            b'0' | b'b' => _ = self.pop()?,
            b'1' => _ = self.since_mark()?,
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len() as u64,
                    _ => self.number(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last().ok_or_else(malformed)?);
            }
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let added = match opcode {
                    b'a' => self.last(1)?,
                    b's' => self.last(2)?,
                    _ => self.since_mark()?,
                };
                let holder = &mut self.objects[*self.stack.last().ok_or_else(malformed)?];
                if let Object::Items(items) | Object::Dict(items) = holder {
                    items.extend(added);
                }
            }
            _ => {
                return Err(io::Error::other(format!("the opcode {opcode:#04x} is not supported")));
            }
        }
        Ok(())
    }

    fn number(&mut self, width: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count. If they are cut short, reading the next opcode fails.
    fn counted(&mut self, width: usize) -> io::Result<Vec<u8>> {
        let (count, mut bytes) = (self.number(width)?, Vec::new());
        self.input.by_ref().take(count).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.input.read_line(&mut line).map(|_| line.trim_end().to_owned())
    }

    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn last(&mut self, count: usize) -> io::Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(malformed)?))
    }

    fn since_mark(&mut self) -> io::Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.last(count.ok_or_else(malformed)?)
    }
}

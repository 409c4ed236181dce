//! An array that a server holds.

use std::sync::{Arc, Mutex};

use tensorweld_ir::DType;

use super::link::{Connection, Slot};
use crate::input::byte_count;
use crate::remote::wire::{self, Command, Id, Tensor};
use crate::{Result, lock};

pub(crate) struct RemoteArray {
    connection: Arc<Connection>,
    id: Id,
    length: usize,
    /// The host's values stay here until a call needs them.
    unsent: Mutex<Option<Tensor>>,
    /// For a result, its model, its call and its place among that call's results.
    origin: Option<(Id, Slot, usize)>,
}

impl RemoteArray {
    pub fn new(connection: &Arc<Connection>, dtype: DType, shape: &[usize], bytes: &[u8]) -> Self {
        RemoteArray {
            connection: connection.clone(),
            id: connection.ids(1),
            length: bytes.len(),
            unsent: Mutex::new(Some(Tensor::new(dtype, shape, bytes.to_vec()))),
            origin: None,
        }
    }

    pub(super) fn result(
        connection: &Arc<Connection>,
        id: Id,
        (dtype, shape): (DType, &[usize]),
        origin: (Id, Slot, usize),
    ) -> Self {
        RemoteArray {
            connection: connection.clone(),
            id,
            length: byte_count(dtype, shape),
            unsent: Mutex::default(),
            origin: Some(origin),
        }
    }

    /// Its id, for commands that are queued from now on.
    pub(super) fn lend(&self) -> Result<Id> {
        let mut unsent = lock(&self.unsent);
        if let Some(tensor) = &*unsent {
            self.connection.post(Command::Upload(self.id), vec![tensor.clone()])?;
        }
        *unsent = None;
        Ok(self.id)
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let known = lock(&self.unsent).as_ref().map(|tensor| tensor.bytes.clone());
        let bytes = match known.or_else(|| self.delivered()) {
            Some(bytes) => bytes,
            None => self.download()?,
        };
        sized(bytes, self.length)
    }

    /// The bytes, if they came with the answer to the call.
    fn delivered(&self) -> Option<Vec<u8>> {
        let (_, call, place) = self.origin.as_ref()?;
        Some(call.get()?.as_ref().ok()?.1.get(*place)?.bytes.clone())
    }

    fn download(&self) -> Result<Vec<u8>> {
        let slot = self.connection.note(Command::Download(self.id));
        let model = self.origin.as_ref().map(|&(model, ..)| model);
        self.connection.wait_unless(model, &slot, || self.delivered().is_some())?;
        match self.delivered() {
            Some(bytes) => Ok(bytes),
            None => Ok(self
                .connection
                .wait(model, slot)?
                .1
                .pop()
                .map_or_else(Vec::new, |own| own.bytes)),
        }
    }
}

impl Drop for RemoteArray {
    fn drop(&mut self) {
        if lock(&self.unsent).is_none() {
            self.connection.note(Command::Free(self.id));
        }
    }
}

pub(super) fn sized(bytes: Vec<u8>, length: usize) -> Result<Vec<u8>> {
    match bytes.len() {
        given if given == length => Ok(bytes),
        given => Err(wire::malformed(format_args!("{given} bytes came for a tensor of {length}"))),
    }
}

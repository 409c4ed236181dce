//! What can go wrong at run time.

use std::fmt;

/// The result of anything that can fail at run time.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names its cause.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument has the wrong length, shape, type, name or device. Nothing ran.
    Input,
    /// An index or a label was out of range. The call that met it changed no state, and neither
    /// did any call between that one and this report.
    Index,
    /// A checkpoint could not be read or written, or does not fit the model. No state changed.
    Checkpoint,
    /// The weights would have been changed while a fork shares them.
    Shared,
    /// The device has too little memory.
    OutOfMemory,
    /// The device is missing, unusable or has failed.
    Device,
    /// [`check_finite`](crate::Instance::check_finite) found a NaN. No state changed.
    NotANumber,
    /// A server could not be reached, did not answer in time, or refused the client. An entry point
    /// that returns this was not called.
    Connection,
    /// The model's Rust, as rustc compiled it, does not compute what `#[model]` made of it.
    Miscompiled,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error { kind, message: message.into() }
    }

    pub(crate) fn input(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Input, message)
    }

    pub(crate) fn device(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Device, message)
    }

    #[cfg(feature = "remote")]
    pub(crate) fn connection(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Connection, message)
    }

    /// The same error, saying what was being done.
    pub(crate) fn during(self, what: impl fmt::Display) -> Error {
        Error::new(self.kind, format!("{what}: {}", self.message))
    }

    /// Names the checkpoint in an error about it or about the memory for it. One that an earlier
    /// call has left pending stays as it is.
    pub(crate) fn in_checkpoint(self, what: impl fmt::Display) -> Error {
        match self.kind {
            ErrorKind::Checkpoint | ErrorKind::OutOfMemory => self.during(what),
            _ => self,
        }
    }

    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The message as it is, because this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

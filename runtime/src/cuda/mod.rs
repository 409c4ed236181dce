//! The CUDA backend.

use std::sync::Arc;

use crate::backend::Backend;
use crate::{Error, Result};

pub(crate) fn open(_: usize) -> Result<Arc<dyn Backend>> {
    Err(Error::device("the CUDA backend is not available"))
}

#[cfg(feature = "emulation")]
pub(crate) fn open_emulated() -> Result<Arc<dyn Backend>> {
    open(0)
}

pub(crate) fn gpu_is_present() -> bool {
    false
}

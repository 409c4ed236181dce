//! Tensorweld.

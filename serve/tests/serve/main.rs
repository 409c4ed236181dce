//! The decoder, the engine and the server, on tiny models that transformers saved.

mod browser;
mod commands;
mod engine;
mod families;
mod gguf;
mod models;
mod process;
mod protocol;

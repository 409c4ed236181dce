//! Serving a model on one machine, and using it from another as a `remote://host:port` device.
//!
//! A client numbers its models and arrays itself, so it can queue commands about results that do
//! not exist yet. They travel in numbered batches, which the server runs once each and in order.

mod client;
mod server;
mod tls;
mod token;
mod wire;

pub use client::Client;
pub(crate) use client::{Connection, RemoteArray, RemoteModel};
pub use server::{Server, Serving};

//! From text to tokens and back.

mod template;
mod vocabulary;
mod writer;

pub use template::{Message, Variables};
pub use vocabulary::Vocabulary;
pub use writer::{Piece, Writer};

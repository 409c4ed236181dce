pub mod bert;
#[cfg(feature = "decoder")]
pub mod decoder;
pub mod gpt;
pub mod llama;
pub mod mappings;
mod mixture;
pub mod resnet;
pub mod roberta;
mod settings;
pub mod t5;
pub mod transformer;
pub mod vit;
pub mod whisper;

pub mod bert;
pub mod gpt;
pub mod llama;
pub mod mappings;
pub mod resnet;
mod settings;

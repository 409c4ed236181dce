pub mod gpt;

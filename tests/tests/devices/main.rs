//! What must hold on every device: the CPU, emulated CUDA and a GPU.

mod accuracy;
mod attention;
mod budgets;
mod calls;
mod checkpoints;
mod cpu;
mod data;
mod driver;
mod edited_models;
mod emulator;
mod experts;
mod heavy;
mod inspection;
mod kernels;
mod leaks;
mod learned_biases;
mod linear_attention;
mod models;
#[cfg(feature = "mpi")]
mod mpirun;
#[cfg(unix)]
mod network;
mod pages;
mod pytorch_files;
mod quantised;
mod ranks;
mod recurrences;
#[cfg(feature = "remote")]
mod remote;
mod size_classes;
mod sparse;
mod training;
mod tuning;
mod variants;
mod webgpu;

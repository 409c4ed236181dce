//! What must hold on every device: the CPU, emulated CUDA and a GPU.

mod kernels;

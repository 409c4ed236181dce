//! The types and constants of `cuda.h` that the backend uses, which are the same from CUDA 12.4 on.
//!
//! They are not cudarc's, because its CUDA version is a cargo feature: ours would become that of
//! every crate in a user's build.

use std::ffi::{c_int, c_void};

/// A `CUresult`.
pub type Status = c_int;
/// A context, module, function, stream, event, graph or node.
pub type Handle = *mut c_void;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
pub const STUB_LIBRARY: Status = 34;
pub const DEVICE_UNAVAILABLE: Status = 46;
pub const NO_DEVICE: Status = 100;
pub const JIT_COMPILER_NOT_FOUND: Status = 221;
pub const UNSUPPORTED_PTX_VERSION: Status = 222;
pub const NOT_READY: Status = 600;
pub const SYSTEM_NOT_READY: Status = 802;
pub const SYSTEM_DRIVER_MISMATCH: Status = 803;
pub const COMPAT_NOT_SUPPORTED_ON_DEVICE: Status = 804;

pub const COMPUTE_MODE_PROHIBITED: c_int = 2;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
pub const STREAM_CAPTURE_MODE_RELAXED: u32 = 2;
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const STREAM_SET_CAPTURE_DEPENDENCIES: u32 = 1;
pub const TENSOR_MAP_FILL_ZEROS: u32 = 0;
pub const TENSOR_MAP_INTERLEAVE_NONE: u32 = 0;
pub const TENSOR_MAP_L2_PROMOTION_256B: u32 = 3;

#[repr(u32)]
pub enum DeviceAttribute {
    ClockRate = 13,
    MultiprocessorCount = 16,
    ComputeMode = 20,
    MemoryClockRate = 36,
    MemoryBusWidth = 37,
    CapabilityMajor = 75,
    CapabilityMinor = 76,
}

#[repr(u32)]
pub enum MapElement {
    U8 = 0,
    U16 = 1,
    U32 = 2,
    U64 = 4,
    RoundedToTf32 = 11,
}

#[repr(u32)]
pub enum Swizzle {
    None = 0,
    Bytes32 = 1,
    Bytes64 = 2,
    Bytes128 = 3,
}

#[repr(C, align(128))]
pub struct TensorMap(pub [u8; 128]);

/// A `CUlaunchAttribute`, whose value is a union of 64 bytes.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: u32,
    padding: u32,
    pub value: [u32; 16],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION`.
    pub fn cluster(blocks: u32) -> Self {
        Self::new(4, &[blocks, 1, 1])
    }

    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
    pub fn early() -> Self {
        Self::new(6, &[1])
    }

    fn new(id: u32, words: &[u32]) -> Self {
        let mut value = [0; 16];
        value[..words.len()].copy_from_slice(words);
        Self { id, padding: 0, value }
    }
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// A `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub parameters: *mut *mut c_void,
    /// `extra`, `kern` and `ctx`.
    pub unused: [Handle; 3],
}

/// A `CUgraphEdgeData`.
#[repr(C)]
pub struct Edge {
    pub from_port: u8,
    pub to_port: u8,
    pub kind: u8,
    pub reserved: [u8; 5],
}

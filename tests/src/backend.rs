//! The devices that a test runs on.

use std::sync::LazyLock;

use tensorweld::{Builder, Device};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Cpu,
    /// The portable tier's CUDA C, run on the host.
    Emulated,
    /// The best tier that the GPU has.
    Gpu,
    GpuPortable,
    /// The first WebGPU adapter.
    Wgpu,
    /// The same with only what every adapter has: no subgroups or f16, and eight storage buffers.
    WgpuPlain,
}

impl Backend {
    /// Panics if the device is missing: a test that is run must not pass without it.
    pub fn device(self) -> Device {
        static EMULATED: LazyLock<Device> =
            LazyLock::new(|| Device::emulated_cuda(usize::MAX).unwrap());
        match self {
            Backend::Cpu => Device::cpu(),
            Backend::Emulated => EMULATED.clone(),
            Backend::Gpu | Backend::GpuPortable => Device::cuda(0).unwrap(),
            Backend::Wgpu | Backend::WgpuPlain => Device::wgpu(0).unwrap(),
        }
    }

    pub fn is_wgpu(self) -> bool {
        matches!(self, Backend::Wgpu | Backend::WgpuPlain)
    }

    pub fn build<M>(self, builder: Builder<M>) -> M {
        builder
            .portable_tier(matches!(self, Backend::GpuPortable | Backend::WgpuPlain))
            .build(&self.device())
            .unwrap()
    }
}

/// For each function of a [`Backend`], a module of the same name with a test for each device.
///
/// Those that need a GPU are ignored; `cargo test -- --ignored ::gpu` runs them. So are those that need
/// the `wgpu` feature and an adapter, which end in `::wgsl` and `::wgsl_plain`.
#[macro_export]
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn cpu() {
                super::$test($crate::Backend::Cpu);
            }

            $crate::on_each_device!(@wgpu $test);
            $crate::on_each_device!(@cuda $test);
        }
    )*};
    (@wgpu $test:ident) => {
        #[test]
        #[ignore = "needs an adapter"]
        fn wgsl() {
            super::$test($crate::Backend::Wgpu);
        }

        #[test]
        #[ignore = "needs an adapter"]
        fn wgsl_plain() {
            super::$test($crate::Backend::WgpuPlain);
        }
    };
    (@cuda $test:ident) => {
        #[test]
        #[cfg_attr(not(emulator), ignore = "needs Linux and g++")]
        fn emulated() {
            super::$test($crate::Backend::Emulated);
        }

        #[test]
        #[ignore = "needs a GPU"]
        fn gpu() {
            super::$test($crate::Backend::Gpu);
        }

        #[test]
        #[ignore = "needs a GPU"]
        fn gpu_portable() {
            super::$test($crate::Backend::GpuPortable);
        }
    };
}

/// Like [`on_each_device`], for WebGPU alone.
#[macro_export]
macro_rules! on_each_adapter {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::on_each_device!(@wgpu $test);
        }
    )*};
}

/// Like [`on_each_device`], for CUDA alone.
#[macro_export]
macro_rules! on_each_cuda_device {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::on_each_device!(@cuda $test);
        }
    )*};
}

//! An open adapter, with `wgpu`'s callbacks turned into results.

use std::sync::{Arc, OnceLock};

use futures_channel::oneshot;
use wgpu::{
    Adapter, BufferDescriptor, BufferUsages, CommandEncoder, DeviceDescriptor, DeviceType,
    ErrorFilter, Features, MapMode, PollType, SubmissionIndex,
};

use super::IS_IN_BROWSER;
use crate::{Error, ErrorKind, Result};

pub(super) const OVERRUN_BINDING: u32 = 999;

/// A browser numbers none.
pub(super) type Submission = Option<SubmissionIndex>;

#[derive(Clone)]
pub(super) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: wgpu::Limits,
    /// For a software adapter, the word that `software.wgsl` sets.
    pub overrun: Option<wgpu::Buffer>,
    /// The first error that no call was there to take. Work may be missing after it.
    failure: Arc<OnceLock<Error>>,
}

/// Bytes that are being copied to the host.
pub(super) struct Transfer {
    gpu: Gpu,
    /// They follow a copy of the overrun word.
    staging: wgpu::Buffer,
    submission: Submission,
    mapped: oneshot::Receiver<std::result::Result<(), wgpu::BufferAsyncError>>,
}

impl Gpu {
    pub async fn open(adapter: &Adapter) -> Result<Gpu> {
        // A browser wants a directive for subgroups that naga refuses.
        let subgroups = if IS_IN_BROWSER { Features::empty() } else { Features::SUBGROUP };
        let wanted = subgroups | Features::SHADER_F16 | Features::TIMESTAMP_QUERY;
        let descriptor = DeviceDescriptor {
            required_features: adapter.features() & wanted,
            required_limits: adapter.limits(),
            ..DeviceDescriptor::default()
        };
        let (device, queue) = adapter.request_device(&descriptor).await.map_err(failed)?;
        let failure = Arc::new(OnceLock::new());
        let [on_error, on_loss] = [failure.clone(), failure.clone()];
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(converted(error))));
        device.set_device_lost_callback(move |_, why| {
            _ = on_loss.set(Error::device(format!("the adapter was lost: {why}")))
        });
        let gpu = Gpu { limits: device.limits(), device, queue, overrun: None, failure };
        let is_software = !IS_IN_BROWSER && adapter.get_info().device_type == DeviceType::Cpu;
        let overrun =
            is_software.then(|| gpu.buffer(4, BufferUsages::STORAGE | BufferUsages::COPY_SRC));
        Ok(Gpu { overrun: overrun.transpose()?, ..gpu })
    }

    /// How many storage buffers a shader can have for its tensors.
    pub fn most_buffers(&self) -> u32 {
        let most = self.limits.max_storage_buffers_per_shader_stage.min(OVERRUN_BINDING - 2);
        most.saturating_sub(self.overrun.is_some().into())
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Makes something, with its errors kept to this call. A browser reports them only later.
    pub fn attempt<T>(&self, make: impl FnOnce(&wgpu::Device) -> T) -> Result<T> {
        self.check()?;
        if IS_IN_BROWSER {
            return Ok(make(&self.device));
        }
        let filters = [ErrorFilter::OutOfMemory, ErrorFilter::Validation, ErrorFilter::Internal];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let made = make(&self.device);
        let errors = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop()));
        errors.last().map_or(Ok(made), |error| Err(converted(error)))
    }

    pub fn buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.attempt(|device| device.create_buffer(&descriptor))
    }

    pub fn submit(&self, record: impl FnOnce(&mut CommandEncoder)) -> Result<Submission> {
        self.attempt(|device| {
            let mut encoder = device.create_command_encoder(&Default::default());
            record(&mut encoder);
            self.queue.submit([encoder.finish()])
        })
    }

    pub fn wait(&self, submission: Submission) -> Result<()> {
        if IS_IN_BROWSER {
            return Err(Error::device(
                "a browser cannot wait for its GPU; await a `download` of a result",
            ));
        }
        let until = PollType::Wait { submission_index: submission, timeout: None };
        let waited = self.device.poll(until);
        self.check().and(waited.map(drop).map_err(failed))
    }

    /// Both numbers are multiples of four.
    pub fn transfer(&self, source: &wgpu::Buffer, start: u64, length: u64) -> Result<Transfer> {
        let staging = self.buffer(4 + length, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        let submission = self.submit(|encoder| {
            self.overrun
                .iter()
                .for_each(|word| encoder.copy_buffer_to_buffer(word, 0, &staging, 0, 4));
            encoder.copy_buffer_to_buffer(source, start, &staging, 4, length)
        })?;
        let (sender, mapped) = oneshot::channel();
        staging.map_async(MapMode::Read, .., move |outcome| _ = sender.send(outcome));
        Ok(Transfer { gpu: self.clone(), staging, submission, mapped })
    }
}

impl Transfer {
    pub fn wait<T>(self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.gpu.wait(self.submission.clone())?;
        pollster::block_on(self.arrival(read))
    }

    /// Outside a browser nothing else drives the device, so this blocks too.
    pub async fn finish<T>(self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        if IS_IN_BROWSER { self.arrival(read).await } else { self.wait(read) }
    }

    async fn arrival<T>(self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let mapped = self.mapped.await;
        self.gpu.check()?;
        mapped.map_err(failed)?.map_err(failed)?;
        let all = self.staging.get_mapped_range(..).map_err(failed)?;
        if all[..4] != [0; 4] {
            _ = self.gpu.failure.set(Error::device(
                "this version of lavapipe ends a thread's loops after 65,535 turns, and a kernel needed more",
            ));
        }
        let value = self.gpu.check().map(|()| read(&all[4..]));
        drop(all);
        self.staging.destroy();
        value
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::device(format!("WebGPU: {error}"))
}

fn converted(error: wgpu::Error) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } => {
            Error::new(ErrorKind::OutOfMemory, "the adapter is out of memory")
        }
        other => failed(other),
    }
}

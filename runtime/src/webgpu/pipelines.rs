//! A program's shaders, each compiled by the driver when it is first needed.

use std::sync::OnceLock;

use tensorweld_ir::plan::{FaultUse, Feature, Shader};
use wgpu::{
    BindGroupLayout, BindGroupLayoutDescriptor, BindGroupLayoutEntry, BindingType,
    BufferBindingType, ComputePipeline, ComputePipelineDescriptor, Features,
    PipelineCompilationOptions, PipelineLayoutDescriptor, ShaderModuleDescriptor,
    ShaderRuntimeChecks, ShaderSource, ShaderStages,
};

use super::gpu::{Gpu, OVERRUN_BINDING};
use crate::{Error, Result};

pub(super) struct Pipelines {
    pub shaders: Vec<Shader>,
    compiled: Vec<OnceLock<Pipeline>>,
    /// Optional features are not used.
    is_plain: bool,
}

pub(super) struct Pipeline {
    pub pipeline: ComputePipeline,
    pub layout: BindGroupLayout,
}

impl Pipelines {
    pub fn new(shaders: Vec<Shader>, is_plain: bool) -> Pipelines {
        Pipelines { compiled: shaders.iter().map(|_| OnceLock::new()).collect(), shaders, is_plain }
    }

    pub fn get(&self, gpu: &Gpu, number: usize) -> Result<&Pipeline> {
        if let Some(known) = self.compiled[number].get() {
            return Ok(known);
        }
        let pipeline = self.compile(gpu, &self.shaders[number])?;
        Ok(self.compiled[number].get_or_init(|| pipeline))
    }

    fn compile(&self, gpu: &Gpu, shader: &Shader) -> Result<Pipeline> {
        let needed = shader.writes.len() + usize::from(shader.fault == FaultUse::Raises);
        let most = gpu.most_buffers();
        if needed > most as usize {
            return Err(Error::device(format!(
                "it binds {needed} buffers, but this adapter's \
                 `max_storage_buffers_per_shader_stage` is {most}"
            )));
        }
        let is_there = |feature: &Feature| {
            gpu.device.features().contains(match feature {
                Feature::Subgroups => Features::SUBGROUP,
                Feature::F16 => Features::SHADER_F16,
            })
        };
        let better =
            shader.better.as_ref().filter(|(feature, _)| !self.is_plain && is_there(feature));
        let ending = match gpu.overrun {
            Some(_) => include_str!("software.wgsl"),
            None => include_str!("hardware.wgsl"),
        };
        let source = ShaderSource::Wgsl(
            [better.map_or(&shader.source, |own| &own.1), ending].concat().into(),
        );

        let fault = match shader.fault {
            FaultUse::None => None,
            FaultUse::Reads => Some((1, BufferBindingType::Uniform)),
            FaultUse::Raises => Some((1, BufferBindingType::Storage { read_only: false })),
        };
        let storage =
            shader.writes.iter().map(|&writes| BufferBindingType::Storage { read_only: !writes });
        let all =
            [(0, BufferBindingType::Uniform)].into_iter().chain(fault).chain((2..).zip(storage));
        let overrun = gpu
            .overrun
            .iter()
            .map(|_| (OVERRUN_BINDING, BufferBindingType::Storage { read_only: false }));
        let entries =
            Vec::from_iter(all.chain(overrun).map(|(binding, ty)| BindGroupLayoutEntry {
                binding,
                visibility: ShaderStages::COMPUTE,
                ty: BindingType::Buffer {
                    ty,
                    has_dynamic_offset: binding == 0,
                    min_binding_size: None,
                },
                count: None,
            }));
        gpu.attempt(|device| {
            let descriptor = ShaderModuleDescriptor { label: None, source };
            // SAFETY: generated shaders end, and keep within buffers that are as large as the plan says.
            let module = unsafe {
                device.create_shader_module_trusted(descriptor, ShaderRuntimeChecks::unchecked())
            };
            let layout = device.create_bind_group_layout(&BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            });
            let whole = device.create_pipeline_layout(&PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            });
            let pipeline = device.create_compute_pipeline(&ComputePipelineDescriptor {
                label: None,
                layout: Some(&whole),
                module: &module,
                entry_point: None,
                compilation_options: PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            });
            Pipeline { pipeline, layout }
        })
    }
}

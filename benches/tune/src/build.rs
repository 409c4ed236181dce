//! Compiles jobs side by side, and loads them on the GPU.

use std::collections::{BTreeMap, BTreeSet};

use tensorweld::{Device, Instance};
use tensorweld_codegen_cuda::{Compiled, Tier, compile_tuned};
use tensorweld_ir::rewrite::rewrite_with;
use tensorweld_nvrtc::{Architecture, Cache, Nvrtc, on_all_cores};
use tensorweld_runtime::embed::{self, CudaCode, Image, Program};

use crate::job::Job;
use crate::{Result, subjects};

pub struct Model(Instance<Model>);

pub struct Built<'a> {
    pub job: &'a Job,
    pub code: &'a Compiled,
    schema: &'a str,
    cubins: &'a BTreeMap<&'a str, Result<tensorweld_nvrtc::Compiled>>,
}

/// Compiles all the jobs and then visits each with its number. One that fails is only reported.
pub fn each(jobs: &[Job], visit: &mut dyn FnMut(usize, &Built) -> Result<()>) -> Result<()> {
    let generated = on_all_cores(jobs, |job| {
        let module = rewrite_with(&subjects::record(job)?, &job.tuning.rules());
        Ok((
            serde_json::to_string(&module.schema)?,
            compile_tuned(&module, job.tier(), &job.tuning),
        ))
    });
    let generated: Vec<(String, Compiled)> = generated.into_iter().collect::<Result<_>>()?;

    let compiled = jobs.iter().zip(&generated).filter(|(job, _)| job.compiles());
    let units: BTreeSet<&str> =
        compiled.flat_map(|(_, (_, code))| &code.units).map(|unit| &**unit).collect();
    let (units, nvrtc, cache) = (Vec::from_iter(units), Nvrtc::find()?, Cache::of_user());
    let compile = |unit: &&str| {
        Ok(nvrtc.compile_all(&[unit], Architecture::Sm90a, cache.as_ref())?.remove(0))
    };
    let cubins = units.iter().copied().zip(on_all_cores(&units, compile)).collect();

    for (number, (job, (schema, code))) in jobs.iter().zip(&generated).enumerate() {
        if let Err(error) = visit(number, &Built { job, code, schema, cubins: &cubins }) {
            eprintln!("{}: {error}", job.line);
        }
    }
    Ok(())
}

impl Built<'_> {
    pub fn cubin(&self, unit: &str) -> Result<&tensorweld_nvrtc::Compiled> {
        Ok(self
            .cubins
            .get(unit)
            .ok_or("it was not compiled")?
            .as_ref()
            .map_err(|error| error.to_string())?)
    }

    pub fn load(&self) -> Result<Instance<Model>> {
        let Built { job, code, schema, .. } = *self;
        let images = code.units.iter().map(|unit| Ok(&*self.cubin(unit)?.image.clone().leak()));
        let image =
            Image { architecture: "sm_90a", units: images.collect::<Result<Vec<_>>>()?.leak() };
        let tier = CudaCode {
            plan: serde_json::to_string(&code.plan)?.leak(),
            units: &[],
            images: vec![image].leak(),
        };
        let mut program = Program { schema: schema.to_owned().leak(), ..Program::EMPTY };
        *(if job.tier() == Tier::Sm90a { &mut program.sm90a } else { &mut program.portable }) =
            tier;
        Ok(embed::builder(Box::leak(Box::new(program)), Model).build(&Device::cuda(0)?)?.0)
    }
}

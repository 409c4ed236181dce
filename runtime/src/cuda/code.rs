//! Choosing a program's code for a GPU, and loading it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tensorweld_ir::plan::{Argument, Launch, Plan};
use tensorweld_nvrtc::Architecture;

use super::driver::{Driver, FunctionId, ModuleId, Unit};
use crate::backend::Options;
use crate::embed::{CudaCode, Program, parse};
use crate::report::Summary;
use crate::{Error, Result};

/// The first compute capability whose kernels can wait for their predecessors themselves.
const EARLY_LAUNCHES: u32 = 90;

/// One tier of a program, loaded. Every model of that program on the GPU shares it.
pub(super) struct Code {
    pub plan: Plan<Step>,
    pub outline: Arc<Plan<Summary>>,
    _modules: Modules,
}

pub(super) struct Step {
    pub launch: Launch,
    pub function: FunctionId,
}

struct Modules {
    driver: Arc<dyn Driver>,
    ids: Vec<ModuleId>,
}

impl Code {
    /// Tries the embedded images, best first, and then NVRTC.
    pub fn load(driver: &Arc<dyn Driver>, program: &Program, options: &Options) -> Result<Code> {
        let parse =
            |plan| Ok::<_, Error>(parse::<Plan<Launch>>(plan)?.settled(options.ranks.is_some()));
        let hopper = driver.runs(Architecture::Sm90a)
            && !options.portable_tier
            && !program.sm90a.plan.is_empty();
        let tiers = [&program.sm90a, &program.portable];
        let tiers = &tiers[usize::from(!hopper)..];

        let mut failures = String::new();
        for tier in tiers.iter().filter(|_| !options.compile_at_run_time) {
            for (architecture, images) in embedded(&**driver, tier) {
                match Code::link(driver, parse(tier.plan)?, images, architecture) {
                    Ok(code) => return Ok(code),
                    Err(error) => failures += &format!("\n  embedded {architecture}: {error}"),
                }
            }
        }

        let capability = driver.capability();
        let native = if hopper { Architecture::Sm90a } else { Architecture::Sm(capability) };
        // An NVRTC that is older than the GPU can still make PTX for it.
        for (tier, architecture) in
            [(tiers[0], native), (&program.portable, Architecture::Compute(80))]
        {
            let plan = parse(tier.plan)?;
            let compiled = driver.compile(&units(tier, &plan), architecture);
            match compiled.and_then(|images| Code::link(driver, plan, &images, architecture)) {
                Ok(code) => return Ok(code),
                Err(error) if failures.ends_with(&error.to_string()) => {}
                Err(error) => failures += &format!("\n  compiling for {architecture}: {error}"),
            }
        }
        Err(Error::device(format!(
            "the model has no code that this GPU can load. Build it with \
             CUDA_COMPUTE_CAP={capability} and an NVRTC that is no newer than the driver, or \
             install such an NVRTC here.{failures}"
        )))
    }

    fn link(
        driver: &Arc<dyn Driver>,
        plan: Plan<Launch>,
        images: &[impl AsRef<[u8]>],
        architecture: Architecture,
    ) -> Result<Code> {
        let mut modules = Modules { driver: driver.clone(), ids: Vec::new() };
        for image in images {
            modules.ids.push(driver.load_module(image.as_ref())?);
        }
        let mut functions = HashMap::new();
        for ((unit, name), shared_bytes) in kernels(&plan) {
            let function =
                (modules.ids.get(unit).ok_or_else(|| Error::device("its unit is missing")))
                    .and_then(|&module| driver.function(module, name, shared_bytes))
                    .map_err(|error| error.during(format_args!("kernel `{name}`")))?;
            functions.insert((unit, name.to_owned()), function);
        }
        // Code for an older GPU was compiled without the wait, whichever GPU it runs on.
        let waits = match architecture {
            Architecture::Sm90a => true,
            Architecture::Sm(built) | Architecture::Compute(built) => built >= EARLY_LAUNCHES,
        };
        let step = |mut launch: Launch| {
            launch.dependent &= waits;
            launch.fill_processors(driver.processors());
            Step { function: functions[&(launch.unit, launch.function.clone())], launch }
        };
        let outline = plan.clone().map_steps(|launches| launches.iter().map(summary).collect());
        let plan = plan.map_steps(|launches| launches.into_iter().map(step).collect());
        Ok(Code { plan, outline: Arc::new(outline), _modules: modules })
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        self.ids.iter().for_each(|&module| self.driver.unload_module(module));
    }
}

/// The tier's images that suit the GPU: cubins before PTX, and newer before older.
fn embedded(driver: &dyn Driver, tier: &CudaCode) -> Vec<(Architecture, &'static [&'static [u8]])> {
    let mut images: Vec<_> = (tier.images.iter())
        .filter_map(|image| Some((Architecture::from_name(image.architecture)?, image.units)))
        .filter(|&(architecture, _)| driver.runs(architecture))
        .collect();
    images.sort_by_key(|&(architecture, _)| match architecture {
        Architecture::Sm90a => (0, Reverse(0)),
        Architecture::Sm(built) => (1, Reverse(built)),
        Architecture::Compute(built) => (2, Reverse(built)),
    });
    images
}

/// Each kernel's unit and name, with the most dynamic shared memory that it is launched with.
fn kernels(plan: &Plan<Launch>) -> BTreeMap<(usize, &str), u32> {
    let mut kernels = BTreeMap::new();
    for launch in plan.routines().flat_map(|routine| &routine.steps) {
        let most = kernels.entry((launch.unit, &*launch.function)).or_insert(0);
        *most = launch.shared_bytes.max(*most);
    }
    kernels
}

fn units<'a>(tier: &CudaCode, plan: &'a Plan<Launch>) -> Vec<Unit<'a>> {
    let kernels = kernels(plan);
    let unit = |(index, &source)| Unit {
        source,
        functions: kernels.keys().filter(|key| key.0 == index).map(|key| key.1).collect(),
    };
    tier.units.iter().enumerate().map(unit).collect()
}

pub(super) fn summary(launch: &Launch) -> Summary {
    let buffers = launch.arguments.iter().filter_map(|argument| match argument {
        Argument::Pointer(location) => Some(*location),
        Argument::TensorMap(map) => Some(map.location),
        Argument::Fault | Argument::Integer(_) => None,
    });
    Summary::new(&launch.function, &launch.cost, buffers)
}

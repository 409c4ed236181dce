//! The WebGPU backend: it runs the generated WGSL through the `wgpu` crate.

mod executor;
mod gpu;
mod pipelines;
mod queue;

use std::collections::BTreeSet;
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::{Arc, LazyLock, Mutex};

use tensorweld_ir::Expr;
use tensorweld_ir::plan::{Dispatch, Plan, SURE_BUFFERS, Shader};
use wgpu::{Adapter, Backends, DeviceType, InstanceDescriptor, InstanceFlags};

use self::executor::WebExecutor;
use self::gpu::Gpu;
use self::pipelines::Pipelines;
use self::queue::WebQueue;
use crate::backend::{Backend, Loaded, Options};
use crate::embed::{Program, parse};
use crate::memory::Memory;
use crate::report::{Limits, Summary};
use crate::{DeviceInfo, Error, Inventory, Result, lock};

/// A page's thread must never block.
const IS_IN_BROWSER: bool = cfg!(target_family = "wasm");

static OPENED: Mutex<BTreeMap<usize, Arc<WebGpu>>> = Mutex::new(BTreeMap::new());

struct WebGpu {
    id: String,
    name: String,
    queue: Arc<WebQueue>,
    memory: Arc<Memory>,
    /// By the address of their source, and whether they do without features.
    loaded: Mutex<BTreeMap<(usize, bool), Arc<Pipelines>>>,
}

/// Discrete cards come first, and software last. `WGPU_BACKEND` limits the kinds that are looked for.
async fn adapters() -> Vec<Adapter> {
    static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
        let plain = InstanceDescriptor::new_without_display_handle();
        wgpu::Instance::new(
            InstanceDescriptor { flags: InstanceFlags::empty(), ..plain }.with_env(),
        )
    });
    let mut all = INSTANCE.enumerate_adapters(Backends::all()).await;
    all.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::Cpu => 2,
        _ => 1,
    });
    all
}

/// Whether `auto` should take the first adapter. In a browser, that must have been opened.
pub(crate) fn hardware_is_present() -> bool {
    let is_hardware = |adapter: &Adapter| adapter.get_info().device_type != DeviceType::Cpu;
    match IS_IN_BROWSER {
        true => lock(&OPENED).contains_key(&0),
        false => pollster::block_on(adapters()).first().is_some_and(is_hardware),
    }
}

/// Opens the adapter that a browser offers, if it offers one.
pub(crate) async fn open_in_browser() -> Result<()> {
    if IS_IN_BROWSER
        && !hardware_is_present()
        && let Some(adapter) = adapters().await.first()
    {
        start(0, adapter).await?;
    }
    Ok(())
}

pub(crate) fn open(ordinal: usize) -> Result<Arc<dyn Backend>> {
    if let Some(opened) = lock(&OPENED).get(&ordinal) {
        return Ok(opened.clone());
    } else if IS_IN_BROWSER {
        return Err(Error::device(
            "a browser's adapter is opened by awaiting `Device::auto_async`",
        ));
    }
    let all = pollster::block_on(adapters());
    let adapter = all.get(ordinal).ok_or_else(|| match all.len() {
        0 => Error::device(
            "there is no Vulkan, Metal or DirectX 12 adapter; install the GPU's driver",
        ),
        count => Error::device(format!("the adapters are wgpu:0 to wgpu:{}", count - 1)),
    })?;
    Ok(pollster::block_on(start(ordinal, adapter))?)
}

async fn start(ordinal: usize, adapter: &Adapter) -> Result<Arc<WebGpu>> {
    let queue = Arc::new(WebQueue::new(Gpu::open(adapter).await?));
    let (id, name, memory) = (format!("wgpu:{ordinal}"), name(adapter), Memory::new(queue.clone()));
    let own = Arc::new(WebGpu { id, name, queue, memory, loaded: Mutex::default() });
    // Of two threads that race to open it, both keep the first one's.
    Ok(lock(&OPENED).entry(ordinal).or_insert(own).clone())
}

/// A browser may keep it to itself.
fn name(adapter: &Adapter) -> String {
    Some(adapter.get_info().name).filter(|name| !name.is_empty()).unwrap_or("WebGPU".to_owned())
}

pub(crate) fn survey(inventory: &mut Inventory) {
    let all = if IS_IN_BROWSER { Vec::new() } else { pollster::block_on(adapters()) };
    if all.is_empty() {
        inventory.notes.push("no Vulkan, Metal or DirectX 12 adapter was found".to_owned());
    }
    for (ordinal, adapter) in all.iter().enumerate() {
        let info = adapter.get_info();
        let features =
            [(wgpu::Features::SHADER_F16, " f16"), (wgpu::Features::SUBGROUP, " subgroups")];
        let features = features.into_iter().filter(|own| adapter.features().contains(own.0));
        let mut architecture = info.backend.to_string();
        architecture.extend(features.map(|own| own.1));
        architecture.extend((info.device_type == DeviceType::Cpu).then_some(", in software"));
        let id = format!("wgpu:{ordinal}");
        inventory.devices.push(DeviceInfo { id, name: name(adapter), architecture, memory: None });
    }
}

impl Backend for WebGpu {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    fn limits(&self) -> Option<Limits> {
        None
    }

    fn load(&self, program: &'static Program, options: &Options) -> Result<Loaded> {
        let most = self.queue.gpu.most_buffers();
        let most = if options.portable_tier { most.min(SURE_BUFFERS) } else { most };
        let plan = parse::<Plan<Dispatch>>(program.wgpu.plan)?.settled(options.ranks.is_some());
        let suits = |step: &Dispatch| step.adapters.contains(&most);
        let mut plan = plan.map_steps(|steps| steps.into_iter().filter(suits).collect());
        let classes = plan.classes.iter_mut().map(|own| &mut own.routine);
        for routine in
            plan.inits.iter_mut().chain([&mut plan.refresh]).chain(&mut plan.entries).chain(classes)
        {
            let needs =
                routine.steps.iter().map(|step| step.arena_bytes).filter(|&own| own != Expr::ZERO);
            routine.arena_bytes =
                BTreeSet::from_iter(needs).into_iter().fold(routine.arena_bytes, Expr::greatest);
        }
        let outline = Arc::new(plan.clone().map_steps(|steps| steps.iter().map(summary).collect()));
        let key = (program.wgpu.shaders.as_ptr().addr(), options.portable_tier);
        let pipelines = match lock(&self.loaded).entry(key) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(room) => {
                let shaders = parse::<Vec<Shader>>(program.wgpu.shaders)?;
                room.insert(Arc::new(Pipelines::new(shaders, options.portable_tier))).clone()
            }
        };
        let (memory, ranks) = (Memory::new(self.queue.clone()), options.ranks.clone());
        let executor =
            WebExecutor::new(plan, pipelines, self.queue.clone(), memory.clone(), ranks)?;
        Ok(Loaded { executor: Box::new(executor), memory, outline })
    }
}

fn summary(step: &Dispatch) -> Summary {
    Summary::new(&step.name, &step.cost, step.buffers.iter().copied())
}

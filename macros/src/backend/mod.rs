//! Compiles a recorded module for every target.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "wgpu")]
mod wgsl;

use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use serde::{Deserialize, Serialize};
use tensorweld_ir::rewrite::{Rules, choose, rewrite};
use tensorweld_ir::schedule::stages;
use tensorweld_ir::target::Target;
use tensorweld_ir::{Module, Schema};
use tensorweld_nvrtc::Cache;

use crate::syntax::Only;

/// Names a folder that gets each model's graphs, plans and generated source.
pub const DUMP: &str = "TENSORWELD_DUMP";

/// What a model embeds. The schema and the plans are JSON.
#[derive(Default, Serialize, Deserialize)]
pub struct Code {
    pub schema: String,
    pub fingerprint: String,
    pub cpu_plan: String,
    pub cpu_source: String,
    pub portable: CudaCode,
    pub sm90a: CudaCode,
    pub wgpu: WgpuCode,
}

#[derive(Default, Serialize, Deserialize)]
pub struct CudaCode {
    pub plan: String,
    pub units: Vec<String>,
    /// Each architecture built for, with an image per unit. NVRTC's results have their own cache.
    #[serde(skip)]
    pub images: Vec<(String, Vec<Vec<u8>>)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct WgpuCode {
    pub plan: String,
    pub shaders: String,
    /// What naga has against a shader.
    pub refusal: Option<String>,
}

/// The whole path of a tuning file, and its text once that is known to be sound.
pub fn read_tuning(path: &str) -> Result<(String, String), String> {
    let file = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join(path);
    let failure = |why: &dyn std::fmt::Display| format!("cannot read {}: {why}", file.display());
    let text = fs::read_to_string(&file).map_err(|why| failure(&why))?;
    #[cfg(feature = "cuda")]
    tensorweld_codegen_cuda::Table::parse(&text).map_err(|why| failure(&why))?;
    Ok((file.to_string_lossy().into_owned(), text))
}

/// `None` where nothing will run and signatures are enough. `tuning` is empty, or from [`read_tuning`].
pub fn compile(
    module: &Module,
    name: &str,
    tuning: &str,
    only: Option<Only>,
) -> Result<Option<Code>, String> {
    let for_tools = ["RUST_ANALYZER_INTERNALS_DO_NOT_USE", "DOCS_RS"];
    if for_tools.iter().any(|variable| env::var_os(variable).is_some()) {
        return Ok(None);
    }
    let build = Build::find();
    let code = match &build {
        Some(build) => build.cached(&(module, tuning, only), || generate(module, tuning, only)),
        None => generate(module, tuning, only),
    };
    if let Some(folder) = env::var_os(DUMP).filter(|folder| !folder.is_empty()) {
        let folder = Path::new(&folder).join(name);
        dump(&folder, module, tuning, &code)
            .map_err(|error| format!("{DUMP}: cannot write to {}: {error}", folder.display()))?;
    }
    if let Some(refusal) = &code.wgpu.refusal {
        return Err(format!(
            "Tensorweld generated invalid WGSL, which is its own fault:\n{refusal}"
        ));
    }
    #[cfg(feature = "cuda")]
    let code = cuda::with_images(code, build.as_ref().map(|build| &build.cache))?;
    Ok(Some(code))
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn generate(module: &Module, tuning: &str, only: Option<Only>) -> Code {
    let fingerprint =
        if cfg!(feature = "fingerprint") { fingerprint(module) } else { String::new() };
    let alone = (!cfg!(feature = "ranks")).then(|| module.alone()).flatten();
    let module = &rewrite(alone.as_ref().unwrap_or(module));
    let wants = |kind| only.is_none_or(|only| only == kind);
    let cpu = || {
        let bare = Code { schema: json(&module.schema), fingerprint, ..Code::default() };
        #[cfg(feature = "wgpu")]
        let bare =
            if wants(Only::Wgpu) { Code { wgpu: wgsl::generate(module), ..bare } } else { bare };
        if !wants(Only::Cpu) {
            return bare;
        }
        let compiled = tensorweld_codegen_cpu::compile(module);
        Code { cpu_plan: json(&compiled.plan), cpu_source: compiled.source, ..bare }
    };
    #[cfg(feature = "cuda")]
    if wants(Only::Cuda) {
        return cuda::generate_beside(module, tuning, cpu);
    }
    cpu()
}

/// A digest of what the module computes. The paths of its source differ between machines, and
/// what `Hash` makes of it between toolchains.
fn fingerprint(Module { schema, inits, entries }: &Module) -> String {
    let schema = Schema { sites: Vec::new(), ..schema.clone() };
    Cache::key(&[json(&(schema, inits, entries)).as_bytes()]).to_string()
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn dump(folder: &Path, module: &Module, tuning: &str, code: &Code) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let write = |name: &str, text: &str| fs::write(folder.join(name), text);
    write("graph.txt", &module.to_string())?;
    let rewritten = rewrite(module);
    write("rewritten.txt", &rewritten.to_string())?;
    let write_stages = |name: &str, target: &dyn Target| {
        write(
            &format!("{name}.stages.txt"),
            &stages(&choose(&rewritten, target, &Rules::ALL), target),
        )
    };
    write_stages("cpu", &tensorweld_codegen_cpu::Cpu)?;
    #[cfg(feature = "cuda")]
    {
        use tensorweld_codegen_cuda::{Gpu, Tier};
        write_stages("portable", &Gpu::new(Tier::Portable, &cuda::tuning_from(tuning)))?;
        write_stages("sm90a", &Gpu::new(Tier::Sm90a, &cuda::tuning_from(tuning)))?;
    }
    #[cfg(feature = "wgpu")]
    {
        write_stages("wgpu", &tensorweld_codegen_wgsl::WebGpu)?;
        write("wgpu.plan.json", &code.wgpu.plan)?;
        let shaders: Vec<tensorweld_ir::plan::Shader> =
            serde_json::from_str(&code.wgpu.shaders).unwrap_or_default();
        (0..)
            .zip(shaders)
            .try_for_each(|(at, own)| write(&format!("wgpu.{at}.wgsl"), &own.source))?;
    }
    write("cpu.plan.json", &code.cpu_plan)?;
    write("cpu.rs", &code.cpu_source)?;
    for (tier, cuda) in [("portable", &code.portable), ("sm90a", &code.sm90a)] {
        write(&format!("{tier}.plan.json"), &cuda.plan)?;
        (0..)
            .zip(&cuda.units)
            .try_for_each(|(at, unit)| write(&format!("{tier}.{at}.cu"), unit))?;
    }
    Ok(())
}

/// Whether the crate that holds the model is built without optimisation, as far as can be told.
pub fn is_unoptimised() -> bool {
    let arguments: Vec<_> = env::args_os().filter_map(|a| a.into_string().ok()).collect();
    let level = arguments.iter().rev().find_map(|a| Some(a.split_once("opt-level=")?.1));
    arguments.iter().any(|a| a == "--crate-name") && level.is_none_or(|level| level == "0")
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plans and schemas have only string keys")
}

/// The cargo build that this expansion is part of.
struct Build {
    cache: Cache,
    /// Changes whenever the compiler is rebuilt, which its version alone does not tell.
    compiler: Vec<u8>,
}

impl Build {
    /// Cargo tells a macro nothing about its directories, but it tells rustc.
    fn find() -> Option<Self> {
        let arguments = env::args_os().filter_map(|argument| argument.into_string().ok());
        let directories: Vec<PathBuf> =
            arguments.filter_map(|a| a.strip_prefix("dependency=").map(PathBuf::from)).collect();
        let files = directories.iter().flat_map(fs::read_dir).flatten().flatten();
        let mut stamps: Vec<_> = files
            .filter(|file| {
                let name = file.file_name().to_string_lossy().into_owned();
                name.contains("tensorweld_macros-") && name.ends_with(env::consts::DLL_SUFFIX)
            })
            .map(|file| file.metadata().and_then(|metadata| metadata.modified()).ok())
            .collect::<Option<_>>()?;
        stamps.sort();
        let newest = stamps.last()?;
        Some(Self {
            // Binaries lie beside it, and no binary's name has a dot.
            cache: Cache::new(directories.first()?.parent()?.join("tensorweld.cache")),
            // The type tells apart two compilers that share a target directory.
            compiler: bytes_of(&(env!("CARGO_PKG_VERSION"), newest, TypeId::of::<Self>())),
        })
    }

    fn cached(&self, model: &impl Hash, generate: impl FnOnce() -> Code) -> Code {
        let key = Cache::key(&[&self.compiler, &bytes_of(model)]);
        let known = self.cache.get(&key).and_then(|bytes| serde_json::from_slice(&bytes).ok());
        known.unwrap_or_else(|| {
            let code = generate();
            self.cache.put(&key, json(&code).as_bytes());
            code
        })
    }
}

/// Everything that `value` feeds to a hasher, for the cache to digest.
fn bytes_of(value: &impl Hash) -> Vec<u8> {
    struct Recorder(Vec<u8>);

    impl Hasher for Recorder {
        fn write(&mut self, bytes: &[u8]) {
            self.0.extend_from_slice(bytes);
        }

        fn finish(&self) -> u64 {
            self.0.len() as u64
        }
    }

    let mut recorder = Recorder(Vec::new());
    value.hash(&mut recorder);
    recorder.0
}

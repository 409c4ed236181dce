//! Measures a model's candidate tiles on a GPU, and writes the file that later builds read.

mod search;
mod trial;

use std::path::Path;
use std::sync::Mutex;
use std::{fs, io};

use tensorweld_codegen_cuda::{Table, Tier};
use tensorweld_ir::Module;
use tensorweld_ir::rewrite::rewrite;

use crate::backend::Options;
use crate::checkpoint::replace::Replacement;
use crate::embed::Program;
use crate::source::on_deep_stack;
use crate::{Device, Error, Result, lock};

/// Tunes a model that is being built, unless this process has already.
pub(crate) fn tune_once(
    program: &'static Program,
    device: &Device,
    options: &Options,
    path: &Path,
) -> Result<()> {
    static TUNED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    // Held throughout, so that models neither share the GPU nor write the file at once.
    let (mut tuned, address) = (lock(&TUNED), std::ptr::from_ref(program).addr());
    if tuned.contains(&address) {
        return Ok(());
    } else if options.ranks.is_some() {
        return Err(Error::input("tune the model in a job of one rank"));
    }
    let source = program.source.ok_or_else(|| Error::input("the model has no source to record"))?;
    let [before, after] = tune(&source.record()?, device, options.portable_tier, path)?;
    tuned.push(address);
    eprintln!(
        "tensorweld: tuned on {}: the calls take {after:.1} µs in place of {before:.1}. \
         `#[model(tuning = {path:?})]` uses the result.",
        device.name()
    );
    Ok(())
}

/// Adds the module's fastest tiles on `device` to the file at `path`. Gives the microseconds that
/// its entry points' largest calls take together without them and with them.
pub fn tune(module: &Module, device: &Device, is_portable: bool, path: &Path) -> Result<[f64; 2]> {
    let card = device.backend().ok().and_then(|backend| backend.card());
    let card =
        card.ok_or_else(|| Error::input(format!("{device} is not a GPU of this machine")))?;
    let tier = if card.is_hopper && !is_portable { Tier::Sm90a } else { Tier::Portable };
    let failure = |why: &dyn std::fmt::Display| Error::input(format!("{}: {why}", path.display()));
    let mut table = match fs::read_to_string(path) {
        Ok(text) => Table::parse(&text).map_err(|why| failure(&why))?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Table::default(),
        Err(error) => return Err(failure(&error)),
    };
    let replacement = Replacement::of(path).map_err(|why| failure(&why))?;

    let search = || {
        let module = &rewrite(module.alone().as_ref().unwrap_or(module));
        search::search(&trial::Bench { module, device, tier, processors: card.processors })
    };
    let (choices, times) = on_deep_stack(search)??;
    table.update(tier, card.processors, &choices);
    io::Write::write_all(&mut &replacement.file, table.to_string().as_bytes())
        .map_err(|why| failure(&why))?;
    replacement.finish().map_err(|why| failure(&why))?;
    Ok(times)
}

//! A model without its weights' values, which is all that recording it takes.
//!
//! A binary holds the outlines of its files, because it records its model again to check the
//! macro's work. In an outline, a weight is an external tensor with no location.

use std::cell::RefCell;
use std::collections::HashMap;
use std::env;
use std::path::{Path, PathBuf};

use prost::Message;

use crate::Result;
use crate::file::File;
use crate::proto::{self, Graph, Model};
use crate::weights::{Kind, MOST_EMBEDDED, weights};

/// A model that this thread has opened.
pub struct Opened {
    /// As the model's source spells it.
    pub path: String,
    pub outline: Vec<u8>,
    /// The files that it was made from.
    pub sources: Vec<PathBuf>,
}

thread_local! {
    static OPENED: RefCell<Vec<Opened>> = RefCell::default();
}

/// Forgets the models that this thread has opened, and gives them.
pub fn take_opened() -> Vec<Opened> {
    OPENED.take()
}

/// Has this thread take `outline` for the file at `path`, which need not exist any more.
pub fn provide(path: &str, outline: &[u8]) {
    let opened = Opened { path: path.to_owned(), outline: outline.to_vec(), sources: Vec::new() };
    OPENED.with_borrow_mut(|all| all.push(opened));
}

/// The outline of the file at `path`, which is relative to the manifest of the crate being built.
pub(crate) fn open(path: &str) -> Result<Model> {
    OPENED.with_borrow_mut(|all| {
        let opened = match all.iter().position(|opened| opened.path == path) {
            Some(known) => &all[known],
            None => {
                let full =
                    Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join(path);
                let failure = |why| format!("cannot read {}: {why}", full.display());
                let (outline, sources) = read(&full).map_err(failure)?;
                all.push_mut(Opened {
                    path: path.to_owned(),
                    outline: outline.encode_to_vec(),
                    sources,
                })
            }
        };
        Model::decode(&opened.outline[..]).map_err(|why| why.to_string())
    })
}

fn read(path: &Path) -> Result<(Model, Vec<PathBuf>)> {
    let file = File::read(path)?;
    let (weights, mut graph) = (weights(&file.graph), file.graph.clone());
    let mut stripper = Stripper { file: &file, sources: vec![path.to_owned()] };
    stripper.strip_graph(&mut graph, &weights)?;
    let sources = stripper.sources;
    Ok((Model { graph: Some(graph), opset_import: file.opsets.clone() }, sources))
}

struct Stripper<'f> {
    file: &'f File,
    sources: Vec<PathBuf>,
}

impl Stripper<'_> {
    fn strip_graph(&mut self, graph: &mut Graph, weights: &HashMap<&str, Kind>) -> Result<()> {
        graph.value_info.clear();
        for tensor in &mut graph.initializer {
            let name = tensor.name.clone();
            self.strip(tensor, weights.get(&*name).copied()).map_err(|why| about(&name, why))?;
        }
        for node in &mut graph.node {
            let name = node.output.first().map_or("", String::as_str);
            for attribute in &mut node.attribute {
                if let Some(tensor) = &mut attribute.t {
                    self.strip(tensor, weights.get(name).copied())
                        .map_err(|why| about(name, why))?;
                }
                if let Some(inner) = &mut attribute.g {
                    self.strip_graph(inner, &HashMap::new())?;
                }
            }
        }
        Ok(())
    }

    /// Checks a tensor's data. A weight then loses it, and a constant gets it inline.
    fn strip(&mut self, tensor: &mut proto::Tensor, kind: Option<Kind>) -> Result<()> {
        let is_weight = kind.is_some();
        let (dims, name) = (tensor.dims.clone(), tensor.name.clone());
        let mut bare =
            proto::Tensor { dims, name, data_type: tensor.data_type, ..Default::default() };
        // An unsupported type is reported with the nodes that read it.
        if tensor.dtype().is_ok() {
            let extent = tensor.is_external.then(|| self.file.extent(tensor)).transpose()?;
            match extent {
                _ if !is_weight && tensor.count()? > MOST_EMBEDDED => {
                    refuse!("a subgraph's own tensors may have at most {MOST_EMBEDDED} elements")
                }
                Some(_) if is_weight => {}
                Some(extent) => {
                    bare.raw_data = extent.read()?.into();
                    if !self.sources.contains(&extent.path) {
                        self.sources.push(extent.path);
                    }
                }
                None if is_weight => _ = tensor.bytes()?,
                None => bare.raw_data = tensor.bytes()?,
            }
        }
        *tensor =
            proto::Tensor { is_external: is_weight, is_trained: kind == Some(Kind::Param), ..bare };
        Ok(())
    }
}

fn about(name: &str, why: String) -> String {
    format!("the tensor `{name}`: {why}")
}

//! How a checkpoint's tensors correspond to a model's.

use std::fmt;
use std::sync::Arc;

type Test = Arc<dyn Fn(&str) -> bool + Send + Sync>;
type Rename = Arc<dyn Fn(&str) -> String + Send + Sync>;
type Reshape = Arc<dyn Fn(&str, &[usize]) -> Option<Vec<usize>> + Send + Sync>;

/// The endings of the keys of a tensor and of its parts.
#[derive(Clone)]
pub(super) enum Fusion {
    /// The model has the whole, and each part has a number of shares.
    Join { whole: String, parts: Vec<(String, usize)> },
    /// The file has the whole.
    Split { whole: String, parts: Vec<String> },
    /// The model has a stack, and the file the parts of each of its slices, numbered at `{}`.
    Stack { whole: String, parts: Vec<String> },
}

/// How the tensors in a checkpoint differ from a model's weights. One mapping serves for both
/// [`save_with`](crate::Instance::save_with) and [`load_with`](crate::Instance::load_with).
///
/// Each method may be called several times, and adds to what it was given before.
///
/// ```
/// # use tensorweld_runtime::Mapping;
/// let gpt2 = Mapping::new()
///     .strip_prefix("transformer.")
///     .rename(|name| name.replace("blocks.", "h."))
///     .transpose(|name| name.ends_with("qkv.weight"))
///     .ignore(|key| key.ends_with(".attn.bias"));
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Mapping {
    filters: Vec<Test>,
    renames: Vec<Rename>,
    transposes: Vec<Test>,
    prefixes: Vec<String>,
    aliases: Vec<(String, String)>,
    ignores: Vec<Test>,
    fresh: Vec<Test>,
    fusions: Vec<Fusion>,
    reshapes: Vec<Reshape>,
}

impl Mapping {
    /// Every weight, under its own name.
    pub fn new() -> Mapping {
        Mapping::default()
    }

    /// Fails as loading would if a checkpoint's files are missing, damaged or of an unknown kind.
    /// It reads only their headers.
    #[doc(hidden)]
    pub fn check_files(path: &std::path::Path) -> crate::Result<()> {
        super::read::with_stored(path, |_| Ok(()))
    }

    /// Covers only the weights whose names pass. Loading leaves the others as they are.
    pub fn only(mut self, wanted: impl Fn(&str) -> bool + Send + Sync + 'static) -> Mapping {
        self.filters.push(Arc::new(wanted));
        self
    }

    /// Turns a weight's name in the model into its key in the file.
    pub fn rename(mut self, key: impl Fn(&str) -> String + Send + Sync + 'static) -> Mapping {
        self.renames.push(Arc::new(key));
        self
    }

    /// The file holds the transposes of the matrices whose names in the model pass.
    pub fn transpose(mut self, chosen: impl Fn(&str) -> bool + Send + Sync + 'static) -> Mapping {
        self.transposes.push(Arc::new(chosen));
        self
    }

    /// When loading, takes a wrapper's prefix, such as `module.`, off the keys that have it,
    /// however such prefixes are nested.
    pub fn strip_prefix(mut self, prefix: impl Into<String>) -> Mapping {
        self.prefixes.extend(Some(prefix.into()).filter(|prefix| !prefix.is_empty()));
        self
    }

    /// When loading, takes a weight whose key ends in `usual` also from the key that ends in `other`
    /// instead, as `.alias("LayerNorm.weight", "LayerNorm.gamma")` does for old files. If a file has
    /// both keys, their tensors must be equal.
    pub fn alias(mut self, usual: impl Into<String>, other: impl Into<String>) -> Mapping {
        self.aliases.push((usual.into(), other.into()));
        self
    }

    /// When loading, allows the file to hold further tensors whose keys, once stripped, pass.
    pub fn ignore(mut self, extra: impl Fn(&str) -> bool + Send + Sync + 'static) -> Mapping {
        self.ignores.push(Arc::new(extra));
        self
    }

    /// When loading, leaves the weights whose names pass as they are, such as a new head, whatever
    /// the file has for them. [`left_fresh`](crate::Instance::left_fresh) lists them.
    pub fn fresh(mut self, chosen: impl Fn(&str) -> bool + Send + Sync + 'static) -> Mapping {
        self.fresh.push(Arc::new(chosen));
        self
    }

    /// The file's tensors whose keys end in `whole` are split along the model's first axis, into the
    /// weights whose keys end in `parts` instead: `.split("qkv.weight", ["q.weight", "k.weight", "v.weight"])`.
    pub fn split<'p>(mut self, whole: &str, parts: impl IntoIterator<Item = &'p str>) -> Mapping {
        let parts = parts.into_iter().map(str::to_owned).collect();
        self.fusions.push(Fusion::Split { whole: whole.to_owned(), parts });
        self
    }

    /// The weights whose keys end in `whole` are joined along their first axis, from the file's
    /// tensors whose keys end in `parts` instead. Each part has its share of the rows:
    /// `.join("qkv.weight", [("q.weight", 4), ("k.weight", 1), ("v.weight", 1)])`.
    pub fn join<'p>(
        mut self,
        whole: &str,
        parts: impl IntoIterator<Item = (&'p str, usize)>,
    ) -> Mapping {
        let parts = parts.into_iter().map(|(end, shares)| (end.to_owned(), shares)).collect();
        self.fusions.push(Fusion::Join { whole: whole.to_owned(), parts });
        self
    }

    /// The weights whose keys end in `whole` are stacks. The file has each slice on its own, in equal
    /// `parts` of its rows, with its number in place of `{}`:
    /// `.stack("gate_up_proj", ["{}.gate_proj.weight", "{}.up_proj.weight"])`.
    pub fn stack<'p>(mut self, whole: &str, parts: impl IntoIterator<Item = &'p str>) -> Mapping {
        let parts = parts.into_iter().map(str::to_owned).collect();
        self.fusions.push(Fusion::Stack { whole: whole.to_owned(), parts });
        self
    }

    /// Gives a weight's shape in the file, where that differs, from its name in the model and its
    /// shape after any [`transpose`](Self::transpose).
    pub fn reshape(
        mut self,
        shape: impl Fn(&str, &[usize]) -> Option<Vec<usize>> + Send + Sync + 'static,
    ) -> Mapping {
        self.reshapes.push(Arc::new(shape));
        self
    }

    pub(super) fn fusions(&self) -> &[Fusion] {
        &self.fusions
    }

    pub(super) fn reshaped(&self, name: &str, shape: &[usize]) -> Option<Vec<usize>> {
        self.reshapes.iter().find_map(|reshape| reshape(name, shape))
    }

    /// Whether loading leaves the weight with these names as it is.
    pub(super) fn leaves(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.fresh.iter().any(|chosen| chosen(name)))
            || !names.iter().any(|name| self.covers(name))
    }

    /// Whether each call of `fresh` chooses one of these.
    pub(super) fn finds_fresh(&self, names: &[&str]) -> bool {
        self.fresh.iter().all(|chosen| names.iter().any(|name| chosen(name)))
    }

    /// The keys that a file has in place of this one, where it is split or joined.
    pub(super) fn regrouped(&self, key: &str) -> Vec<String> {
        let replaced =
            |old: &str, new: &str| key.strip_suffix(old).map(|start| format!("{start}{new}"));
        let keys = self.fusions.iter().flat_map(|fusion| match fusion {
            Fusion::Join { whole, parts } => {
                Vec::from_iter(parts.iter().map(|part| replaced(whole, &part.0)))
            }
            Fusion::Split { whole, parts } => {
                parts.iter().map(|part| replaced(part, whole)).collect()
            }
            Fusion::Stack { .. } => Vec::new(),
        });
        keys.flatten().collect()
    }

    pub(super) fn covers(&self, name: &str) -> bool {
        self.filters.iter().all(|wanted| wanted(name))
    }

    pub(super) fn key(&self, name: &str) -> String {
        self.renames.iter().fold(name.to_owned(), |name, rename| rename(&name))
    }

    pub(super) fn aliases(&self, key: &str) -> Vec<String> {
        let alias = |(usual, other): &(String, String)| {
            key.strip_suffix(usual).map(|start| format!("{start}{other}"))
        };
        self.aliases.iter().filter_map(alias).collect()
    }

    pub(super) fn transposes(&self, name: &str) -> bool {
        self.transposes.iter().any(|chosen| chosen(name))
    }

    pub(super) fn stripped<'k>(&self, mut key: &'k str) -> &'k str {
        while let Some(rest) = self.prefixes.iter().find_map(|prefix| key.strip_prefix(prefix)) {
            key = rest;
        }
        key
    }

    pub(super) fn ignores(&self, key: &str) -> bool {
        self.ignores.iter().any(|extra| extra(key))
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Mapping").field("prefixes", &self.prefixes).finish_non_exhaustive()
    }
}

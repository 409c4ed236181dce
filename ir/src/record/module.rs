//! Recording a whole module: `#[init]`, then each entry point.

use std::collections::BTreeMap;
use std::mem::take;

use super::digest::{Digest, Root, Section};
use super::hazards::hazards;
use super::{Diagnostic, Recorder, attempt, emit, keys, mistake, tap, try_attempt, with};
use crate::graph::{Graph, Module, Op};
use crate::mixer::Mixer;
use crate::state::SlotData;
use crate::{
    Atom, DType, Precision, Role, Schema, Shape, Signature, Site, SizeSpec, Slot, StateSpec,
    Tensor, TensorSpec,
};

/// A module in the making. A thread records one at a time.
pub struct Recording {
    init: Graph,
    /// For each group, its slots and their first values.
    groups: Vec<Vec<(usize, usize)>>,
    signatures: Vec<Signature>,
    entries: Vec<Graph>,
    sizes: BTreeMap<&'static str, i64>,
    order: Vec<Slot>,
    digest: Digest,
}

/// The name of the state at `path` in element `group` of `#[init]`'s result, whose type is spelt
/// `type_name`. Weights go by their paths; the type keeps the other groups' names apart.
pub fn state_name(group: usize, type_name: &str, path: &str) -> String {
    match (group, path) {
        (_, "") => type_name.to_owned(),
        (0, _) => path.to_owned(),
        _ => format!("{type_name}.{path}"),
    }
}

impl Recording {
    /// Starts with `#[init]`, in which state may be made.
    pub fn begin(precision: Precision) -> Recording {
        with(|recorder| {
            let epoch = recorder.epoch + 1;
            *recorder = Recorder { epoch, precision, initialising: true, ..Recorder::default() };
        });
        Recording {
            init: Graph::default(),
            groups: Vec::new(),
            signatures: Vec::new(),
            entries: Vec::new(),
            sizes: BTreeMap::new(),
            order: Vec::new(),
            digest: Digest::default(),
        }
    }

    /// Ends `#[init]`, given the paths of the state in each element of its result.
    pub fn name_state(&mut self, groups: Vec<Vec<(String, Slot)>>) {
        let places = groups.concat();
        with(|recorder| {
            for (group, members) in groups.into_iter().enumerate() {
                let mut values = Vec::new();
                let stored = |(path, slot): (String, Slot)| match recorder
                    .slots
                    .get(slot.0)
                    .and_then(|data| data.packed)
                {
                    Some((_, parts)) => {
                        let paths = parts.suffixes().map(|suffix| path.clone() + suffix);
                        paths.list().into_iter().zip(parts.list()).collect()
                    }
                    None => vec![(path, slot)],
                };
                for (path, Slot(slot, _)) in
                    members.into_iter().flat_map(stored).collect::<Vec<_>>()
                {
                    let Some(data) = recorder.slots.get_mut(slot) else { continue };
                    if data.role.is_none() {
                        data.role = Some(Role::Group(group));
                        values.extend(data.value.map(|value| (slot, value.node as usize)));
                    }
                    // An optimizer's list of its parameters gives them no further names.
                    if data.role == Some(Role::Group(group)) {
                        data.paths.push(path);
                    }
                }
                self.groups.push(values);
            }
            self.order = keys::assign(&places, &mut recorder.slots);
            recorder.initialising = false;
            self.digest.0.push(Section::new("#[init]", recorder, first_values(recorder)));
            self.init = take(&mut recorder.graph);
        });
        self.note_sizes(&[], "#[init]", &self.init.clone());
    }

    pub fn begin_entry(&mut self, name: &str, training: bool) {
        if with(|recorder| recorder.initialising) {
            self.name_state(Vec::new());
        }
        with(|recorder| {
            recorder.graph = Graph::default();
            recorder.epoch += 1;
            recorder.training = training;
            (recorder.random_key, recorder.streams) = (None, 0);
            recorder.rules.clear();
            recorder.softmaxes.clear();
            recorder.shortcuts.clear();
            recorder.requirements.clear();
            recorder.taps.clear();
            recorder.slots.iter_mut().for_each(|slot| slot.forget_values());
        });
        self.signatures.push(Signature { name: name.to_owned(), ..Signature::default() });
    }

    /// The entry point's next tensor argument.
    pub fn input(&mut self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor {
        let Some(signature) = self.signatures.last_mut() else { return Tensor::POISON };
        let shape = shape.into().0;
        signature.inputs.push(TensorSpec { name: name.to_owned(), dtype, shape: shape.clone() });
        attempt("input", || {
            crate::tensor::check_sizes(&shape)?;
            Ok(emit(Op::Input(signature.inputs.len() - 1), &[], dtype, &shape))
        })
    }

    /// Ends the entry point, and gives its signature.
    pub fn end_entry(&mut self, outputs: &[Tensor]) -> Option<&Signature> {
        let mut outputs: Vec<usize> =
            outputs.iter().filter_map(|output| try_attempt("return", || output.id())).collect();
        let (returned, taps) = (outputs.len(), tap::take_named());
        outputs.extend(taps.iter().map(|(_, value)| value.node as usize));
        let mut signature = self.signatures.pop()?;
        let (graph, requirements) = with(|recorder| {
            let roots = effects(recorder, &signature, &outputs[..returned], &taps);
            self.digest.0.push(Section::new(&signature.name, recorder, roots));
            let written = recorder.slots.iter().enumerate().filter(|(_, slot)| slot.written);
            let writes =
                written.filter_map(|(id, slot)| Some((id, slot.value?.node as usize))).collect();
            let graph = Graph { outputs, writes, ..take(&mut recorder.graph) };
            recorder.end_shortcuts(&graph);
            (graph.pruned(), take(&mut recorder.requirements))
        });
        signature.requirements = requirements;
        let numbers = (0..returned).map(|number| number.to_string());
        for (name, &output) in numbers.chain(taps.into_iter().map(|tap| tap.0)).zip(&graph.outputs)
        {
            let node = &graph.nodes[output];
            signature.outputs.push(TensorSpec {
                name,
                dtype: node.dtype,
                shape: node.shape.clone(),
            });
        }
        signature.taps = signature.outputs.split_off(returned);
        self.note_sizes(&signature.inputs, &signature.name, &graph);
        self.signatures.push(signature);
        self.entries.push(graph);
        self.signatures.last()
    }

    /// Takes the digest of the functions that have ended.
    pub fn take_digest(&mut self) -> Digest {
        take(&mut self.digest)
    }

    /// The digest of a recording that a panic ended, with as much of the last function as ran.
    pub fn abandon(mut self) -> Digest {
        let unfinished = with(|recorder| Section::new("", recorder, Vec::new()));
        self.digest.0.push(unfinished);
        self.digest
    }

    /// Collects the run-time sizes, each of which an input must reveal.
    fn note_sizes(&mut self, inputs: &[TensorSpec], function: &str, graph: &Graph) {
        let mut given = Vec::new();
        for size in inputs.iter().flat_map(|input| &input.shape) {
            size.for_each_leaf(&mut |atom| given.push(atom));
        }
        for &atom in &given {
            if let Atom::Size { name, max, .. } = atom
                && *self.sizes.entry(name.0).or_insert(max) != max
            {
                let problem =
                    mistake(format!("two different run-time sizes are named `{}`", name.0));
                try_attempt::<()>("size", || {
                    Err(problem.help("declare each as a constant with its own name"))
                });
            }
        }
        for node in graph.with_bodies().into_iter().flat_map(|graph| &graph.nodes) {
            let own = match node.op {
                Op::Size(e) | Op::Slice { start: e, .. } => vec![e],
                Op::Call(ref call) => {
                    call.kernel.iter().flat_map(|own| own.sizes.clone()).collect()
                }
                _ => Vec::new(),
            };
            for size in node.shape.iter().chain(&own) {
                size.for_each_leaf(&mut |atom| {
                    if let (Atom::Size { name, .. }, false) = (atom, given.contains(&atom)) {
                        given.push(atom);
                        let message = format!(
                            "no argument of `{function}` has the run-time size `{}`",
                            name.0
                        );
                        let help = Some("take the size from an argument, as in `x.size(0)`".into());
                        with(|recorder| {
                            recorder.diagnostics.push(Diagnostic { message, help, site: node.site })
                        });
                    }
                });
            }
        }
    }

    /// The module, given "file:line" for each site.
    pub fn finish(mut self, sites: Vec<String>) -> Result<Module, Vec<Diagnostic>> {
        if with(|recorder| recorder.initialising) {
            self.name_state(Vec::new());
        }
        let mut recorder = with(|recorder| {
            let epoch = recorder.epoch + 1;
            std::mem::replace(recorder, Recorder { epoch, ..Recorder::outside() })
        });
        // A quantised parameter's name goes to its codes.
        let stored = recorder.slots.iter().filter(|slot| slot.packed.is_none());
        let nameless = stored.filter(|slot| slot.role.is_none() && slot.is_used);
        recorder.diagnostics.extend(nameless.map(|slot| Diagnostic {
            message: "this state is used, but is not part of what `#[init]` returns, so it has no name".into(),
            help: Some("keep it in a field of the model".into()),
            site: slot.site,
        }));
        if recorder.diagnostics.is_empty() {
            let starved = recorder.slots.iter().filter(|slot| !slot.has_gradient);
            recorder.diagnostics.extend(starved.filter(|slot| slot.wants_gradient).map(|slot| {
                Diagnostic {
                    message: format!(
                        "the optimizer's parameter `{}` never gets a gradient",
                        slot.name()
                    ),
                    help: Some("use it in the loss, or `freeze()` it; replace layers before making the optimizer".into()),
                    site: slot.site,
                }
            }));
        }
        if !recorder.diagnostics.is_empty() {
            return Err(recorder.diagnostics);
        }

        // State that `#[init]` dropped has no role, and no entry point uses it.
        let (mut states, mut dropped) = (Vec::new(), Vec::new());
        let mut numbers = vec![0; recorder.slots.len()];
        for (slot, data) in recorder.slots.iter().enumerate() {
            let Some(role) = data.role else { continue };
            if data.is_dropped() {
                dropped.extend(data.keys.iter().chain(&data.paths).cloned());
                continue;
            }
            numbers[slot] = states.len();
            let tensor = TensorSpec {
                name: data.name().to_owned(),
                dtype: data.dtype,
                shape: data.shape.clone(),
            };
            states.push(StateSpec {
                tensor,
                aliases: data.paths.iter().skip(1).cloned().collect(),
                keys: data.keys.clone(),
                is_optional: data.is_optional,
                is_blank: data.is_blank,
                role,
                quantized: None,
            });
        }
        for (how, parts) in recorder.slots.iter().filter_map(|data| data.packed) {
            if recorder.slots[parts.codes.0].role.is_some() {
                let parts = parts.map(|slot| numbers[slot.0]);
                states[parts.codes].quantized = Some((how, parts));
            }
        }
        let renumber = |mut graph: Graph| {
            graph.writes.iter_mut().for_each(|(state, _)| *state = numbers[*state]);
            for node in &mut graph.nodes {
                if let Op::Read(state) = &mut node.op {
                    *state = numbers[*state];
                }
            }
            graph
        };
        let inits = self.groups.into_iter().map(|mut writes| {
            writes.retain(|&(slot, _)| !recorder.slots[slot].is_dropped());
            renumber(Graph { writes, ..self.init.clone() }.pruned())
        });
        let sizes = self
            .sizes
            .into_iter()
            .map(|(name, max)| SizeSpec { name: name.to_owned(), max })
            .collect();
        let hazards = hazards(&self.entries);
        Ok(Module {
            inits: inits.collect(),
            entries: self.entries.into_iter().map(renumber).collect(),
            schema: Schema {
                sizes,
                states,
                dropped,
                order: self.order.iter().map(|slot| numbers[slot.0]).collect(),
                entries: self.signatures,
                checks: recorder.checks,
                sites,
                hazards,
                warnings: unquantised(&recorder.slots),
                notes: recorder.notes,
            },
        })
    }
}

/// A warning for each call of `quantize` that passed over weights of more than two axes.
fn unquantised(slots: &[SlotData]) -> Vec<(u32, String)> {
    let mut skipped: BTreeMap<u32, Vec<&SlotData>> = BTreeMap::new();
    for slot in slots {
        slot.left_unquantised.inspect(|site| skipped.entry(site.0).or_default().push(slot));
    }
    let warning = |(site, slots): (u32, Vec<&SlotData>)| {
        let (name, shape) = (slots[0].name(), &slots[0].shape);
        let others =
            if slots.len() > 1 { format!(" and {} more", slots.len() - 1) } else { "".into() };
        let message = format!(
            "`quantize` takes only matrices, and leaves `{name}` {shape:?}{others} as floats; call \
             `Param::quantize` on a stack of matrices first, or `quantize` on the other layers alone"
        );
        (site, message)
    };
    skipped.into_iter().map(warning).collect()
}

/// What `#[init]` leaves behind: each state with its names, and whether it is frozen.
fn first_values(recorder: &Recorder) -> Vec<Root> {
    let named = recorder.slots.iter().filter(|slot| matches!(slot.role, Some(Role::Group(_))));
    let root = |slot: &SlotData| Root {
        label: (slot.paths.iter())
            .fold(Mixer::of("state").word(slot.frozen.into()), |label, path| label.text(path)),
        node: slot.value.map(|value| value.node as usize),
        site: slot.site,
    };
    named.map(root).collect()
}

/// What an entry point takes, demands, returns, taps and writes.
fn effects(
    recorder: &Recorder,
    signature: &Signature,
    results: &[usize],
    taps: &[(String, Tensor)],
) -> Vec<Root> {
    let fact = |label, site| Root { label, node: None, site };
    let value = |label, value: Tensor| {
        let node = value.node as usize;
        Root { label, node: Some(node), site: recorder.graph.nodes[node].site }
    };
    let inputs = signature.inputs.iter().map(|TensorSpec { name, dtype, shape }| {
        fact(Mixer::of("input").text(name).tensor(*dtype, shape), recorder.site)
    });
    let demands = recorder.requirements.iter();
    let demands = demands.map(|it| fact(Mixer::of("demand").size(it.value), Site(it.site)));
    let results = results.iter().enumerate().map(|(number, &node)| Root {
        label: Mixer::of("result").count(number),
        node: Some(node),
        site: recorder.site,
    });
    let taps = taps.iter().map(|(name, tapped)| value(Mixer::of("tap").text(name), *tapped));
    let written = recorder.slots.iter().filter(|slot| slot.written);
    let writes =
        written.filter_map(|slot| Some(value(Mixer::of("write").text(slot.name()), slot.value?)));
    inputs.chain(demands).chain(results).chain(taps).chain(writes).collect()
}

//! Seeded random models, compiled for each device, against the reference interpreter.

use tensorweld_ir::Module;
use tensorweld_ir::interpret::Elements;
use tensorweld_testkit::{
    Scale, Sizes, Subject, compare, for_seeds, random_module, random_network, random_recurrence,
};
use tensorweld_tests::{Backend, Recorded, Value, on_each_device, program};

on_each_device!(models_keep_their_meaning, networks_keep_their_meaning, loops_keep_their_meaning);

struct Compiled<'m> {
    module: &'m Module,
    model: Recorded,
}

impl Subject for Compiled<'_> {
    fn call(&mut self, entry: usize, sizes: &Sizes, inputs: &[Elements]) -> Option<Vec<Elements>> {
        let specs = self.module.schema.entries[entry].inputs.iter().zip(inputs.to_vec());
        let inputs = specs.map(|(spec, elements)| Value {
            dtype: spec.dtype,
            shape: sizes.shape(spec),
            elements,
        });
        match self.model.call(&self.module.schema, entry, &inputs.collect::<Vec<_>>()) {
            Ok(results) => Some(results.into_iter().map(|result| result.elements).collect()),
            Err(error) if error.kind() == tensorweld::ErrorKind::Index => None,
            Err(error) => panic!("{error}"),
        }
    }

    fn state(&mut self, state: usize) -> Elements {
        self.model.state(&self.module.schema, state).unwrap().elements
    }
}

fn check(backend: Backend, random: fn(u64) -> Module) {
    // Each model takes a run of rustc or g++, or a moment of NVRTC.
    let usual = if matches!(backend, Backend::Cpu | Backend::Emulated) { 10 } else { 60 };
    for_seeds(usual, |seed| {
        let module = &random(seed);
        let model = backend.build(Recorded::builder(program(module, backend)));
        compare(module, &mut Compiled { module, model }, seed);
    });
}

fn models_keep_their_meaning(backend: Backend) {
    check(backend, random_module);
}

fn networks_keep_their_meaning(backend: Backend) {
    check(backend, |seed| random_network(seed, Scale::Small));
}

fn loops_keep_their_meaning(backend: Backend) {
    check(backend, random_recurrence);
}

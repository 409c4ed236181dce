//! The two halves of expansion.

use std::collections::HashSet;

use proc_macro2::TokenStream;
use quote::quote;
use tensorweld_ir::record::Digest;
use tensorweld_ir::{Module, Precision};

use crate::ast::Program;
use crate::error::{Errors, warning, with_help};
use crate::eval::{self, Location, Problem};
use crate::expand::{Compiled, Outline};
use crate::link::{self, Linked};
use crate::lower::{self, Spans};
use crate::syntax::{Imports, Interface, Options, Variant};
use crate::{backend, expand};

/// Room for the evaluator's deepest recursion in an unoptimised build. Most is never touched.
pub const STACK_BYTES: usize = 256 << 20;

pub fn model(options: TokenStream, item: TokenStream) -> TokenStream {
    let module = match parse_module(item.clone()) {
        Ok(module) => module,
        Err(error) => {
            let error = error.into_compile_error();
            return quote!(#error #item);
        }
    };
    // The second half finds these errors again, and reports them with its own.
    let errors = &mut Errors::default();
    let imports = Imports::parse(&module, errors);
    let shared = Options::parse(options.clone(), errors);
    let interface = Interface::parse(&module, errors);
    let precisions = interface.builds().into_iter().map(|own| shared.of(own, errors).precision);
    let precisions = Vec::from_iter(precisions);

    let mut additions = link::request(&options, &module, &imports);
    if errors.is_empty() && !interface.is_library {
        additions.extend(expand::record_function(&interface, &precisions, &imports.krate));
    }
    expand::rust(module, interface.choice(), &imports.krate, additions)
}

fn parse_module(item: TokenStream) -> syn::Result<syn::ItemMod> {
    match syn::parse2(item)? {
        syn::Item::Mod(module) if module.content.is_some() => Ok(module),
        _ => Err(syn::Error::new(
            proc_macro2::Span::call_site(),
            "`#[model]` goes on a module with a body: `#[model] mod net { .. }`",
        )),
    }
}

pub fn compile(input: TokenStream) -> TokenStream {
    let linked: Linked = match syn::parse2(input) {
        Ok(linked) => linked,
        Err(error) => return error.into_compile_error(),
    };
    let mut errors = Errors::default();
    let options = Options::parse(linked.options.clone(), &mut errors);
    let interface = Interface::parse(&linked.root.syntax, &mut errors);
    let (program, spans) = lower::program(&linked, &interface, &mut errors);
    if interface.is_library {
        let errors = errors.into_vec().into_iter().map(syn::Error::into_compile_error);
        return errors.chain([linked.export()]).collect();
    }

    let name = &linked.root.syntax.ident;
    let mut model = Model { name, program: &program, spans: &spans, errors, beside: quote!() };
    let krate = Imports::parse(&linked.root.syntax, &mut Errors::default()).krate;
    if options.graph_only {
        return match model.record(options.precision, 0, None).map(|own| own.0.to_string()) {
            Some(text) => quote!(pub const __GRAPH: &str = #text;),
            None => expand::failed_model(&interface, model.errors, &krate),
        };
    }
    // Variants mostly share their mistakes, so the first one that fails speaks for all.
    let builds = interface.builds().into_iter().enumerate();
    let builds: Option<Vec<_>> = builds.map(|(at, own)| model.compile(&options, at, own)).collect();
    let Model { mut errors, beside, .. } = model;
    builds.iter().for_each(|builds| check_results_agree(&interface, builds, &mut errors));
    match builds.filter(|_| errors.is_empty()) {
        Some(builds) => [expand::model(&interface, &builds, &krate), beside].into_iter().collect(),
        None => expand::failed_model(&interface, errors, &krate),
    }
}

/// A module with entry points, while it is compiled.
struct Model<'a> {
    name: &'a syn::Ident,
    program: &'a Program,
    spans: &'a Spans,
    errors: Errors,
    /// Warnings, and what makes cargo watch a file.
    beside: TokenStream,
}

impl Model<'_> {
    /// The one of [`Interface::builds`] with this number.
    fn compile(
        &mut self,
        shared: &Options,
        number: usize,
        variant: Option<&Variant>,
    ) -> Option<Compiled> {
        let Options { precision, tuning, only, .. } = shared.of(variant, &mut self.errors);
        let recorded = self.record(precision, number, variant);
        let tuning = tuning.map_or(Some(String::new()), |path| self.read_tuning(&path))?;
        let (module, digest, outlines) = recorded?;
        let label =
            variant.map_or(self.name.to_string(), |own| format!("{}-{}", self.name, own.name));
        let code = isolated(|| backend::compile(&module, &label, &tuning, only)).flatten();
        let code = code.map_err(|message| self.errors.at(self.name.span(), message)).ok()?;
        Some(Compiled { schema: module.schema, code, digest, outlines })
    }

    fn read_tuning(&mut self, path: &syn::LitStr) -> Option<String> {
        let read = backend::read_tuning(&path.value());
        let (file, text) = read.map_err(|why| self.errors.at(path.span(), why)).ok()?;
        // Makes cargo expand the model again when the file changes.
        self.beside.extend(quote!(
            const _: &[u8] = ::core::include_bytes!(#file);
        ));
        Some(text)
    }

    /// The graphs with their sites named, unless there has been an error.
    fn record(
        &mut self,
        precision: Precision,
        number: usize,
        variant: Option<&Variant>,
    ) -> Option<(Module, Digest, Vec<Outline>)> {
        let (program, spans) = (self.program, self.spans);
        let record = || (eval::record(program, precision, number), Outline::take_opened());
        let (outcome, outlines) =
            isolated(record).map_err(|message| self.errors.at(self.name.span(), message)).ok()?;
        let (mut module, digest, locations) =
            outcome.map_err(|problems| self.report(problems, variant)).ok()?;
        module.schema.sites = locations.iter().map(|at| describe(*at, spans)).collect();
        for (site, message) in &module.schema.warnings {
            self.beside.extend(warning(spans.get(locations[*site as usize].model), message));
        }
        self.errors.is_empty().then_some((module, digest, outlines))
    }

    fn report(&mut self, problems: Vec<Problem>, variant: Option<&Variant>) {
        // A faulty line fails once for each layer and each entry point that runs it.
        let mut seen = HashSet::new();
        for Problem { mut message, location } in problems {
            if seen.insert(location) {
                let line = location.library.map(|loc| self.spans.describe(loc));
                message.extend(line.map(|line| format!("\nnote: inside a library, at {line}")));
                message.extend(variant.map(|variant| format!("\nnote: with `{variant}`")));
                self.errors.at(self.spans.get(location.model), message);
            }
        }
    }
}

/// All variants share `Model`'s methods, and so their types.
fn check_results_agree(interface: &Interface, builds: &[Compiled], errors: &mut Errors) {
    let variants = interface.builds();
    for (index, entry) in interface.entries.iter().enumerate() {
        for place in 0..entry.parts.len() {
            let mut types =
                builds.iter().zip(variants.iter().flatten()).filter_map(|(build, own)| {
                    Some((expand::element_types(&build.schema.entries[index])[place]?, own))
                });
            if let Some((one, first)) = types.next()
                && let Some((other, second)) = types.find(|(dtype, _)| *dtype != one)
            {
                let message =
                    format!("this returns {one} with `{first}` but {other} with `{second}`");
                errors.on(&entry.name, with_help(message, "convert the result with `to_dtype`"));
            }
        }
    }
}

fn describe(location: Location, spans: &Spans) -> String {
    let line = spans.describe(location.model);
    match location.library {
        Some(loc) => format!("{line} (in {})", spans.describe(loc)),
        None => line,
    }
}

/// Runs `work` on a thread with a deep stack and a fresh recorder, and turns a panic into a message.
pub fn isolated<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("tensorweld".into()).stack_size(STACK_BYTES);
        let running = thread.spawn_scoped(scope, work);
        running.map_err(|error| format!("cannot start the compiler: {error}"))?.join().map_err(
            |panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
                let help = "this is a bug in Tensorweld; please report it with this module";
                with_help(format_args!("the compiler failed: {text}"), help)
            },
        )
    })
}

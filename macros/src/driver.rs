//! The two halves of expansion.

use std::collections::HashSet;

use proc_macro2::TokenStream;
use quote::quote;
use tensorweld_ir::Module;
use tensorweld_ir::record::Digest;

use crate::error::{Errors, warning, with_help};
use crate::eval::{self, Location, Problem};
use crate::link::{self, Linked};
use crate::lower::{self, Spans};
use crate::syntax::{Imports, Interface, Options};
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
    let precision = Options::parse(options.clone(), errors).precision;
    let interface = Interface::parse(&module, errors);

    let mut additions = link::request(&options, &module, &imports);
    if errors.is_empty() && !interface.is_library {
        additions.extend(expand::record_function(&interface, precision, &imports.krate));
    }
    expand::rust(module, &imports.krate, additions)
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
    let Options { precision, tuning, graph_only } =
        Options::parse(linked.options.clone(), &mut errors);
    let interface = Interface::parse(&linked.root.syntax, &mut errors);
    let (program, spans) = lower::program(&linked, &interface, &mut errors);
    if interface.is_library {
        let errors = errors.into_vec().into_iter().map(syn::Error::into_compile_error);
        return errors.chain([linked.export()]).collect();
    }

    let name = linked.root.syntax.ident.span();
    let mut beside = TokenStream::new();
    let mut outlines = Vec::new();
    let record = || {
        let outcome = eval::record(&program, precision);
        outlines = expand::Outline::take_opened();
        outcome
    };
    let module = isolated(record)
        .map_err(|message| errors.at(name, message))
        .ok()
        .and_then(|outcome| graph(outcome, &spans, &mut errors, &mut beside));
    if let Some((module, _)) = module.as_ref().filter(|_| graph_only && errors.is_empty()) {
        let text = module.to_string();
        return quote!(pub const __GRAPH: &str = #text;);
    }
    let tuning = tuning.and_then(|path| {
        let (file, text) =
            backend::read_tuning(&path.value()).map_err(|why| errors.at(path.span(), why)).ok()?;
        // Makes cargo expand the model again when the file changes.
        beside.extend(quote!(
            const _: &[u8] = ::core::include_bytes!(#file);
        ));
        Some(text)
    });
    let label = linked.root.syntax.ident.to_string();
    let compiled = module.filter(|_| errors.is_empty()).and_then(|(module, digest)| {
        let compiled =
            isolated(|| backend::compile(&module, &label, tuning.as_deref().unwrap_or("")))
                .flatten();
        Some((module.schema, digest, compiled.map_err(|message| errors.at(name, message)).ok()?))
    });

    let krate = Imports::parse(&linked.root.syntax, &mut Errors::default()).krate;
    match compiled {
        Some((schema, digest, code)) => {
            let code = code.as_ref().map(|code| (code, &digest, &outlines[..]));
            [expand::model(&interface, &schema, code, &krate), beside].into_iter().collect()
        }
        None => expand::failed_model(&interface, errors, &krate),
    }
}

/// Names the sites of a recorded graph, or reports why there is none.
fn graph(
    outcome: eval::Outcome,
    spans: &Spans,
    errors: &mut Errors,
    warnings: &mut TokenStream,
) -> Option<(Module, Digest)> {
    match outcome {
        Ok((mut module, digest, locations)) => {
            module.schema.sites = locations.iter().map(|at| describe(*at, spans)).collect();
            for (site, message) in &module.schema.warnings {
                warnings.extend(warning(spans.get(locations[*site as usize].model), message));
            }
            Some((module, digest))
        }
        Err(problems) => {
            // A faulty line fails once for each layer and each entry point that runs it.
            let mut seen = HashSet::new();
            for Problem { message, location } in problems {
                if seen.insert(location) {
                    let note = location.library.map(|loc| spans.describe(loc));
                    let note = note.map(|line| format!("\nnote: inside a library, at {line}"));
                    errors.at(spans.get(location.model), message + &note.unwrap_or_default());
                }
            }
            None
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

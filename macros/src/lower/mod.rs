//! Translates syn's trees into the evaluator's, and reports what lies outside the subset.

mod assign;
mod expr;
mod item;
mod macros;
mod pattern;
mod ty;

use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;

pub use macros::text_of;

use crate::ast::{self, Item, Loc, ModuleId, Name, Path, Program};
use crate::error::{Errors, with_help};
use crate::link::Linked;
use crate::syntax::{self, Argument, Entry, Interface};

/// The span of each [`Loc`].
#[derive(Default)]
pub struct Spans(Vec<Span>);

impl Spans {
    pub fn get(&self, loc: Loc) -> Span {
        self.0[loc.0 as usize]
    }

    /// `file:line`.
    pub fn describe(&self, loc: Loc) -> String {
        let span = self.get(loc).unwrap();
        format!("{}:{}", span.file(), span.line())
    }
}

/// Lowers a module and the libraries that it imports.
pub fn program(linked: &Linked, interface: &Interface, errors: &mut Errors) -> (Program, Spans) {
    let mut spans = Spans::default();
    let mut root = Lowering::new(ModuleId::ROOT, &mut spans, errors);
    root.refuse_conditions(
        syntax::items(&linked.root.syntax).iter().map(ToTokens::to_token_stream).collect(),
    );
    let loc = root.loc(linked.root.syntax.ident.span());
    let mut modules = vec![root.module(&linked.root)];
    let init = interface.init.as_ref().map(|init| ast::Init {
        function: root.ident_path(&init.name),
        returns_tuple: init.returns_tuple,
        type_names: init.groups.clone(),
        variants: (init.variants.as_ref())
            .map(|all| all.iter().map(|own| root.path(&syn::parse_quote!(#own))).collect()),
    });
    let entries = interface.entries.iter().filter_map(|entry| root.entry(entry)).collect();

    // A library's own expansion has reported its errors.
    let errors = &mut Errors::default();
    for library in &linked.libraries {
        let module = ModuleId(modules.len());
        modules.push(Lowering::new(module, &mut spans, errors).module(library));
    }
    (Program { loc, modules, init, entries }, spans)
}

struct Lowering<'a> {
    module: ModuleId,
    spans: &'a mut Spans,
    errors: &'a mut Errors,
    /// The constants that blocks around here declare, each with its name among `hoisted`.
    local_constants: Vec<(Name, Name)>,
    /// The constants of all blocks, which become items of the module.
    hoisted: Vec<(Name, Item)>,
    /// Every name that an expression has used so far.
    mentions: Vec<Name>,
}

impl<'a> Lowering<'a> {
    fn new(module: ModuleId, spans: &'a mut Spans, errors: &'a mut Errors) -> Self {
        Self { module, spans, errors, local_constants: vec![], hoisted: vec![], mentions: vec![] }
    }

    fn entry(&mut self, entry: &Entry) -> Option<ast::Entry> {
        let arguments = entry.arguments.iter().map(|argument| match argument {
            Argument::State(group, ident) => {
                Some(ast::Argument::State(*group, ident.as_ref().map(name)))
            }
            Argument::Input(ident, ty) => {
                Some(ast::Argument::Input(name(ident), self.tensor_type(ty, ident.span())))
            }
            Argument::Invalid(_) => None,
        });
        let arguments = arguments.collect::<Option<_>>()?;
        let function = self.ident_path(&entry.name);
        let Entry { training, returns_tuple, .. } = *entry;
        Some(ast::Entry {
            function,
            training,
            arguments,
            returns_tuple,
            parts: entry.parts.clone(),
        })
    }

    fn loc(&mut self, span: Span) -> Loc {
        self.spans.0.push(span);
        Loc(self.spans.0.len() as u32 - 1)
    }

    fn ident_path(&mut self, ident: &syn::Ident) -> Path {
        Path::of(name(ident), self.loc(ident.span()))
    }

    fn path(&mut self, path: &syn::Path) -> Path {
        let span = path.segments.last().map_or_else(Span::call_site, |last| last.ident.span());
        let segments = path.segments.iter().map(|segment| name(&segment.ident)).collect();
        let written = (1..).zip(&path.segments).filter(|(_, it)| !it.arguments.is_none());
        let arguments =
            written.map(|(length, it)| (length, self.arguments(&it.arguments))).collect();
        Path { segments, arguments, loc: self.loc(span) }
    }

    /// What a name in an expression or a pattern goes by, which differs for a local constant.
    fn value_name(&mut self, name: Name) -> Name {
        self.mentions.push(name.clone());
        let local = self.local_constants.iter().rfind(|(written, _)| *written == name);
        local.map_or(name, |(_, unique)| unique.clone())
    }

    /// Reports that `what` is outside the subset, and what to write instead.
    fn refuse(&mut self, syntax: impl ToTokens, what: &str, help: &str) {
        self.errors.on(syntax, with_help(format_args!("a model cannot contain {what}"), help));
    }

    /// Refuses conditional compilation, which rustc applies only after the macro has run.
    fn refuse_conditions(&mut self, tokens: TokenStream) {
        let mut hash = None;
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == '#' => hash = Some(mark),
                TokenTree::Punct(mark) if mark.as_char() == '!' => {}
                TokenTree::Group(group) => match (hash.take(), group.stream().into_iter().next()) {
                    (Some(hash), Some(TokenTree::Ident(name)))
                        if name == "cfg" && group.delimiter() == Delimiter::Bracket =>
                    {
                        let help = "put the condition on the whole module";
                        self.refuse(quote!(#hash #group), "`#[cfg]`", help);
                    }
                    _ => self.refuse_conditions(group.stream()),
                },
                _ => hash = None,
            }
        }
    }
}

fn name(ident: &syn::Ident) -> Name {
    ident.unraw().to_string().into()
}

fn member(member: &syn::Member) -> Name {
    match member {
        syn::Member::Named(ident) => name(ident),
        syn::Member::Unnamed(index) => index.index.to_string().into(),
    }
}

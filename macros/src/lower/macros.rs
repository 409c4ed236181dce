//! The standard macros, rewritten as the expressions they stand for.

use std::path::PathBuf;
use std::{env, fs};

use proc_macro2::Span;
use quote::ToTokens;
use syn::parse::ParseStream;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{Token, parse_quote_spanned};

use super::Lowering;
use crate::ast::{Expr, ExprKind, Path};
use crate::error::with_help;
use crate::syntax::last_name;

impl Lowering<'_> {
    pub(super) fn invocation(&mut self, invocation: &syn::Macro) -> Expr {
        let span = invocation.path.span();
        let kind = self.expand(invocation, span).unwrap_or_else(|error| {
            self.errors.push(error);
            ExprKind::Invalid
        });
        self.at(span, kind)
    }

    fn expand(&mut self, invocation: &syn::Macro, span: Span) -> syn::Result<ExprKind> {
        let tokens = &invocation.tokens;
        let arguments = || {
            let parser = Punctuated::<syn::Expr, Token![,]>::parse_terminated;
            invocation.parse_body_with(parser).map(Vec::from_iter)
        };
        let name = last_name(&invocation.path);
        let expansion: syn::Expr = match name.trim_start_matches("debug_") {
            "format" => return self.format(&arguments()?, span),
            "println" | "eprintln" => {
                let line = self.format(&arguments()?, span)?;
                return Ok(ExprKind::Print(Box::new(self.at(span, line))));
            }
            "panic" | "unreachable" => {
                let message = match arguments()?.as_slice() {
                    [] => ExprKind::Str(format!("the model reached `{name}!()`").into()),
                    arguments => self.format(arguments, span)?,
                };
                return Ok(ExprKind::Panic(Box::new(self.at(span, message))));
            }
            "concat" | "env" | "include_str" => {
                return Ok(ExprKind::Str(text_of(invocation)?.into()));
            }
            "vec" => syn::parse2(quote::quote_spanned!(span=> [#tokens]))?,
            "matches" => invocation.parse_body_with(|input: ParseStream| matches(input, span))?,
            "assert" => assert(&arguments()?, span)?,
            "assert_eq" => assert_comparison(&arguments()?, true, span)?,
            "assert_ne" => assert_comparison(&arguments()?, false, span)?,
            _ => {
                let message = format!("a model cannot contain `{name}!`");
                let help = "its macros are `vec!`, `matches!`, `format!`, `println!`, `panic!`, \
                            `unreachable!`, `include_str!`, `concat!`, `env!` and the assertions";
                return Err(syn::Error::new(span, with_help(message, help)));
            }
        };
        Ok(self.expr(&expansion).kind)
    }

    fn format(&mut self, arguments: &[syn::Expr], span: Span) -> syn::Result<ExprKind> {
        let [template, arguments @ ..] = arguments else {
            return Err(syn::Error::new(span, "expected a format string"));
        };
        let template: syn::LitStr = syn::parse2(template.to_token_stream())?;
        let unsupported = || {
            let help = "its placeholders are `{}`, `{name}`, `{:?}` and `{name:?}`";
            let message = with_help("a model cannot contain this format string", help);
            syn::Error::new(template.span(), message)
        };

        let text = template.value();
        let (mut rest, mut arguments, mut parts) = (text.as_str(), arguments.iter(), Vec::new());
        while let Some(brace) = rest.find(['{', '}']) {
            let (before, from_brace) = rest.split_at(brace);
            if from_brace.starts_with("{{") || from_brace.starts_with("}}") {
                parts.push((self.at(span, ExprKind::Str(rest[..=brace].into())), false));
                rest = &from_brace[2..];
                continue;
            }
            parts.push((self.at(span, ExprKind::Str(before.into())), false));
            let (placeholder, after) = from_brace[1..].split_once('}').ok_or_else(unsupported)?;
            let name = placeholder.trim_end_matches(":?");
            let value = if name.is_empty() {
                self.expr(arguments.next().ok_or_else(unsupported)?)
            } else if name == "self" || syn::parse_str::<syn::Ident>(name).is_ok() {
                let loc = self.loc(template.span());
                Expr { kind: ExprKind::Path(Path::of(self.value_name(name.into()), loc)), loc }
            } else {
                return Err(unsupported());
            };
            parts.push((value, name != placeholder));
            rest = after;
        }
        if arguments.next().is_some() {
            return Err(unsupported());
        }
        parts.push((self.at(span, ExprKind::Str(rest.into())), false));
        Ok(ExprKind::Format(parts))
    }
}

/// What a macro that makes a string literal stands for. rustc expands it too, and so has cargo
/// watch the file or the variable.
pub fn text_of(invocation: &syn::Macro) -> syn::Result<String> {
    let parts = invocation.parse_body_with(Punctuated::<syn::Expr, Token![,]>::parse_terminated)?;
    let parts = parts.iter().map(|part| match syn::parse2::<syn::LitStr>(part.to_token_stream()) {
        Ok(literal) => Ok(literal.value()),
        Err(error) => text_of(&syn::parse2(part.to_token_stream()).map_err(|_| error)?),
    });
    let parts = parts.collect::<syn::Result<Vec<String>>>()?;
    let span = invocation.path.span();
    let text = match (last_name(&invocation.path).as_str(), &parts[..]) {
        ("concat", _) => Ok(parts.concat()),
        ("env", [name, ..]) => env::var(name).map_err(|error| format!("`{name}`: {error}")),
        ("include_str", [path]) => {
            // An editor may not say where the source is; most models are directly under `src`.
            let source = span.unwrap().local_file().unwrap_or_else(|| {
                PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join("src/_")
            });
            let path = source.with_file_name("").join(path);
            fs::read_to_string(&path).map_err(|error| format!("{}: {error}", path.display()))
        }
        _ => Err("expected a string literal".to_owned()),
    };
    text.map_err(|message| syn::Error::new(span, message))
}

fn matches(input: ParseStream, span: Span) -> syn::Result<syn::Expr> {
    let subject: syn::Expr = input.parse()?;
    input.parse::<Token![,]>()?;
    let pattern = syn::Pat::parse_multi_with_leading_vert(input)?;
    let keyword: Option<Token![if]> = input.parse()?;
    let guard = keyword.map(|_| input.parse::<syn::Expr>()).transpose()?;
    input.parse::<Option<Token![,]>>()?;
    Ok(
        parse_quote_spanned!(span=> match (#subject) { #pattern #keyword #guard => true, _ => false }),
    )
}

fn assert(arguments: &[syn::Expr], span: Span) -> syn::Result<syn::Expr> {
    Ok(match arguments {
        [] => return Err(syn::Error::new(span, "expected a condition")),
        [condition] => {
            let text = condition.to_token_stream().to_string();
            parse_quote_spanned!(span=> if !(#condition) { panic!("assertion failed: {}", #text) })
        }
        [condition, message @ ..] => {
            parse_quote_spanned!(span=> if !(#condition) { panic!(#(#message),*) })
        }
    })
}

fn assert_comparison(arguments: &[syn::Expr], equal: bool, span: Span) -> syn::Result<syn::Expr> {
    let [left, right, message @ ..] = arguments else {
        return Err(syn::Error::new(span, "expected two values to compare"));
    };
    let message: syn::Expr = match message {
        [] if equal => parse_quote_spanned!(span=> "assertion `left == right` failed"),
        [] => parse_quote_spanned!(span=> "assertion `left != right` failed"),
        message => parse_quote_spanned!(span=> format!(#(#message),*)),
    };
    Ok(parse_quote_spanned!(span=> {
        let __sides = (#left, #right);
        if (__sides.0 == __sides.1) != #equal {
            panic!("{}\n left: {:?}\nright: {:?}", #message, __sides.0, __sides.1)
        }
    }))
}

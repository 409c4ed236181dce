//! The arguments of the attribute: `#[model(precision = bf16, tuning = "net.tuning")]`.

use proc_macro2::TokenStream;
use syn::parse::Parser;
use tensorweld_ir::Precision;

use super::Variant;
use crate::error::Errors;

#[derive(Clone, Default)]
pub struct Options {
    pub precision: Precision,
    /// The path of a file of measured tiles, from the crate's folder.
    pub tuning: Option<syn::LitStr>,
    /// The one kind of device to make code for.
    pub only: Option<Only>,
    /// For the compiler's own tests: emit the evaluated graph as `__GRAPH`, and no code.
    pub graph_only: bool,
}

#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Only {
    Cpu,
    Cuda,
    Wgpu,
}

impl Options {
    pub fn parse(arguments: TokenStream, errors: &mut Errors) -> Self {
        Self::default().with(arguments, errors)
    }

    /// The module's options as they hold for one of its variants.
    pub fn of(&self, variant: Option<&Variant>, errors: &mut Errors) -> Self {
        self.clone().with(variant.map(|own| own.options.clone()).unwrap_or_default(), errors)
    }

    fn with(self, arguments: TokenStream, errors: &mut Errors) -> Self {
        let Self { mut precision, mut tuning, mut only, mut graph_only } = self;
        let parser = syn::meta::parser(|option| {
            if option.path.is_ident("__graph_only") {
                graph_only = true;
                return Ok(());
            }
            if option.path.is_ident("tuning") {
                tuning = Some(option.value()?.parse()?);
                return Ok(());
            }
            if option.path.is_ident("only") {
                let value: syn::Ident = option.value()?.parse()?;
                only = Some(match value.to_string().as_str() {
                    "cpu" => Only::Cpu,
                    "cuda" => Only::Cuda,
                    "wgpu" => Only::Wgpu,
                    _ => {
                        return Err(syn::Error::new(
                            value.span(),
                            "expected `cpu`, `cuda` or `wgpu`",
                        ));
                    }
                });
                return Ok(());
            }
            if !option.path.is_ident("precision") {
                return Err(option
                    .error("unknown option; `#[model]` takes `precision`, `tuning` and `only`"));
            }
            let value: syn::Ident = option.value()?.parse()?;
            precision = match value.to_string().as_str() {
                "f32" => Precision::F32,
                "tf32" => Precision::Tf32,
                "bf16" => Precision::Bf16,
                _ => return Err(syn::Error::new(value.span(), "expected `f32`, `tf32` or `bf16`")),
            };
            Ok(())
        });
        if let Err(error) = parser.parse2(arguments) {
            errors.push(error);
        }
        Self { precision, tuning, only, graph_only }
    }
}

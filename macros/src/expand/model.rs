//! The `Model` type: a typed method for each entry point, over the runtime's `Instance`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use tensorweld_ir::{DType, Schema, Signature, TensorSpec};

use super::program::{Compiled, program};
use super::{output_names, pack};
use crate::error::Errors;
use crate::syntax::{Argument, Entry, Interface};

/// Without `code`, the model has its signatures but cannot be created.
pub fn model(
    interface: &Interface,
    schema: &Schema,
    code: Option<Compiled>,
    krate: &TokenStream,
) -> TokenStream {
    let entries = interface.entries.iter().zip(&schema.entries).enumerate();
    let methods = entries.map(|(index, (entry, signature))| {
        let outputs = signature.outputs.iter().map(|output| element_type(output.dtype, krate));
        let outputs: Vec<_> = outputs.map(|element| quote!(#krate::Array<#element>)).collect();
        let docs = document(entry, signature);
        let method = method(entry, index, &pack(entry, &outputs), krate);
        quote!(#docs #method)
    });
    model_type(methods.collect(), code, krate)
}

/// Reports `errors`, with a `Model` that keeps the code that uses it from adding more.
pub fn failed_model(interface: &Interface, errors: Errors, krate: &TokenStream) -> TokenStream {
    let mut errors = errors.into_vec().into_iter().map(syn::Error::into_compile_error);
    // rustc accepts any use of a type with an error inside, which suits unknown results. With no
    // error here, a library's own expansion has reported one.
    let first = errors.next().unwrap_or_else(|| {
        quote!(::core::compile_error! { "a library that this model imports has errors" })
    });
    let entries = interface.entries.iter().enumerate();
    let methods = entries.map(|(index, entry)| method(entry, index, &quote!(__Unknown), krate));
    let model = model_type(methods.collect(), None, krate);
    quote! {
        type __Unknown = [(); #first];
        #(#errors)*
        #model
    }
}

fn model_type(methods: TokenStream, code: Option<Compiled>, krate: &TokenStream) -> TokenStream {
    let program = program(code);
    quote! {
        use #krate::__private::embed as __embed;

        mod __program {
            #program
        }

        /// The compiled model, with its state on one device.
        ///
        /// Saving, loading and the other built-in methods come through `Deref`.
        #[derive(::core::fmt::Debug)]
        pub struct Model(#krate::Instance<Model>);

        #[allow(dead_code, clippy::too_many_arguments, clippy::type_complexity)]
        impl Model {
            /// Creates the model on `device`, with freshly initialised state.
            pub fn new(device: &#krate::Device) -> #krate::Result<Self> {
                Self::builder().build(device)
            }

            /// Creates the model with options, such as a seed or a checkpoint to start from.
            pub fn builder() -> #krate::Builder<Self> {
                __embed::builder(&__program::PROGRAM, Self)
            }

            #methods
        }

        impl ::core::ops::Deref for Model {
            type Target = #krate::Instance<Self>;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl ::core::ops::DerefMut for Model {
            fn deref_mut(&mut self) -> &mut Self::Target {
                &mut self.0
            }
        }
    }
}

fn method(entry: &Entry, index: usize, output: &TokenStream, krate: &TokenStream) -> TokenStream {
    let inputs = entry.arguments.iter().filter_map(|argument| match argument {
        Argument::State(_) => None,
        Argument::Input(name, ty) => {
            let element = element_type(ty.dtype, krate);
            Some((name, quote!(impl #krate::Input<#element>)))
        }
        Argument::Invalid(name) => Some((name, quote!(__Unknown))),
    });
    let (inputs, types): (Vec<_>, Vec<_>) = inputs.unzip();
    let (name, outputs) = (&entry.name, output_names(entry));
    let typed: Vec<_> = outputs.iter().map(|output| quote!(#output.typed())).collect();
    let result = pack(entry, &typed);
    quote! {
        pub fn #name(&mut self, #(#inputs: #types),*) -> #krate::Result<#output> {
            let [#(#outputs),*] = __embed::call(&mut self.0, #index, &[#(__embed::argument(&#inputs)),*])?;
            ::core::result::Result::Ok(#result)
        }
    }
}

/// The entry point's own documentation, then its shapes.
fn document(entry: &Entry, signature: &Signature) -> TokenStream {
    let describe = |tensor: &TensorSpec| {
        let dims: Vec<_> = tensor.shape.iter().map(ToString::to_string).collect();
        format!("`{}[{}]`", tensor.dtype, dims.join(", "))
    };
    let inputs = signature.inputs.iter().map(|t| format!(" - `{}`: {}", t.name, describe(t)));
    let outputs = signature.outputs.iter().map(|t| format!(" - returns {}", describe(t)));
    let shapes = inputs.chain(outputs);
    let docs = match entry.docs.as_slice() {
        [] => {
            let summary = format!(" Runs the entry point `{}`.", signature.name);
            quote!(#[doc = #summary])
        }
        docs => quote!(#(#docs)*),
    };
    quote!(#docs #[doc = ""] #(#[doc = #shapes])*)
}

fn element_type(dtype: DType, krate: &TokenStream) -> TokenStream {
    let name = format_ident!("{}", dtype.to_string());
    match dtype {
        DType::BF16 | DType::F16 => quote!(#krate::#name),
        _ => quote!(::core::primitive::#name),
    }
}

//! The `Model` type: a typed method for each entry point, over the runtime's `Instance`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use tensorweld_ir::{DType, Signature, TensorSpec};

use super::program::{Compiled, program};
use super::{output_names, pack};
use crate::error::Errors;
use crate::syntax::{Argument, Entry, Interface, Part, Variant};

/// `builds` has one for each of [`Interface::builds`], and their [`element_types`] agree.
pub fn model(interface: &Interface, builds: &[Compiled], krate: &TokenStream) -> TokenStream {
    let methods = interface.entries.iter().enumerate().map(|(index, entry)| {
        let signatures = Vec::from_iter(builds.iter().map(|own| &own.schema.entries[index]));
        let outputs = entry.parts.iter().enumerate().map(|(place, part)| {
            let dtype = signatures.iter().find_map(|own| element_types(own)[place]);
            let element = element_type(dtype.unwrap_or(DType::F32), krate);
            match part {
                Part::Tensor => quote!(#krate::Array<#element>),
                Part::List => quote!(::std::vec::Vec<#krate::Array<#element>>),
            }
        });
        let method = method(entry, index, &pack(entry, &Vec::from_iter(outputs)), krate);
        let docs = document(entry, &interface.builds(), &signatures);
        quote!(#docs #method)
    });
    model_type(interface, methods.collect(), builds, krate)
}

/// The element type of each part of an entry point's result. An empty `Vec` has none.
pub fn element_types(signature: &Signature) -> Vec<Option<DType>> {
    let mut dtypes = signature.outputs.iter().map(|output| output.dtype);
    match signature.parts.as_slice() {
        [] => dtypes.map(Some).collect(),
        parts => parts.iter().map(|&length| dtypes.by_ref().take(length).last()).collect(),
    }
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
    let model = model_type(interface, methods.collect(), &[], krate);
    quote! {
        type __Unknown = [(); #first];
        #(#errors)*
        #model
    }
}

fn model_type(
    interface: &Interface,
    methods: TokenStream,
    builds: &[Compiled],
    krate: &TokenStream,
) -> TokenStream {
    let variants = interface.builds();
    let modules = Vec::from_iter((0..variants.len()).map(|at| format_ident!("__program{at}")));
    let programs = variants.iter().enumerate().map(|(at, own)| program(builds.get(at), at, *own));
    let (parameter, argument, chosen) = match interface.choice() {
        Some(ty) => (
            quote!(variant: #ty),
            quote!(variant),
            quote!(match variant { #(#variants => &#modules::PROGRAM,)* }),
        ),
        None => (quote!(), quote!(), quote!(&__program0::PROGRAM)),
    };
    quote! {
        use #krate::__private::embed as __embed;

        #(mod #modules {
            #programs
        })*

        /// The compiled model, with its state on one device.
        ///
        /// Saving, loading and the other built-in methods come through `Deref`.
        #[derive(::core::fmt::Debug)]
        pub struct Model(#krate::Instance<Model>);

        #[allow(dead_code, clippy::too_many_arguments, clippy::type_complexity)]
        impl Model {
            /// Creates the model on `device`, with freshly initialised state.
            pub fn new(device: &#krate::Device, #parameter) -> #krate::Result<Self> {
                Self::builder(#argument).build(device)
            }

            /// Creates the model with options, such as a seed or a checkpoint to start from.
            pub fn builder(#parameter) -> #krate::Builder<Self> {
                __embed::builder(#chosen, Self)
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
        Argument::State(..) => None,
        Argument::Input(name, ty) => {
            let element = element_type(ty.dtype, krate);
            Some((name, quote!(impl #krate::Input<#element>)))
        }
        Argument::Invalid(name) => Some((name, quote!(__Unknown))),
    });
    let (inputs, types): (Vec<_>, Vec<_>) = inputs.unzip();
    let (name, outputs) = (&entry.name, output_names(entry));
    let has_lists = entry.parts.contains(&Part::List);
    let typed = outputs.iter().zip(&entry.parts).map(|(output, part)| match part {
        Part::List => quote!(__embed::typed(#output)),
        Part::Tensor if has_lists => quote!(__embed::typed(#output).remove(0)),
        Part::Tensor => quote!(#output.typed()),
    });
    let result = pack(entry, &Vec::from_iter(typed));
    let call = if has_lists { quote!(call_in_parts) } else { quote!(call) };
    quote! {
        pub fn #name(&mut self, #(#inputs: #types),*) -> #krate::Result<#output> {
            let [#(#outputs),*] = __embed::#call(&mut self.0, #index, &[#(__embed::argument(&#inputs)),*])?;
            ::core::result::Result::Ok(#result)
        }
    }
}

/// The entry point's own documentation, then its shapes.
fn document(
    entry: &Entry,
    variants: &[Option<&Variant>],
    signatures: &[&Signature],
) -> TokenStream {
    let describe = |tensor: &TensorSpec| {
        let dims: Vec<_> = tensor.shape.iter().map(ToString::to_string).collect();
        format!("`{}[{}]`", tensor.dtype, dims.join(", "))
    };
    let mut shapes = Vec::new();
    for (variant, Signature { inputs, outputs, .. }) in variants.iter().zip(signatures) {
        shapes.extend(variant.iter().flat_map(|own| [String::new(), format!(" With `{own}`:")]));
        shapes.extend(inputs.iter().map(|t| format!(" - `{}`: {}", t.name, describe(t))));
        shapes.extend(outputs.iter().map(|t| format!(" - returns {}", describe(t))));
    }
    let docs = match entry.docs.as_slice() {
        [] => {
            let summary = format!(" Runs the entry point `{}`.", signatures[0].name);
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

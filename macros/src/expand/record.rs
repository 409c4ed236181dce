//! A function that records the model's graph by running it as compiled Rust.
//!
//! The runtime holds the evaluator's graph to this one. It mirrors `eval::record`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use tensorweld_ir::Precision;

use crate::syntax::{Argument, Entry, Interface, Part};

/// `precisions` has one for each of [`Interface::builds`].
pub fn record_function(
    interface: &Interface,
    precisions: &[Precision],
    krate: &TokenStream,
) -> TokenStream {
    let ir = quote!(#krate::__private::ir);
    let precisions = precisions.iter().map(|own| format_ident!("{}", format!("{own:?}")));
    let parameter = interface.choice().map(|ty| quote!(__variant: #ty));
    let argument = interface.choice().map(|_| quote!(__variant));
    let first = interface.builds()[0];
    let init = interface.init.iter().map(|init| {
        let function = &init.name;
        let groups: Vec<_> = (0..init.groups.len()).map(group).collect();
        let pattern = if init.returns_tuple { quote!((#(#groups,)*)) } else { quote!(#(#groups)*) };
        let (indices, type_names) = (0..groups.len(), &init.groups);
        quote! {
            let #pattern = #function(#argument);
            __recording.name_state(::std::vec![
                #(#krate::__private::named_slots(#indices, #type_names, &#groups)),*
            ]);
        }
    });
    let entries = interface.entries.iter().map(|entry| record_entry(entry, &ir));
    quote! {
        const __PRECISIONS: &[#ir::Precision] = &[#(#ir::Precision::#precisions),*];

        #[allow(dead_code, unused_variables, clippy::all)]
        fn __run(__recording: &mut #ir::Recording, #parameter) {
            #(#init)*
            #(#entries)*
        }

        #[doc(hidden)]
        #[allow(dead_code, clippy::all)]
        pub fn __record() -> ::core::result::Result<#ir::Module, ::std::vec::Vec<#ir::Diagnostic>> {
            let mut __recording = #ir::Recording::begin(__PRECISIONS[0]);
            __run(&mut __recording, #first);
            __recording.finish(::std::vec![::std::string::String::from(::core::file!())])
        }
    }
}

fn group(index: usize) -> syn::Ident {
    format_ident!("__group{index}")
}

fn record_entry(entry: &Entry, ir: &TokenStream) -> TokenStream {
    let Entry { name: function, training, .. } = entry;
    let name = function.unraw().to_string();
    let mut borrows = TokenStream::new();
    let arguments = entry.arguments.iter().map(|argument| match argument {
        Argument::State(index, name) => {
            let group = group(*index);
            borrows.extend(name.iter().map(|name| quote!(let #name = &#group;)));
            quote!(&#group)
        }
        Argument::Input(name, ty) => {
            let (name, dims) = (name.unraw().to_string(), &ty.dims);
            let dtype = format_ident!("{}", format!("{:?}", ty.dtype));
            let shape = quote!({ #borrows <[#ir::Dim]>::to_vec(&[#(#ir::Dim::from(#dims)),*]) });
            quote!(__recording.input(#name, #ir::DType::#dtype, #shape))
        }
        Argument::Invalid(_) => quote!(),
    });
    let outputs = super::output_names(entry);
    let pattern = super::pack(entry, &outputs);
    let slices = outputs.iter().zip(&entry.parts).map(|(output, part)| match part {
        Part::Tensor => quote!(&[#output]),
        Part::List => quote!(&#output),
    });
    quote! {
        __recording.begin_entry(#name, #training);
        let #pattern = #function(#(#arguments),*);
        __recording.end_entry(&<[&[#ir::Tensor]]>::concat::<#ir::Tensor>(&[#(#slices),*]));
    }
}

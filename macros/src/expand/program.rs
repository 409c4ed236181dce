//! The compiled code, as the static data that the runtime reads.

use proc_macro2::{Literal, TokenStream};
use quote::quote;
use tensorweld_ir::Schema;
use tensorweld_ir::record::Digest;

use super::Outline;
use crate::backend::{Code, CudaCode, DUMP, WgpuCode, is_unoptimised};
use crate::syntax::Variant;

/// A model, or one variant of it.
pub struct Compiled {
    pub schema: Schema,
    /// Without it, the model has its signatures but cannot be created.
    pub code: Option<Code>,
    /// What holds the code to its source.
    pub digest: Digest,
    pub outlines: Vec<Outline>,
}

/// The contents of a module that defines `PROGRAM`, for the model's build with this number.
pub fn program(
    compiled: Option<&Compiled>,
    number: usize,
    variant: Option<&Variant>,
) -> TokenStream {
    let Some(Compiled { code: Some(code), digest, outlines, .. }) = compiled else {
        return quote!(
            pub static PROGRAM: super::__embed::Program = super::__embed::Program::EMPTY;
        );
    };
    let Code { schema, fingerprint, cpu_plan, cpu_source, portable, sm90a, wgpu } = code;
    let WgpuCode { plan: wgpu_plan, shaders, .. } = wgpu;
    let variant = variant.map(|variant| quote!(super::#variant));
    // The compiler's own lexer is optimised even when this crate is not.
    let kernels = cpu_source.parse::<proc_macro::TokenStream>().map_or_else(
        |_| quote!(::core::compile_error! { "Tensorweld generated malformed CPU code" }),
        TokenStream::from,
    );
    let table = if cpu_plan.is_empty() { quote!(&[]) } else { quote!(cpu::KERNELS) };
    let (portable, sm90a) = (cuda(portable), cuda(sm90a));
    let environment = tensorweld_nvrtc::ENVIRONMENT.into_iter().chain([DUMP]);
    let digest = serde_json::to_string(digest).unwrap_or_default();
    let is_slow = is_unoptimised() && !cpu_plan.is_empty();
    quote! {
        use super::__embed as embed;

        // Makes cargo expand the model again when one of these changes.
        #(const _: Option<&str> = option_env!(#environment);)*

        mod cpu {
            #[allow(unused_imports)]
            use super::embed::cpu::*;
            #kernels
        }

        static SOURCE: embed::Source = embed::Source::new(#digest, super::__PRECISIONS[#number], |recording| {
            #(#outlines)*
            super::__run(recording, #variant);
        });

        pub static PROGRAM: embed::Program = embed::Program {
            source: ::core::option::Option::Some(&SOURCE),
            schema: #schema,
            fingerprint: #fingerprint,
            cpu: embed::CpuCode { plan: #cpu_plan, kernels: #table, is_slow: #is_slow },
            portable: #portable,
            sm90a: #sm90a,
            wgpu: embed::WgpuCode { plan: #wgpu_plan, shaders: #shaders },
        };
    }
}

fn cuda(CudaCode { plan, units, images }: &CudaCode) -> TokenStream {
    let images = images.iter().map(|(architecture, units)| {
        let units = units.iter().map(|image| Literal::byte_string(image));
        quote!(embed::Image { architecture: #architecture, units: &[#(#units),*] })
    });
    quote!(embed::CudaCode { plan: #plan, units: &[#(#units),*], images: &[#(#images),*] })
}

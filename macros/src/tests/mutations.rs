//! The language tests' models, with a few tokens changed.

use fastrand::Rng;
use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;

use super::{evaluate, seeds};

const CORPUS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/tests/language/subset.rs");

fn words(tokens: TokenStream) -> Vec<String> {
    tokens.to_string().split_whitespace().map(str::to_owned).collect()
}

/// Every name and literal.
fn atoms(tokens: TokenStream) -> Vec<String> {
    let inside = |token| match token {
        TokenTree::Group(group) => atoms(group.stream()),
        TokenTree::Punct(_) => Vec::new(),
        atom => vec![atom.to_string()],
    };
    tokens.into_iter().flat_map(inside).collect()
}

#[test]
fn a_mutated_model_evaluates_or_is_an_error() {
    let file = syn::parse_file(&std::fs::read_to_string(CORPUS).unwrap()).unwrap();
    let modules = file.items.iter().filter(|item| matches!(item, syn::Item::Mod(_)));
    let modules: Vec<TokenStream> = modules.map(ToTokens::to_token_stream).collect();
    let (mut sound, mut refused) = (0, 0);
    for seed in seeds(300) {
        eprintln!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let module = random.choice(&modules).unwrap();
        let (mut words, mut atoms) = (words(module.clone()), atoms(module.clone()));
        atoms.extend(["0", "-1", "18446744073709551615", "()", "None", "self"].map(String::from));
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..words.len());
            let options: Vec<&str> = match words[at]
                .chars()
                .all(|c| c.is_alphanumeric() || c == '_')
            {
                true => atoms.iter().map(String::as_str).collect(),
                false if words[at].contains(['(', ')', '[', ']', '{', '}', '"']) => continue,
                false => vec!["", "+", "-", "*", "/", "%", "<<", "..", "=", "==", "&mut", "?", "."],
            };
            words[at] = random.choice(options).unwrap().to_owned();
        }
        match evaluate(&words.join(" ")) {
            Ok(_) => sound += 1,
            Err(_) => refused += 1,
        }
    }
    assert!(sound > 0 && refused > 0, "{sound} sound, {refused} refused");
}

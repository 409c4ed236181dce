//! WGSL has no imports, so a shader is given the declarations that it names, and those that they name.
//!
//! In a file of `wgsl/`, blank lines separate the declarations, and none has one inside.

use std::collections::{BTreeSet, HashMap};

use naga::valid::{Capabilities, ValidationFlags, Validator};
use tensorweld_ir::plan::{Feature, Shader};

pub const COMMON: [&str; 4] = [
    include_str!("wgsl/integers.wgsl"),
    include_str!("wgsl/floats.wgsl"),
    include_str!("wgsl/elements.wgsl"),
    include_str!("wgsl/team.wgsl"),
];
/// How a shader starts and its threads meet, without subgroups and with them.
pub const WORKGROUP: &str = include_str!("wgsl/workgroup.wgsl");
pub const SUBGROUPS: &str = include_str!("wgsl/subgroups.wgsl");

/// What the runtime adds to every shader, in a form that suits the adapter: the bound of a loop that need not
/// be unrolled, a model's multiply-add, and what a thread does last.
const ENDING: &str = "
fn rolled(count: i32) -> i32 { return count; }
fn fused(a: f32, b: f32, c: f32) -> f32 { return fma(a, b, c); }
fn finished() {}";

/// The declarations that `main` needs.
pub struct Linked<'t> {
    pub text: String,
    /// Every word that they have.
    pub names: BTreeSet<&'t str>,
}

/// Of two declarations with one name, the later is taken.
pub fn link<'t>(files: impl IntoIterator<Item = &'t str>) -> Linked<'t> {
    let all = files.into_iter().flat_map(|file| file.split("\n\n")).map(without_comment);
    let declarations: HashMap<&str, &str> =
        all.filter_map(|own| Some((declared_name(own)?, own))).collect();
    let mut linked = Linked { text: String::new(), names: BTreeSet::from(["main"]) };
    let mut pending = vec!["main"];
    while let Some(name) = pending.pop() {
        for line in declarations.get(name).into_iter().flat_map(|own| own.lines()) {
            if !line.trim_start().starts_with("//") {
                linked.text.extend([line, "\n"]);
                pending.extend(words(line).filter(|word| linked.names.insert(word)));
            }
        }
    }
    linked
}

fn without_comment(mut declaration: &str) -> &str {
    while declaration.starts_with("//") {
        declaration = declaration.split_once('\n').map_or("", |(_, rest)| rest);
    }
    declaration
}

fn declared_name(declaration: &str) -> Option<&str> {
    let is_keyword = |word: &&str| ["alias", "const", "fn", "struct", "var"].contains(word);
    let mut rest = words(declaration).skip_while(|word| !is_keyword(word));
    match rest.next()? {
        "var" => words(declaration.split_once('>')?.1).next(),
        _ => rest.next(),
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// Has naga check each version of the shader, allowing it only the feature that it declares.
pub fn validate(shader: &Shader) -> Result<(), String> {
    let better = shader.better.iter().map(|(feature, source)| match feature {
        Feature::Subgroups => (Capabilities::SUBGROUP, source),
        Feature::F16 => (Capabilities::SHADER_FLOAT16, source),
    });
    better.chain([(Capabilities::empty(), &shader.source)]).try_for_each(|(allowed, source)| {
        let source = &format!("{source}{ENDING}");
        let module = naga::front::wgsl::parse_str(source).map_err(|e| e.emit_to_string(source))?;
        let validated = Validator::new(ValidationFlags::all(), allowed).validate(&module);
        validated.map(drop).map_err(|error| error.emit_to_string(source))
    })
}

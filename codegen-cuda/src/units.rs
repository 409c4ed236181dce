//! Writes the functions that launches run, and gathers them into translation units.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::hopper;
use crate::piece::{Family, Piece};
use crate::table::Choice;
use crate::tier::Tier;

/// Units compile side by side, and each pays for parsing its skeletons.
const PIECES_PER_UNIT: usize = 6;

/// A kernel, and which of its pieces.
pub type PieceId = (usize, usize);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Function {
    /// Each piece, and how many times it is called.
    pub parts: Vec<(PieceId, usize)>,
    /// It runs beside the launch before it, and waits for that only at its end.
    pub overlaps: bool,
    /// It lets the next launch start without waiting first, which one that overlaps cannot allow.
    pub releases_at_once: bool,
}

#[derive(Default)]
struct Unit {
    pieces: BTreeSet<PieceId>,
    functions: String,
}

pub struct Units<'a> {
    pieces: &'a [Vec<Piece>],
    tier: Tier,
    units: Vec<(Family, Unit)>,
    /// Each function's unit and name.
    functions: HashMap<Function, (usize, String)>,
}

impl<'a> Units<'a> {
    pub fn new(pieces: &'a [Vec<Piece>], tier: Tier) -> Units<'a> {
        Units { pieces, tier, units: Vec::new(), functions: HashMap::new() }
    }

    fn piece(&self, (kernel, step): PieceId) -> &'a Piece {
        &self.pieces[kernel][step]
    }

    /// The function's unit and name.
    pub fn function(&mut self, function: Function) -> (usize, String) {
        if let Some(known) = self.functions.get(&function) {
            return known.clone();
        }
        let main = self.piece(function.parts[function.parts.len() - 1].0);
        if main.family == Family::Foreign {
            let is_it = |(_, unit): &(Family, Unit)| unit.functions == main.members;
            let number = self.units.iter().position(is_it).unwrap_or(self.units.len());
            let unit =
                || (main.family, Unit { functions: main.members.clone(), ..Unit::default() });
            self.units.extend((number == self.units.len()).then(unit));
            return (number, main.name.clone());
        }
        let others = if function.parts.len() > 1 { "_and_more" } else { "" };
        let name = format!("{}{others}_{}", main.name, self.functions.len());
        let has_room = |(family, unit): &(Family, Unit)| {
            *family == main.family && unit.pieces.len() < PIECES_PER_UNIT
        };
        let number = self.units.iter().position(has_room).unwrap_or_else(|| {
            self.units.push((main.family, Unit::default()));
            self.units.len() - 1
        });
        let source = self.source(&function, &name);
        let unit = &mut self.units[number].1;
        unit.pieces.extend(function.parts.iter().map(|&(piece, _)| piece));
        unit.functions += &source;
        self.functions.insert(function, (number, name.clone()));
        (number, name)
    }

    fn source(&self, function: &Function, name: &str) -> String {
        let pieces = || function.parts.iter().map(|&(id, _)| self.piece(id));
        let threads = pieces().map(|piece| piece.geometry.threads).max().unwrap_or(0);
        let resident = pieces().map(|piece| piece.geometry.resident).min().unwrap_or(1);
        let (mut fields, mut lines) = (String::new(), Vec::new());
        let is_hopper = self.tier == Tier::Sm90a;
        let mut begin = String::new();
        if is_hopper && !function.overlaps {
            begin += " ptx::await_predecessor();";
        }
        if is_hopper && (function.releases_at_once || function.overlaps) {
            lines.push("ptx::release_successor();".into());
        } else if is_hopper {
            begin += " ptx::release_successor();";
        }
        lines.push(format!("const auto begin = [] {{{begin} }};"));
        lines.push("int block = blockIdx.x;".into());
        let calls = function.parts.iter().enumerate().map(|(number, &(id, _))| {
            fields +=
                &format!(" {} part{number}[{}];", self.type_name(id), function.parts[number].1);
            format!("run_part(args.part{number}, block, begin)")
        });
        lines.push(format!("{};", calls.collect::<Vec<_>>().join(" || ")));
        if function.overlaps {
            lines.push("if (blockIdx.x == gridDim.x - 1) ptx::await_predecessor();".into());
        }
        format!(
            "\nstruct {name}_args {{{fields} }};\n\
             extern \"C\" __global__ void __launch_bounds__({threads}, {resident}) \
             {name}(const __grid_constant__ {name}_args args) {{\n  {}\n}}\n",
            lines.join("\n  ")
        )
    }

    fn type_name(&self, id: PieceId) -> String {
        let step = if id.1 > 0 { format!("_{}", id.1) } else { String::new() };
        format!("{}_piece{}{step}", self.piece(id).name, id.0)
    }

    /// Each function that does one product on the sm_90a kernel, with that choice.
    pub fn choices(&self) -> BTreeMap<String, Choice> {
        let choice = |(function, (_, name)): (&Function, &(usize, String))| {
            Some((
                name.clone(),
                self.piece(function.parts[0].0)
                    .choice
                    .filter(|_| matches!(function.parts[..], [(_, 1)]))?,
            ))
        };
        self.functions.iter().filter_map(choice).collect()
    }

    pub fn into_sources(self) -> Vec<String> {
        let source = |(family, unit): &(Family, Unit)| {
            let mut text = skeletons(*family).join("\n");
            text += &hopper::wrappers(
                unit.pieces.iter().flat_map(|&id| self.piece(id).products.clone()),
            );
            for &id in &unit.pieces {
                let (name, members) = (self.type_name(id), &self.piece(id).members);
                text += &format!("\nstruct {name} {{\n  using Self = {name};\n{members}}};\n");
            }
            text + &unit.functions
        };
        self.units.iter().map(source).collect()
    }
}

fn skeletons(family: Family) -> Vec<&'static str> {
    macro_rules! files {
        ($($name:literal),*) => {
            vec![
                include_str!("kernels/ptx.cuh"),
                include_str!("kernels/element.cuh"),
                include_str!("kernels/launch.cuh"),
                $(include_str!(concat!("kernels/", $name, ".cuh"))),*
            ]
        };
    }
    match family {
        Family::Foreign => Vec::new(),
        Family::Light => files!("row"),
        Family::Matmul => {
            files!("tile", "matmul", "short_product", "scatter", "sort", "sparse", "narrow_scatter")
        }
        Family::Quantised => files!("tile", "quantised_product"),
        Family::HopperMatmul => {
            files!("tile", "hopper", "epilogue_hopper", "floats_hopper", "matmul_hopper")
        }
        Family::Attention => files!(
            "tile",
            "attention_tile",
            "attention_scores",
            "attention_task",
            "attention_feed",
            "attention",
            "attention_step"
        ),
        Family::Chunked => files!("attention_tile", "chunk_tile", "chunk_walk", "chunk_keys"),
        Family::HopperChunked => {
            files!("tile", "hopper", "attention_tile", "chunk_tile", "chunk_walk", "chunk_keys")
        }
        Family::HopperAttention => {
            files!(
                "tile",
                "hopper",
                "attention_tile",
                "attention_scores",
                "attention_task",
                "attention_feed_hopper",
                "attention",
                "attention_step"
            )
        }
    }
}

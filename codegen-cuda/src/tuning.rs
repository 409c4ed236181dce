//! Choices that a tuner or a sweep may make in place of the generator.

use std::collections::BTreeMap;

use tensorweld_ir::rewrite::Rules;

use crate::table::Table;
use crate::tile::HopperTile;

#[derive(Clone, Debug, Default)]
pub struct Tuning {
    /// The tile of every product that the sm_90a kernel can do.
    pub tile: Option<HopperTile>,
    /// Into how many parts every product is split.
    pub splits: Option<i64>,
    /// What was measured for this model. It comes before the built-in table.
    pub table: Table,
    /// The groups of rewrite rules to leave out.
    pub without: Vec<Rules>,
    /// Other constants, by the names under which the generator asks for them.
    pub constants: BTreeMap<String, i64>,
}

impl Tuning {
    /// The groups of rewrite rules to use.
    pub fn rules(&self) -> Vec<Rules> {
        Rules::ALL.into_iter().filter(|rules| !self.without.contains(rules)).collect()
    }

    pub(crate) fn constant(&self, name: &str, default: i64) -> i64 {
        self.constants.get(name).copied().unwrap_or(default)
    }
}

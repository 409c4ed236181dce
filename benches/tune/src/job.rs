//! A line of the sweep: a subject, then `name=value` settings. `use` gives a line of the table,
//! with commas for its spaces, and `without` a group of rewrite rules to leave out.
//! `processors` plans for a GPU with that many.

use std::collections::BTreeMap;

use tensorweld_codegen_cuda::{Choice, HopperTile, Table, Tier, Tuning};
use tensorweld_ir::rewrite::Rules;

use crate::Result;

#[derive(Clone)]
pub struct Job {
    pub line: String,
    pub subject: String,
    /// Its constants also hold the subject's sizes.
    pub tuning: Tuning,
}

impl Job {
    pub fn parse(line: &str) -> Result<Job> {
        let mut words = line.split_whitespace();
        let subject = words.next().unwrap_or_default().to_owned();
        let (mut tile, mut table, mut constants) = (None, Table::default(), BTreeMap::new());
        let mut without = Vec::new();
        for word in words {
            let misfit = || format!("`{word}` in `{line}` is not a setting");
            let (name, value) = word.split_once('=').ok_or_else(misfit)?;
            if name == "tile" {
                tile = Some(
                    HopperTile::all()
                        .into_iter()
                        .find(|known| known.to_string() == value)
                        .ok_or_else(misfit)?,
                );
            } else if name == "use" {
                table.choices.push(Choice::parse(&value.replace(',', " "))?);
            } else if name == "processors" {
                let count = value.parse().map_err(|_| misfit())?;
                table.processors.extend(Tier::ALL.map(|tier| (tier, count)));
            } else if name == "without" {
                let is_named = |rules: &Rules| format!("{rules:?}").eq_ignore_ascii_case(value);
                without.push(Rules::ALL.into_iter().find(is_named).ok_or_else(misfit)?);
            } else {
                constants.insert(name.to_owned(), value.parse().map_err(|_| misfit())?);
            }
        }
        let splits = constants.remove("splits");
        Ok(Job {
            line: line.to_owned(),
            subject,
            tuning: Tuning { tile, splits, table, without, constants },
        })
    }

    pub fn get(&self, name: &str, default: i64) -> i64 {
        self.tuning.constants.get(name).copied().unwrap_or(default)
    }

    /// With `nvrtc=0`, a dry run leaves only the sources.
    pub fn compiles(&self) -> bool {
        self.get("nvrtc", 1) == 1
    }

    pub fn tier(&self) -> Tier {
        if self.get("portable", 0) == 1 { Tier::Portable } else { Tier::Sm90a }
    }
}

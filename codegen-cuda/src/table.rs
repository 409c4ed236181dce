//! The tiles that a sweep found fastest on an H100. Other shapes go by the model in `tiles`.

use std::fmt;
use std::sync::LazyLock;

use crate::tile::HopperTile;

/// What a choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// The batch, m, n and k.
    pub sizes: [i64; 4],
    pub k_major: [bool; 2],
    pub epilogue: &'static str,
}

/// Displays as a line of `table.txt`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub key: Key,
    pub splits: i64,
    pub tile: HopperTile,
}

fn lines() -> impl Iterator<Item = &'static str> {
    include_str!("table.txt").lines().filter(|line| !line.starts_with('#'))
}

pub fn find(wanted: impl Fn(&Choice) -> bool) -> Option<Choice> {
    static TABLE: LazyLock<Vec<Choice>> =
        LazyLock::new(|| lines().filter_map(Choice::parse).collect());
    TABLE.iter().copied().find(wanted)
}

impl Choice {
    /// Reads a line of the table.
    pub fn parse(line: &'static str) -> Option<Choice> {
        let [sizes, axes, epilogue, splits, tile] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let sizes: Vec<i64> =
            sizes.split('x').map(|size| size.parse().ok()).collect::<Option<_>>()?;
        let k_major = [axes.starts_with('k'), axes.ends_with('k')];
        let tile = HopperTile::all().into_iter().find(|known| known.to_string() == tile)?;
        Some(Choice {
            key: Key { sizes: sizes.try_into().ok()?, k_major, epilogue },
            splits: splits.parse().ok()?,
            tile,
        })
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Key { sizes, k_major: [a, b], epilogue } = self.key;
        let sizes = sizes.map(|size| size.to_string()).join("x");
        let axes = [if a { 'k' } else { 'm' }, if b { 'k' } else { 'n' }];
        write!(
            f,
            "{sizes:<22} {}{} {epilogue:<5} {:>2} {}",
            axes[0], axes[1], self.splits, self.tile
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_names_a_tile_and_reads_back() {
        for line in lines() {
            assert_eq!(Choice::parse(line).map(|choice| choice.to_string()).as_deref(), Some(line));
        }
    }
}

//! Choices of tile that were measured, and the text that holds them.
//!
//! `table.txt` has those for the benchmarks on an H100. A model's own tuning file has the same format.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use tensorweld_ir::DType;
use tensorweld_ir::kernel::Product;

use crate::tier::Tier;
use crate::tile::{Epilogue, Tile};

const VERSION: &str = "1";
const PRECISIONS: [&str; 3] = ["half", "tf32", "f32"];
/// Far more multiprocessors than any GPU has.
pub const MOST_PROCESSORS: i64 = 4096;

/// What a choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub tier: Tier,
    pub precision: &'static str,
    /// The batch, m, n and k.
    pub sizes: [i64; 4],
    pub k_major: [bool; 2],
    pub epilogue: &'static str,
}

/// Displays as a line of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub key: Key,
    pub splits: i64,
    pub tile: Tile,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// How many multiprocessors the GPU had that each tier was measured on.
    pub processors: BTreeMap<Tier, i64>,
    /// Of two that apply, the first counts.
    pub choices: Vec<Choice>,
}

pub fn precision(product: &Product) -> &'static str {
    PRECISIONS[if product.dtype != DType::F32 {
        0
    } else if product.tf32 {
        1
    } else {
        2
    }]
}

pub fn built_in() -> &'static Table {
    static TABLE: LazyLock<Table> =
        LazyLock::new(|| Table::parse(include_str!("table.txt")).expect("it is tested"));
    &TABLE
}

impl Table {
    /// An error names the line, and what is wrong with it.
    pub fn parse(text: &str) -> Result<Table, String> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let lines =
            lines.map(|(number, line)| (number, line.split('#').next().unwrap_or("").trim()));
        let (mut lines, mut table) = (lines.filter(|(_, line)| !line.is_empty()), Table::default());
        match lines.next().map(|(_, line)| Vec::from_iter(line.split_whitespace())).as_deref() {
            None | Some(["version", VERSION]) => {}
            Some(["version", other]) => {
                return Err(format!(
                    "it has format version {other}, but this release reads {VERSION}"
                ));
            }
            Some(_) => return Err(format!("it does not begin with `version {VERSION}`")),
        }
        for (number, line) in lines {
            table.add(line).map_err(|why| format!("line {number}: {why}"))?;
        }
        Ok(table)
    }

    fn add(&mut self, line: &str) -> Result<(), String> {
        if let [tier, "processors", count] = Vec::from_iter(line.split_whitespace())[..] {
            self.processors
                .insert(named("tier", tier, Tier::ALL)?, counted(count, MOST_PROCESSORS)?);
        } else {
            self.choices.push(Choice::parse(line)?);
        }
        Ok(())
    }

    /// Takes in what was measured on a GPU. What another kind of GPU left for that tier is dropped.
    pub fn update(&mut self, tier: Tier, processors: i64, choices: &[Choice]) {
        let is_same_gpu = self.processors.insert(tier, processors) == Some(processors);
        self.choices.retain(|old| {
            old.key.tier != tier || (is_same_gpu && choices.iter().all(|new| new.key != old.key))
        });
        self.choices.extend(choices);
        self.choices.sort_by_key(|choice| choice.key);
        self.choices.dedup();
    }
}

/// The one of `known` that displays as `word`.
fn named<T: fmt::Display>(
    what: &str,
    word: &str,
    known: impl IntoIterator<Item = T>,
) -> Result<T, String> {
    known
        .into_iter()
        .find(|own| own.to_string() == word)
        .ok_or_else(|| format!("`{word}` is not a {what}"))
}

fn counted(word: &str, most: i64) -> Result<i64, String> {
    let count = word.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("`{word}` is not a number from 1 to {most}"))
}

impl Choice {
    /// Reads a line of a table.
    pub fn parse(line: &str) -> Result<Choice, String> {
        let [tier, precision, sizes, axes, epilogue, splits, tile] =
            Vec::from_iter(line.split_whitespace())[..]
        else {
            return Err(
                "a product has a tier, a precision, sizes, axes, an epilogue, splits and a tile"
                    .into(),
            );
        };
        let each =
            sizes.split('x').map(|size| counted(size, i64::MAX)).collect::<Result<Vec<_>, _>>()?;
        let axes = named("pair of axes", axes, ["kk", "kn", "mk", "mn"])?;
        let key = Key {
            tier: named("tier", tier, Tier::ALL)?,
            precision: named("precision", precision, PRECISIONS)?,
            sizes: each.try_into().map_err(|_| format!("`{sizes}` is not four sizes"))?,
            k_major: [axes.starts_with('k'), axes.ends_with('k')],
            epilogue: named("class of epilogue", epilogue, Epilogue::CLASSES)?,
        };
        Ok(Choice {
            key,
            splits: counted(splits, MOST_PROCESSORS / 3)?,
            tile: named("tile", tile, Tile::all())?,
        })
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Choice { key: Key { tier, precision, sizes, k_major: [a, b], epilogue }, splits, tile } =
            *self;
        let sizes = sizes.map(|size| size.to_string()).join("x");
        let (a, b) = (if a { 'k' } else { 'm' }, if b { 'k' } else { 'n' });
        write!(f, "{tier} {precision:<4} {sizes:<22} {a}{b} {epilogue:<5} {splits:>2} {tile}")
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "# Tensorweld's measured tiles. For each product: the tier, the precision, batch x m x n x k,"
        )?;
        writeln!(
            f,
            "# the operands' contiguous axes, the class of its epilogue, the splits of k, and the tile."
        )?;
        writeln!(f, "version {VERSION}")?;
        self.processors
            .iter()
            .try_for_each(|(tier, count)| writeln!(f, "{tier} processors {count}"))?;
        self.choices.iter().try_for_each(|choice| writeln!(f, "{choice}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRODUCT: &str = "portable tf32 1x64x256x768 kn busy 2 32x32";

    #[test]
    fn the_built_in_table_reads_back() {
        assert_eq!(built_in().to_string(), include_str!("table.txt"));
    }

    #[test]
    fn a_file_as_an_editor_saves_it_reads_like_a_clean_one() {
        let clean =
            Table::parse(&format!("version 1\nportable processors 36\n{PRODUCT}\n")).unwrap();
        assert_eq!((clean.processors[&Tier::Portable], clean.choices.len()), (36, 1));
        let edited =
            format!("\u{feff}\r\nversion\t1\r\n portable processors 36 # mine\r\n{PRODUCT}");
        assert_eq!(Table::parse(&edited), Ok(clean));
    }

    #[test]
    fn a_mistake_names_its_line_and_its_word() {
        for (right, wrong) in [
            ("portable", "sm_12"),
            ("tf32", "tf"),
            ("1x64x256x768", "64x256"),
            ("kn", "nk"),
            ("busy", "idle"),
            (" 2 ", " 0 "),
            ("32x32", "33x33"),
        ] {
            let error = Table::parse(&format!("version 1\n\n{}", PRODUCT.replace(right, wrong)))
                .unwrap_err();
            assert!(error.starts_with(&format!("line 3: `{}`", wrong.trim())), "{error}");
        }
        assert!(Table::parse("version 2").unwrap_err().contains("version 2"));
        assert!(Table::parse(PRODUCT).unwrap_err().contains("`version 1`"));
    }

    #[test]
    fn an_update_keeps_other_products_unless_the_gpu_is_another() {
        let (mut table, first) = (Table::default(), Choice::parse(PRODUCT).unwrap());
        let other = Choice { key: Key { epilogue: "plain", ..first.key }, ..first };
        let hopper = Choice { key: Key { tier: Tier::Sm90a, ..first.key }, ..first };
        table.update(Tier::Sm90a, 114, &[hopper]);
        table.update(Tier::Portable, 36, &[first, other]);
        table.update(Tier::Portable, 36, &[Choice { splits: 3, ..first }]);
        assert_eq!(table.choices, [Choice { splits: 3, ..first }, other, hopper]);
        table.update(Tier::Portable, 108, &[first]);
        assert_eq!(table.choices, [first, hopper]);
    }
}

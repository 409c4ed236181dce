//! The calls to an entry point that are small enough for kernels of their own.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Name, SizeSpec};

/// Tighter bounds on some of an entry point's run-time sizes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SizeClass {
    /// The sizes that are exactly one.
    pub ones: Vec<Name>,
    /// Sets of other sizes that multiply to at most `rows`, as batch and length do. A size of zero
    /// counts as one, so that it does not free the others.
    pub products: Vec<Vec<Name>>,
    pub rows: i64,
}

impl SizeClass {
    /// Whether a call is in the class, given each of its sizes by name.
    pub fn contains(&self, size: &dyn Fn(&str) -> i64) -> bool {
        self.ones.iter().all(|name| size(name.0) == 1)
            && self.products.iter().all(|names| product(names, size) <= self.rows)
    }

    /// A value for each of `sizes`, as large as the class allows once the earlier ones have theirs.
    pub fn largest_call<'s>(&self, sizes: impl IntoIterator<Item = &'s SizeSpec>) -> Vec<SizeSpec> {
        let mut call: Vec<SizeSpec> = Vec::new();
        for SizeSpec { name, max } in sizes {
            let is_it = |own: &Name| own.0 == name;
            let so_far =
                |name: &str| call.iter().find(|own| own.name == name).map_or(1, |own| own.max);
            let products = self.products.iter().filter(|names| names.iter().any(is_it));
            let room = products.map(|names| self.rows / product(names, &so_far));
            let max = room.chain(self.ones.iter().any(is_it).then_some(1)).fold(*max, i64::min);
            call.push(SizeSpec { name: name.clone(), max });
        }
        call
    }
}

fn product(names: &[Name], size: &dyn Fn(&str) -> i64) -> i64 {
    names.iter().fold(1, |all, name| all.saturating_mul(size(name.0).max(1)))
}

/// As in `B = 1, T <= 128`.
impl fmt::Display for SizeClass {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ones = self.ones.iter().map(|name| format!("{} = 1", name.0));
        let products = self.products.iter().map(|names| {
            let names = Vec::from_iter(names.iter().map(|name| name.0));
            format!("{} <= {}", names.join(" * "), self.rows)
        });
        f.write_str(&Vec::from_iter(ones.chain(products)).join(", "))
    }
}

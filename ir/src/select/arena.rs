//! Packs temporaries into one arena, sharing space between those that are never live together.
//!
//! Buffers whose sizes are constant multiples of one expression are packed as integers, so the
//! arena grows and shrinks with the run-time sizes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::Expr;
use crate::bufferize::Tasks;
use crate::expr::gcd;
use crate::plan::ALIGNMENT;

struct Tenant {
    buffer: usize,
    size: i64,
    waves: RangeInclusive<usize>,
}

/// Each temporary that is used, with its bytes, its first wave and its last.
fn lifetimes(
    tasks: &Tasks,
    waves: &[Vec<usize>],
) -> impl Iterator<Item = (usize, Expr, (usize, usize))> {
    let mut lives: BTreeMap<usize, (usize, usize)> = BTreeMap::new();
    for (number, wave) in waves.iter().enumerate() {
        for &(buffer, _) in wave.iter().flat_map(|&task| &tasks.tasks[task].buffers) {
            lives.entry(buffer).or_insert((number, number)).1 = number;
        }
    }
    let temporaries = lives.into_iter().filter(|&(buffer, _)| tasks.buffers[buffer].is_temporary());
    temporaries.map(|(buffer, life)| (buffer, tasks.buffers[buffer].bytes, life))
}

/// The bytes of the temporaries that are alive during each wave.
pub(super) fn live_bytes(tasks: &Tasks, waves: &[Vec<usize>]) -> Vec<Expr> {
    let mut changes = vec![Expr::ZERO; waves.len() + 1];
    for (_, bytes, (first, last)) in lifetimes(tasks, waves) {
        changes[first] = changes[first] + bytes;
        changes[last + 1] = changes[last + 1] - bytes;
    }
    let total = |sum: &mut Expr, change: Expr| {
        *sum = *sum + change;
        Some(*sum)
    };
    changes.into_iter().scan(Expr::ZERO, total).take(waves.len()).collect()
}

/// Each buffer's offset, and the arena's size, in bytes.
pub(super) fn pack(tasks: &Tasks, waves: &[Vec<usize>]) -> (Vec<Expr>, Expr) {
    pack_by_lifetime(tasks.buffers.len(), lifetimes(tasks, waves))
}

/// The same for `count` buffers, of which those in use have their bytes, a first time and a last.
pub(crate) fn pack_by_lifetime(
    count: usize,
    lifetimes: impl Iterator<Item = (usize, Expr, (usize, usize))>,
) -> (Vec<Expr>, Expr) {
    let mut classes: BTreeMap<Expr, Vec<Tenant>> = BTreeMap::new();
    for (buffer, bytes, (first, last)) in lifetimes {
        let size = bytes.terms().iter().fold(0, |common, term| gcd(common, term.coefficient));
        let (unit, size) = match bytes.as_const() {
            Some(bytes) => (Expr::ONE, (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT),
            None => (bytes / size, size),
        };
        classes.entry(unit).or_default().push(Tenant { buffer, size, waves: first..=last });
    }

    let (mut offsets, mut end) = (vec![Expr::ZERO; count], Expr::ZERO);
    for (unit, mut tenants) in classes {
        let common = tenants.iter().fold(0, |common, tenant| gcd(common, tenant.size)).max(1);
        let step = (unit * common).div_ceil(ALIGNMENT) * ALIGNMENT;
        tenants.sort_by_key(|tenant| Reverse((tenant.size, tenant.waves.clone().count())));
        // In order of offset.
        let mut placed: Vec<(i64, &Tenant)> = Vec::new();
        for tenant in &tenants {
            let overlaps = |other: &Tenant| {
                other.waves.start() <= tenant.waves.end()
                    && tenant.waves.start() <= other.waves.end()
            };
            let mut at = 0;
            for (start, other) in placed.iter().filter(|(_, other)| overlaps(other)) {
                if at + tenant.size > *start {
                    at = at.max(start + other.size);
                }
            }
            placed.insert(placed.partition_point(|&(start, _)| start <= at), (at, tenant));
            offsets[tenant.buffer] = end + step * (at / common);
        }
        let top = placed.iter().map(|(start, tenant)| start + tenant.size).max().unwrap_or(0);
        end = end + step * (top / common);
    }
    (offsets, end)
}

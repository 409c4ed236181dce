//! The weights of a product in a loop's body are packed once for all turns.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::gemm::{PAIR, PANEL, pack};
use super::matmul::Matmul;
use super::matrix::{Stored, sized};
use super::matvec::FEW;
use super::{Call, DType, ceil_div, piece};

/// Larger weights come from memory in every turn, however they lie.
const MOST_KEPT: i64 = 1 << 23;

/// One run of a step that is repeated.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Turn<'a> {
    pub number: i64,
    pub count: i64,
    /// It holds whatever the step's earlier turns in this call left there.
    pub room: &'a Mutex<Vec<f32>>,
}

/// A right operand that the first turn packed for all.
pub(super) struct Kept<'a> {
    /// A row for each panel.
    pub panels: Stored,
    _room: MutexGuard<'a, Vec<f32>>,
}

impl<'a> Kept<'a> {
    /// # Safety
    /// See the [module](super).
    pub unsafe fn of(call: &Call<'a>, product: &Matmul) -> Option<Kept<'a>> {
        let &Matmul { m, n, k, ref b, .. } = product;
        // A few rows could have read the weights where they lie.
        let fewest_turns = if m > FEW { 2 } else { 32 };
        let pays = |turn: &Turn| {
            turn.count >= fewest_turns && m > 1 && n > FEW && (1..=MOST_KEPT).contains(&(n * k))
        };
        let is_weight = product.is_invariant && b.operand.dtype == DType::F32;
        let turn = call.turn.filter(|turn| is_weight && pays(turn))?;
        let mut room = turn.room.lock().unwrap_or_else(PoisonError::into_inner);
        let (pairs, each) = (ceil_div(n, PAIR as i64), k as usize * PAIR);
        let start = sized(&mut room, pairs as usize * each).as_mut_ptr();
        if turn.number == 0 {
            let address = start.expose_provenance();
            call.for_each(pairs, n * k, &|pair| {
                let start = std::ptr::with_exposed_provenance_mut::<f32>(address);
                // SAFETY: the columns are the operand's, and no other task has their part of the room.
                unsafe {
                    let block =
                        b.of(call, 0).block(0..k, piece(pair, PAIR as i64, n), &mut Vec::new());
                    pack(call.isa, block, start.add(pair as usize * each));
                }
            });
        }
        Some(Kept { panels: Stored::floats(start, [k * PANEL as i64, 1]), _room: room })
    }
}

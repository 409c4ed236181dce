//! The geometry of sliding windows, which the graph and the kernels share.

use std::fmt;

use serde::Serialize;

use crate::Expr;

/// Tap `t` of window `w` covers input `w * stride + t * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct WindowAxis {
    pub inputs: Expr,
    pub windows: Expr,
    pub taps: i64,
    pub stride: i64,
    pub dilation: i64,
    pub padding: i64,
}

/// Which positions a tensor `[batch, positions.., channels]` has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Domain {
    Inputs,
    Windows,
    /// Its batch is one, as a filter's is.
    Taps,
}

/// How the terms that fall on one element of the result are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum WindowReduction {
    /// An operand is zero at a position that it does not have.
    Sum,
    /// The largest of a window's terms, and as an i32 the number of the first tap that has it. NaN
    /// counts as largest, and taps in the padding do not count.
    ArgMax,
}

impl WindowAxis {
    pub fn length(&self, domain: Domain) -> Expr {
        match domain {
            Domain::Inputs => self.inputs,
            Domain::Windows => self.windows,
            Domain::Taps => self.taps.into(),
        }
    }
}

impl fmt::Display for WindowAxis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let WindowAxis { taps, stride, dilation, padding, .. } = self;
        write!(f, "taps={taps} stride={stride} dilation={dilation} padding={padding}")
    }
}

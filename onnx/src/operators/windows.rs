//! The geometry that convolutions and pools share.

use tensorweld_ir::{Expr, Tensor};

use crate::Result;
use crate::call::Call;

/// How a window moves along one spatial axis.
#[derive(Clone, Copy)]
pub struct Window {
    /// The tensor's axis, and its size.
    pub axis: i64,
    pub length: Expr,
    pub taps: i64,
    pub stride: i64,
    pub dilation: i64,
    pub before: Expr,
    pub after: Expr,
}

impl Window {
    /// A window of `taps` for each of the axes after the second, with the padding that `pads` gives.
    pub fn each(call: &Call, shape: &[Expr], taps: &[i64]) -> Result<Vec<Window>> {
        let count = taps.len();
        if count == 0
            || shape.len() != count + 2
            || taps.iter().any(|taps| !(1..1 << 20).contains(taps))
        {
            refuse!("a window of {taps:?} does not suit an input of {shape:?}");
        }
        let (strides, dilations) =
            (call.settings("strides", count, 1)?, call.settings("dilations", count, 1)?);
        let pads = call.settings("pads", 2 * count, 0)?;
        let window = |at: usize| Window {
            axis: at as i64 + 2,
            length: shape[at + 2],
            taps: taps[at],
            stride: strides[at],
            dilation: dilations[at],
            before: pads[at].into(),
            after: pads[at + count].into(),
        };
        Ok((0..count).map(window).collect())
    }

    /// The same, with the padding that `auto_pad` asks for.
    pub fn sliding(call: &Call, shape: &[Expr], taps: &[i64]) -> Result<Vec<Window>> {
        let pad = |window: Window| {
            let reach = (window.length.div_ceil(window.stride) - 1) * window.stride + window.span();
            let total = (reach - window.length).greatest(Expr::ZERO);
            match call.text("auto_pad", "NOTSET") {
                "NOTSET" | "VALID" => Ok(window),
                "SAME_UPPER" => Ok(window.sharing(total, true)),
                "SAME_LOWER" => Ok(window.sharing(total, false)),
                other => refuse!("the padding `{other}` is not supported"),
            }
        };
        Window::each(call, shape, taps)?.into_iter().map(pad).collect()
    }

    /// With `total` padding, of which an odd one goes after the input or before it.
    pub fn sharing(self, total: Expr, is_odd_after: bool) -> Window {
        let before = if is_odd_after { total / 2 } else { total - total / 2 };
        Window { before, after: total - before, ..self }
    }

    /// From its first tap to its last.
    pub fn span(self) -> i64 {
        self.dilation * (self.taps - 1) + 1
    }

    /// The padding, if it is one fixed number for both ends.
    pub fn even_padding(self) -> Option<i64> {
        self.before.as_const().filter(|_| self.before == self.after)
    }

    pub fn pad(self, x: Tensor, value: f64) -> Tensor {
        x.pad(self.axis, self.before, self.after, value)
    }
}

/// One setting of each window.
pub fn each(windows: &[Window], setting: impl Fn(Window) -> i64) -> Vec<i64> {
    windows.iter().copied().map(setting).collect()
}

//! `Resize`, an axis at a time, from tables of the elements that each result blends.

use tensorweld_ir::{DType, Dim, Expr, Tensor};

use crate::Result;
use crate::call::{Call, fixed};
use crate::value::{along, shape_of};

/// The most entries of an axis's tables, which are part of the program.
const MOST_ENTRIES: f64 = (1 << 18) as f64;

operators! { |call|
    Resize | Upsample("antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside
        extrapolation_value keep_aspect_ratio_policy mode nearest_mode") => resize(call)?;
}

/// What happens to one axis.
#[derive(Clone, Copy)]
struct Stretch {
    axis: usize,
    from: Expr,
    to: Expr,
    /// If the node gives one, or has sizes scaled alike.
    scale: Option<f64>,
    /// The part of the axis that `tf_crop_and_resize` takes, as fractions.
    region: [f64; 2],
}

struct Method<'a> {
    call: &'a Call<'a>,
    mode: &'a str,
    coordinates: &'a str,
    rounding: &'a str,
}

fn resize(call: &Call) -> Result<Tensor> {
    let (x, is_early) = (call.tensor(0)?, call.scope.opset < 11);
    let method = Method {
        call,
        mode: call.text("mode", "nearest"),
        coordinates: call.text(
            "coordinate_transformation_mode",
            if is_early { "asymmetric" } else { "half_pixel" },
        ),
        rounding: call.text("nearest_mode", if is_early { "floor" } else { "round_prefer_floor" }),
    };
    let stretches = stretches(call, &shape_of(x), if is_early { 1 } else { 2 })?;
    if is_early && stretches.iter().any(|own| own.scale < Some(1.0)) {
        refuse!("shrinking is not supported before opset 11");
    }
    let (mut result, mut outside) = (x, Vec::new());
    for stretch in stretches {
        let is_ratio = stretch.scale.is_none_or(|scale| {
            stretch
                .from
                .as_const()
                .map_or(scale.fract() == 0.0, |from| (from as f64 * scale).fract() == 0.0)
        });
        if stretch.from == stretch.to && is_ratio && stretch.region == [0.0, 1.0] {
            continue;
        }
        if method.coordinates == "align_corners" && !is_ratio {
            refuse!("runtimes disagree on `align_corners` with a scale that gives no whole size");
        }
        result = match method.as_in_pytorch(result, stretch).filter(|_| is_ratio) {
            Some(resized) => resized,
            None => method.by_tables(result, stretch, &mut outside)?,
        };
    }
    let fill = call.float("extrapolation_value", 0.0);
    let result = outside.into_iter().fold(result, |result, mask| result.masked_fill(mask, fill));
    if !x.dtype().is_float() && method.mode != "nearest" {
        refuse!("interpolating {} is not supported", x.dtype());
    }
    Ok(result.to_dtype(x.dtype()))
}

/// `scales` is the number of that input.
fn stretches(call: &Call, shape: &[Expr], scales: usize) -> Result<Vec<Stretch>> {
    let axes = call.axes_from(usize::MAX, shape.len())?.unwrap_or((0..shape.len()).collect());
    let is_cropped = call.text("coordinate_transformation_mode", "") == "tf_crop_and_resize";
    let region = if is_cropped {
        call.floats(1)?
    } else {
        [vec![0.0; axes.len()], vec![1.0; axes.len()]].concat()
    };
    let sizes = if call.has(3) { call.sizes(3)? } else { Vec::new() };
    let scales = if sizes.is_empty() { call.floats(scales)? } else { Vec::new() };
    if sizes.len() + scales.len() != axes.len() || region.len() != 2 * axes.len() {
        refuse!("it needs a size or a scale for each of {} axes", axes.len());
    }
    let ratios = axes
        .iter()
        .zip(&sizes)
        .map(|(&axis, &size)| Ok(fixed(size)? as f64 / fixed(shape[axis])? as f64));
    let common = |choose: fn(f64, f64) -> f64| {
        Ok::<_, String>(ratios.collect::<Result<Vec<_>>>()?.into_iter().reduce(choose))
    };
    let common = match call.text("keep_aspect_ratio_policy", "stretch") {
        "stretch" => None,
        "not_larger" => common(f64::min)?,
        "not_smaller" => common(f64::max)?,
        other => refuse!("the policy `{other}` is not supported"),
    };
    let stretch = |(at, &axis): (usize, &usize)| {
        let (from, scale) = (shape[axis], scales.get(at).copied().or(common));
        let to = match scale {
            None => sizes[at],
            Some(scale) if !(scale > 0.0 && scale.is_finite()) => {
                refuse!("a scale cannot be {scale}")
            }
            Some(_) if is_cropped && common.is_none() => {
                refuse!("cropping needs sizes, not scales")
            }
            Some(scale) if scale.fract() == 0.0 => from * scale as i64,
            Some(scale) if common.is_some() => {
                ((fixed(from)? as f64 * scale).round() as i64).into()
            }
            Some(scale) => ((fixed(from)? as f32 * scale as f32) as i64).into(),
        };
        Ok(Stretch { axis, from, to, scale, region: [region[at], region[at + axes.len()]] })
    };
    axes.iter().enumerate().map(stretch).collect()
}

impl Method<'_> {
    /// What `Tensor` has methods for. Those take run-time sizes, and have faster gradients.
    fn as_in_pytorch(&self, x: Tensor, Stretch { axis, to, .. }: Stretch) -> Option<Tensor> {
        // The methods take the last two axes. The first of those keeps its size here.
        let rank = x.rank() as i64;
        let (axis, neighbour) = (axis as i64, (axis as i64 == rank - 2).then_some(rank - 1));
        let size = match neighbour {
            Some(last) => (to.into(), x.size(last)),
            None if axis == rank - 1 && rank > 1 => (x.size(-2), Dim::from(to)),
            None => return None,
        };
        match (self.mode, self.coordinates) {
            _ if self.call.flag("antialias", false) => None,
            ("nearest", "asymmetric") if self.rounding == "floor" => {
                Some(x.upsample_nearest2d(size))
            }
            ("linear", "half_pixel") => Some(x.upsample_bilinear2d(size, false)),
            ("linear", "pytorch_half_pixel") if to != Expr::ONE => {
                Some(x.upsample_bilinear2d(size, false))
            }
            ("linear", "align_corners") => Some(x.upsample_bilinear2d(size, true)),
            _ => None,
        }
    }

    /// Adds a mask of the results that lie outside the input, if some may.
    fn by_tables(&self, x: Tensor, stretch: Stretch, outside: &mut Vec<Tensor>) -> Result<Tensor> {
        let (axis, rank, from, to) =
            (stretch.axis, x.rank(), fixed(stretch.from)?, fixed(stretch.to)?);
        let scale = stretch.scale.unwrap_or(to as f64 / from as f64);
        // Against aliasing, the filter is widened by as much as the axis shrinks.
        let shrink = if self.call.flag("antialias", false) { scale.min(1.0) } else { 1.0 };
        let reach = (if self.mode == "cubic" { 2.0 } else { 1.0 } / shrink).ceil();
        if from < 1 || to < 1 || to as f64 * 2.0 * reach > MOST_ENTRIES || reach > 64.0 {
            refuse!("resizing an axis from {from} to {to} in this way is not supported");
        }
        let places =
            (0..to).map(|at| self.place(at as f64, stretch, [from, to].map(|n| n as f64), scale));
        let places = places.collect::<Result<Vec<_>>>()?;
        if self.coordinates == "tf_crop_and_resize" {
            let flags =
                places.iter().map(|&place| i64::from(!(0.0..=(from - 1) as f64).contains(&place)));
            outside.push(along(Tensor::from_values(flags).to_dtype(DType::Bool), axis, rank));
        }
        let take = |sources: Vec<f64>| {
            let clamped = sources.into_iter().map(|source| (source as i64).clamp(0, from - 1));
            x.index_select(axis as i64, Tensor::from_values(clamped))
        };
        if self.mode == "nearest" {
            return Ok(take(
                places.iter().map(|&place| self.nearest(place)).collect::<Result<_>>()?,
            ));
        }
        let offsets = Vec::from_iter((1 - reach as i64..=reach as i64).map(|offset| offset as f64));
        let weights = |&place: &f64| {
            let weight = |offset: &f64| {
                let source = place.floor() + offset;
                let is_excluded = self.call.flag("exclude_outside", false)
                    && !(0.0..from as f64).contains(&source);
                if is_excluded { Ok(0.0) } else { self.filter((source - place).abs() * shrink) }
            };
            let weights = offsets.iter().map(weight).collect::<Result<Vec<_>>>()?;
            let total: f64 = weights.iter().sum();
            Ok(Vec::from_iter(weights.into_iter().map(|weight| weight / total)))
        };
        let weights = places.iter().map(weights).collect::<Result<Vec<_>>>()?;
        let terms = offsets.iter().enumerate().map(|(tap, offset)| {
            let factors =
                along(Tensor::from_values(weights.iter().map(|own| own[tap])), axis, rank);
            take(places.iter().map(|place| place.floor() + offset).collect()) * factors
        });
        Ok(terms.sum())
    }

    /// Where a result lies in the input.
    fn place(&self, at: f64, stretch: Stretch, [from, to]: [f64; 2], scale: f64) -> Result<f64> {
        let (centred, [start, end]) = ((at + 0.5) / scale - 0.5, stretch.region);
        Ok(match self.coordinates {
            "align_corners" | "pytorch_half_pixel" if to == 1.0 => 0.0,
            "half_pixel" | "pytorch_half_pixel" => centred,
            "half_pixel_symmetric" => centred + from / 2.0 * (1.0 - to / (from * scale)),
            "align_corners" => at * (from - 1.0) / (to - 1.0),
            "asymmetric" => at / scale,
            "tf_crop_and_resize" if to == 1.0 => (start + end) / 2.0 * (from - 1.0),
            "tf_crop_and_resize" => {
                at * (end - start) * (from - 1.0) / (to - 1.0) + start * (from - 1.0)
            }
            other => refuse!("the coordinate transformation `{other}` is not supported"),
        })
    }

    fn nearest(&self, place: f64) -> Result<f64> {
        // Runtimes compute places in f32, where a tie stays a tie.
        let place = f64::from(place as f32);
        Ok(match self.rounding {
            "round_prefer_floor" => (place - 0.5).ceil(),
            "round_prefer_ceil" => (place + 0.5).floor(),
            "floor" => place.floor(),
            "ceil" => place.ceil(),
            other => refuse!("the rounding `{other}` is not supported"),
        })
    }

    /// The weight of an element at this distance.
    fn filter(&self, distance: f64) -> Result<f64> {
        let a = self.call.float("cubic_coeff_a", -0.75);
        Ok(match self.mode {
            "linear" => (1.0 - distance).max(0.0),
            "cubic" if distance <= 1.0 => {
                ((a + 2.0) * distance - (a + 3.0)) * distance.powi(2) + 1.0
            }
            "cubic" if distance < 2.0 => a * (distance - 1.0) * (distance - 2.0).powi(2),
            "cubic" => 0.0,
            other => refuse!("the mode `{other}` is not supported"),
        })
    }
}

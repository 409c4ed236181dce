//! Sampling an image at places that are themselves a tensor.

use tensorweld_ir::{DType, Dim, Tensor};

use crate::Result;
use crate::call::Call;
use crate::value::along;

operators! { |call|
    GridSample("align_corners mode padding_mode") => grid_sample(call)?;
    AffineGrid("align_corners") => affine_grid(call)?;
}

/// An element that a sample blends, by its position in the flattened image, and its weight.
type Tap = (Tensor, Tensor);

fn grid_sample(call: &Call) -> Result<Tensor> {
    let (x, grid) = (call.tensor(0)?, call.tensor(1)?.to_dtype(DType::F32));
    let shape = x.shape();
    let Some(([batch, channels], image @ ([_] | [_, _] | [_, _, _]))) = shape.split_first_chunk()
    else {
        refuse!("the input {shape:?} does not have from one to three spatial axes");
    };
    // A grid's coordinates begin with the last axis.
    let (points, mut taps) =
        (grid.flatten(1, -2).flip(-1), vec![(Tensor::full((), 0), Tensor::ones(()))]);
    for (axis, &length) in image.iter().enumerate() {
        let own = taps_along(call, points.select(-1, axis), length)?;
        let joined = |&(position, weight): &Tap| {
            own.iter().map(move |&(at, share)| (position * length + at, weight * share))
        };
        taps = taps.iter().flat_map(joined).collect();
    }
    let term = |(position, weight): Tap| {
        let positions = position.unsqueeze(1).expand((*batch, *channels, points.size(1)));
        x.flatten(2, -1).gather(2, positions) * weight.unsqueeze(1)
    };
    let sizes = grid.shape();
    let sizes = sizes.get(1..=image.len()).ok_or("the grid has too few axes")?;
    Ok(taps.into_iter().map(term).sum::<Tensor>().unflatten(2, sizes.to_vec()).to_dtype(x.dtype()))
}

/// The taps along an axis of `length`, for coordinates from -1 to 1.
fn taps_along(call: &Call, coordinates: Tensor, length: Dim) -> Result<Vec<Tap>> {
    let margin = if call.flag("align_corners", false) { 0.0 } else { 0.5 };
    let extent = Tensor::full((), length - 1) + 2.0 * margin;
    let (place, padding) =
        ((coordinates + 1.0) * 0.5 * extent - margin, call.text("padding_mode", "zeros"));
    let inside = |place: Tensor| match padding {
        "reflection" => {
            extent - ((place + margin) % (extent * 2.0).maximum(1.0) - extent).abs() - margin
        }
        _ => place,
    };
    if !["zeros", "border", "reflection"].contains(&padding) {
        refuse!("the padding `{padding}` is not supported");
    }
    let share = place - place.floor();
    let near = |d: Tensor| (d * 1.25 - 2.25) * d.square() + 1.0;
    let far = |d: Tensor| (d - 1.0) * (d - 2.0).square() * -0.75;
    let (first, weights) = match call.text("mode", "linear") {
        "nearest" => (inside(place).round(), vec![share.ones_like()]),
        "linear" | "bilinear" => (place.floor(), vec![1.0 - share, share]),
        "cubic" | "bicubic" => (
            place.floor() - 1.0,
            vec![far(share + 1.0), near(share), near(1.0 - share), far(2.0 - share)],
        ),
        other => refuse!("the mode `{other}` is not supported"),
    };
    let tap = |(offset, weight): (i64, Tensor)| {
        let place = inside(first + offset);
        let position = place.to_dtype(DType::I64).clamp(0, length - 1);
        (
            position,
            if padding == "zeros" { weight.masked_fill(place.ne(position), 0) } else { weight },
        )
    };
    Ok((0..).zip(weights).map(tap).collect())
}

fn affine_grid(call: &Call) -> Result<Tensor> {
    let (theta, size) = (call.tensor(0)?, call.sizes(1)?);
    let image = size.get(2..).unwrap_or_default();
    // Each coefficient as `[batch, 1, .., coordinates]`.
    let column = |at: usize| {
        image.iter().fold(theta.select(2, at).to_dtype(DType::F32), |own, _| own.unsqueeze(1))
    };
    let term = |(axis, &length): (usize, _)| {
        let (length, rank) = (Dim::from(length), image.len() + 1);
        let coordinates = match call.flag("align_corners", false) {
            true => Tensor::linspace(-1.0, 1.0, length),
            false => (Tensor::arange(length) * 2 + 1) / length - 1.0,
        };
        column(image.len() - 1 - axis) * along(coordinates, axis, rank)
    };
    Ok(image
        .iter()
        .enumerate()
        .map(term)
        .fold(column(image.len()), |sum, term| sum + term)
        .to_dtype(theta.dtype()))
}

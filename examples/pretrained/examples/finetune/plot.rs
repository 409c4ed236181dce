//! The plot of a run's losses.

use std::path::Path;

use plotters::prelude::*;
use tensorweld_pretrained::Result;

use crate::progress::Progress;

const TRAINING: RGBColor = RGBColor(0, 114, 178);
const VALIDATION: RGBColor = RGBColor(213, 94, 0);
/// A longer run's steps are averaged, so that the line stays readable.
const MOST_POINTS: usize = 400;

/// Draws a run that has finished an epoch, as SVG.
pub fn draw(progress: &Progress, path: &Path) -> Result<()> {
    let Progress { losses, epochs, .. } = progress;
    let (per_epoch, run) = (epochs[0].steps as f32, losses.len().div_ceil(MOST_POINTS));
    let training = Vec::from_iter(losses.chunks(run).enumerate().map(|(at, own)| {
        ((at * run + own.len()) as f32 / per_epoch, own.iter().sum::<f32>() / own.len() as f32)
    }));
    let validation = Vec::from_iter((1..).zip(epochs).map(|(at, own)| (at as f32, own.loss)));
    let highest = training.iter().chain(&validation).fold(1e-3, |all, point| point.1.max(all));
    let best = validation[progress.best()];

    let area = SVGBackend::new(path, (720, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let title = format!("Best: epoch {}, {}", best.0, epochs[progress.best()]);
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..epochs.len() as f32 * 1.02, 0.0..highest * 1.05)?;
    let (mut mesh, font) = (chart.configure_mesh(), ("sans-serif", 16));
    mesh.x_desc("epoch").y_desc("cross-entropy").label_style(font).max_light_lines(0).draw()?;
    let lines = [("training", training, TRAINING, 0), ("validation", validation, VALIDATION, 3)];
    for (name, points, colour, dot) in lines {
        let style = colour.filled().stroke_width(2);
        let series = chart.draw_series(LineSeries::new(points, style).point_size(dot))?;
        series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart.draw_series([Circle::new(best, 8, VALIDATION.stroke_width(2))])?;
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(font)
        .background_style(WHITE.mix(0.7))
        .draw()?;
    Ok(area.present().map_err(|error| format!("{path:?}: {error}"))?)
}

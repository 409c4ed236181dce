//! A profile as a web page. It has no scripts, and every name and source line in it is escaped.

use std::collections::HashMap;
use std::fmt::Write;
use std::fs;

use super::origin::file_name;
use super::profile::{Profile, Total};
use super::{LaunchProfile, Limits, metric};

const STYLE: &str = include_str!("page.css");

pub(super) fn page(profile: &Profile, limits: Option<Limits>) -> String {
    let (totals, all) = (profile.totals(), profile.microseconds());
    let (device, count) = (escape(profile.device_name()), profile.launches.len());
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><title>Tensorweld profile</title>\n\
         <style>{STYLE}</style>\n<h1>{all:.1} µs in {count} launches on {device}</h1>\n\
         {}{}{}</html>\n",
        timeline(profile, &totals),
        memory(profile),
        kernels(&totals, limits),
    )
}

fn timeline(profile: &Profile, totals: &[Total]) -> String {
    let ranks: HashMap<_, usize> = totals.iter().map(|total| total.first.work()).zip(0..).collect();
    let all = profile.microseconds().max(1e-3);
    let mut html = "<h2>Timeline <small>launches in order, as wide as they are long</small></h2>\n\
                    <nav>"
        .to_owned();
    for launch in &profile.launches {
        let (rank, name, time) =
            (ranks[&launch.work()], escape(&launch.function), launch.microseconds);
        let style = format!("flex-grow:{:.0};{}", time / all * 1e6, colour(rank));
        let _ = write!(html, "<a href=#k{rank} style='{style}' title='{name}: {time:.1} µs'></a>");
    }
    html + "</nav>\n"
}

/// A column under each launch of the timeline.
fn memory(profile: &Profile) -> String {
    let held = |launch: &LaunchProfile| (launch.resident_bytes + launch.temporary_bytes) as f64;
    let (peak, all) =
        (profile.launches.iter().map(held).fold(0.0, f64::max), profile.microseconds());
    let mut html = format!(
        "<h2>Memory <small>{} at the peak: <i class=resident></i>state, arguments and results, \
         <i class=temporary></i>live temporaries</small></h2>\n<figure>",
        metric(peak, "B")
    );
    for launch in &profile.launches {
        let parts = [launch.temporary_bytes, launch.resident_bytes].map(|bytes| bytes as f64);
        let [temporary, resident] = parts.map(|bytes| 100.0 * bytes / peak.max(1.0));
        let _ = write!(
            html,
            "<div style='flex-grow:{:.0}' title='{}: {} of temporaries'>\
             <b class=temporary style='height:{temporary:.1}%'></b>\
             <b class=resident style='height:{resident:.1}%'></b></div>",
            launch.microseconds / all.max(1e-3) * 1e6,
            escape(&launch.function),
            metric(parts[0], "B"),
        );
    }
    html + "</figure>\n"
}

fn kernels(totals: &[Total], limits: Option<Limits>) -> String {
    let mut html = format!("<h2>Kernels <small>{}</small></h2>\n", describe(limits));
    html += "<table><tr><th>Kernel<th>Time<th>Memory<th>Products<th>Source\n";
    let mut files = HashMap::new();
    for (rank, total) in totals.iter().enumerate() {
        let Total { first, launches, microseconds, .. } = total;
        let (name, [bytes, flops]) = (escape(&first.function), total.rates());
        let _ = write!(
            html,
            "<tr id=k{rank}><td><i style='{}'></i>{name} <small>× {launches}</small>",
            colour(rank)
        );
        html += &bar(&format!("{microseconds:.1} µs"), microseconds / totals[0].microseconds);
        html += &rate(bytes, "B/s", limits.map(|limits| limits.bytes));
        html += &rate(flops, "FLOP/s", limits.map(|limits| limits.flops(first.precision)));
        html += "<td>";
        for (file, line) in [0, 1].map(|depth| total.origin.places(depth)).concat() {
            let source: &String =
                files.entry(file).or_insert_with(|| fs::read_to_string(file).unwrap_or_default());
            let quoted = escape(source.lines().nth(line.wrapping_sub(1)).unwrap_or("").trim());
            let (path, name) = (escape(file), escape(file_name(file)));
            let _ = write!(
                html,
                "<div><small title='{path}'>{name}:{line}</small> <code>{quoted}</code></div>"
            );
        }
        html += "\n";
    }
    html + "</table>"
}

fn describe(limits: Option<Limits>) -> String {
    let Some(limits) = limits else { return "this device's limits are not known".to_owned() };
    let [f32, tf32, bf16] = [limits.f32, limits.tf32, limits.bf16].map(|n| metric(n, "FLOP/s"));
    let products =
        if f32 == bf16 { f32 } else { format!("{f32} in f32, {tf32} in tf32, {bf16} in bf16") };
    format!(
        "against the device's limits: {} of memory, which data in a cache can pass, and {products}",
        metric(limits.bytes, "B/s")
    )
}

fn rate(value: f64, unit: &str, limit: Option<f64>) -> String {
    match limit.map(|limit| value / limit) {
        _ if value == 0.0 => "<td>".to_owned(),
        Some(share) => {
            bar(&format!("{} <small>{:.0}%</small>", metric(value, unit), 100.0 * share), share)
        }
        None => format!("<td class=figure>{}", metric(value, unit)),
    }
}

fn bar(label: &str, share: f64) -> String {
    let width = 100.0 * share.min(1.0);
    format!("<td class=figure>{label}<span><b style='width:{width:.0}%'></b></span>")
}

/// Steps of the golden angle keep neighbours apart.
fn colour(rank: usize) -> String {
    format!("background:hsl({} 55% 58%)", (210 + rank * 137) % 360)
}

fn escape(text: &str) -> String {
    let special = |c| matches!(c, '&' | '<' | '>' | '"' | '\'');
    text.chars()
        .map(|c| if special(c) { format!("&#{};", c as u32) } else { c.to_string() })
        .collect()
}

#[cfg(test)]
mod tests {
    use tensorweld_ir::Precision;

    use super::*;

    fn launch(function: &str, sites: Vec<String>) -> LaunchProfile {
        LaunchProfile {
            function: function.into(),
            microseconds: 1.0,
            bytes: 250,
            flops: 1000,
            sites,
            temporary_bytes: 300,
            resident_bytes: 100,
            precision: Precision::Bf16,
            entry: "run".into(),
            layers: Vec::new(),
            cliffs: Vec::new(),
        }
    }

    #[test]
    fn names_and_source_stay_text() {
        let (file, line) = (concat!(env!("CARGO_MANIFEST_DIR"), "/src/report/html.rs"), line!()); // <em>
        let launches = vec![launch("'><u>", vec![format!("<s>.rs:1 (in {file}:{line})")])];
        let page = page(&Profile { device: None, launches }, None);
        for tag in ["em", "s", "u"] {
            assert!(
                page.contains(&format!("&#60;{tag}&#62;")) && !page.contains(&format!("<{tag}>")),
                "{tag}: {page}"
            );
        }
    }

    #[test]
    fn kernels_are_held_to_the_limit_of_their_type() {
        let limits = Limits { bytes: 1e9, f32: 1e9, tf32: 5e9, bf16: 1e10 };
        let page =
            page(&Profile { device: None, launches: vec![launch("k", vec![])] }, Some(limits));
        for part in ["MB/s <small>25%", "GFLOP/s <small>10%", "400 B at the peak", "height:75.0%"] {
            assert!(page.contains(part), "`{part}` is not in:\n{page}");
        }
    }
}

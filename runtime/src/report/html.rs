//! A profile as a web page. It has no scripts, and every name and source line in it is escaped.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;

use super::metric;
use super::profile::{Profile, Total};

const STYLE: &str = include_str!("page.css");

pub(super) fn page(profile: &Profile) -> String {
    let (totals, all) = (profile.totals(), profile.microseconds());
    let (device, count) = (escape(&profile.device), profile.launches.len());
    let mut page = format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><title>Tensorweld profile</title>\n\
         <style>{STYLE}</style>\n<h1>{all:.1} µs in {count} launches on {device}</h1>\n<nav>"
    );
    let ranks: BTreeMap<_, usize> =
        totals.iter().map(|total| total.first.work()).zip(0..).collect();
    for launch in &profile.launches {
        let (rank, name, time) =
            (ranks[&launch.work()], escape(&launch.function), launch.microseconds);
        let style = format!("flex-grow:{:.0};{}", time / all.max(1e-3) * 1e6, colour(rank));
        let _ = write!(page, "<a href=#k{rank} style='{style}' title='{name}: {time:.1} µs'></a>");
    }
    page += "</nav>\n<p>Launches in order, as wide as they are long. Bars compare a kernel with the \
             best in this profile.</p>\n\
             <table><tr><th>Kernel<th>Time<th>Memory<th>Products<th>Source\n";

    let best =
        [0, 1].map(|rate| totals.iter().map(|total| total.rates()[rate]).fold(1.0, f64::max));
    let mut files = BTreeMap::new();
    for (rank, total) in totals.iter().enumerate() {
        let Total { first, launches, microseconds, .. } = total;
        let (name, [bytes, flops]) = (escape(&first.function), total.rates());
        let _ = write!(
            page,
            "<tr id=k{rank}><td><i style='{}'></i>{name} <small>× {launches}</small>",
            colour(rank)
        );
        page += &bar(&format!("{microseconds:.1} µs"), microseconds / totals[0].microseconds);
        page += &bar(&metric(bytes, "B/s"), bytes / best[0]);
        page += &if flops > 0.0 {
            bar(&metric(flops, "FLOP/s"), flops / best[1])
        } else {
            "<td>".to_owned()
        };
        page += "<td>";
        for (file, line) in BTreeSet::from_iter(total.sites.iter().flat_map(|site| places(site))) {
            let source: &String =
                files.entry(file).or_insert_with(|| fs::read_to_string(file).unwrap_or_default());
            let quoted = escape(source.lines().nth(line.wrapping_sub(1)).unwrap_or("").trim());
            let (path, name) =
                (escape(file), escape(file.rsplit(['/', '\\']).next().unwrap_or(file)));
            let _ = write!(
                page,
                "<div><small title='{path}'>{name}:{line}</small> <code>{quoted}</code></div>"
            );
        }
        page += "\n";
    }
    page + "</table></html>\n"
}

/// The files and lines of a site such as `main.rs:9 (linear.rs:63)`: the user's, then a library's.
pub(super) fn places(site: &str) -> impl Iterator<Item = (&str, usize)> {
    site.split(" (").filter_map(|place| {
        let (file, line) = place.trim_end_matches(')').rsplit_once(':')?;
        Some((file, line.parse().ok()?))
    })
}

fn bar(label: &str, share: f64) -> String {
    format!("<td class=figure>{label}<b style='width:{:.0}%'></b>", 100.0 * share)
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
    use super::*;
    use crate::LaunchProfile;

    #[test]
    fn names_and_source_stay_text() {
        let (file, line) = (concat!(env!("CARGO_MANIFEST_DIR"), "/src/report/html.rs"), line!()); // <em>
        let sites = vec![format!("<s>.rs:1 ({file}:{line})")];
        let launch = LaunchProfile {
            function: "'><u>".into(),
            microseconds: 0.0,
            bytes: 1,
            flops: 1,
            sites,
        };
        let page = page(&Profile { device: "<q>".into(), launches: vec![launch] });
        for tag in ["em", "s", "u", "q"] {
            assert!(
                page.contains(&format!("&#60;{tag}&#62;")) && !page.contains(&format!("<{tag}>")),
                "{tag}: {page}"
            );
        }
    }
}

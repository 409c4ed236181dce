//! The public API, read from rustdoc's pages, which unlike its JSON need no nightly compiler and
//! hold what is re-exported from other crates.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

const UPDATE: &str = "TENSORWELD_UPDATE_API";

/// Holds the documentation in `pages` to the listing in `recorded`.
pub fn check(pages: &Path, recorded: &Path) {
    let current = listing(pages);
    assert!(current.len() > 500, "rustdoc's pages have changed their form");
    if env::var_os(UPDATE).is_some() {
        fs::write(recorded, current.iter().map(|line| format!("{line}\n")).collect::<String>())
            .unwrap();
    }
    let recorded = fs::read_to_string(recorded).unwrap().lines().map(str::to_owned).collect();
    let changes: Vec<String> = (current.symmetric_difference(&recorded))
        .map(|line| format!("{} {line}", if current.contains(line) { '+' } else { '-' }))
        .collect();
    assert!(
        changes.is_empty(),
        "the public API has changed; a line with `-` may break users. {UPDATE}=1 records it.\n{}",
        changes.join("\n")
    );
}

/// A line for each item, and for each of its methods and implementations.
fn listing(pages: &Path) -> BTreeSet<String> {
    let index = fs::read_to_string(pages.join("all.html")).unwrap();
    let mut lines = BTreeSet::new();
    for link in between(&index, "<li><a href=\"", "</a>").filter(|link| !link.starts_with('#')) {
        let (file, path) = link.split_once("\">").unwrap();
        let page = fs::read_to_string(pages.join(file)).unwrap();
        let own = page.split("id=\"blanket-implementations\"").next().unwrap();
        let (inherent, traits) =
            own.split_once("id=\"trait-implementations\"").unwrap_or((own, ""));
        let mut parts: Vec<&str> =
            between(own, "<pre class=\"rust item-decl\">", "</pre>").collect();
        // Their methods are the `half` crate's to keep.
        if !["bf16", "f16"].contains(&path) {
            parts.extend(between(inherent, "<h4 class=\"code-header\">", "</h4>"));
            parts.extend(between(inherent, "<h3 class=\"code-header\">", "</h3>"));
            parts.extend(between(traits, "<h3 class=\"code-header\">", "</h3>"));
        }
        // These traits are unstable, and come and go with the compiler.
        let is_stable =
            |text: &String| !text.contains("Freeze for") && !text.contains("UnsafeUnpin for");
        lines.extend(
            parts.into_iter().map(plain).filter(is_stable).map(|text| format!("{path}: {text}")),
        );
    }
    lines
}

fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}

/// One line, without markup.
fn plain(html: &str) -> String {
    let html = between(html, "<summary", "</summary>")
        .fold(html.to_owned(), |all, label| all.replace(label, ">"));
    let html = html.replace("<div", " <div");
    let text: String =
        html.split('<').map(|part| part.split_once('>').map_or(part, |(_, text)| text)).collect();
    let entities = [("&lt;", "<"), ("&gt;", ">"), ("&#39;", "'"), ("&amp;", "&"), ("ⓘ", "")];
    let text = entities.into_iter().fold(text, |text, (from, to)| text.replace(from, to));
    let text =
        Vec::from_iter(text.split_whitespace()).join(" ").replace("( ", "(").replace(", )", ")");
    // Nobody could write such a struct out, with private fields or without.
    if text.starts_with("#[non_exhaustive]") {
        text.replace(" /* private fields */", "")
    } else {
        text
    }
}

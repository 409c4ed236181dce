//! Random programs, run by the evaluator and by rustc. They are made from `templates.txt`, which
//! must use every row of the evaluator's tables of the standard library.

use std::process::Command;

use fastrand::Rng;

use super::calls::{TABLES, rows};
use super::{evaluate, seeds};

const TEMPLATES: &str = include_str!("templates.txt");
const PREAMBLE: &str = include_str!("preamble.txt");

const SIGNED: [&str; 5] = ["i8", "i16", "i32", "i64", "isize"];
const UNSIGNED: [&str; 5] = ["u8", "u16", "u32", "u64", "usize"];

/// The types that a variable of a template may be. `@T` and `@U` may be others too.
fn choices(variable: char) -> Vec<&'static str> {
    let integers = [SIGNED, UNSIGNED].concat();
    match variable {
        'S' => SIGNED.into(),
        'N' => UNSIGNED.into(),
        'I' | 'J' => integers,
        _ => vec!["u8", "i32", "usize", "f64", "f64", "bool", "String", "Vec<u16>", "Option<i8>"],
    }
}

struct Template {
    table: &'static str,
    result: &'static str,
    text: &'static str,
}

fn templates() -> Vec<Template> {
    let (mut table, mut all) = ("", Vec::new());
    for line in TEMPLATES.lines().filter(|line| !line.is_empty() && !line.starts_with("//")) {
        match line.split_once(" = ") {
            Some((result, text)) => all.push(Template { table, result, text }),
            None => table = line,
        }
    }
    all
}

impl Template {
    /// The variable and the type of it that make this template's result `wanted`.
    fn binding<'w>(&self, wanted: &'w str) -> Option<(char, &'w str)> {
        let Some((before, after)) = self.result.split_once('@') else {
            return (self.result == wanted).then_some(('_', ""));
        };
        let variable = after.chars().next()?;
        let ty = wanted.strip_prefix(before)?.strip_suffix(&after[1..])?;
        let fits = matches!(variable, 'T' | 'U') && !ty.starts_with("Iter");
        (fits || choices(variable).contains(&ty)).then_some((variable, ty))
    }
}

struct Writer<'t> {
    random: Rng,
    templates: &'t [Template],
    /// The variables in scope, with their types.
    scope: Vec<(String, String)>,
    uses: usize,
}

impl Writer<'_> {
    fn expression(&mut self, ty: &str, depth: usize) -> String {
        if depth == 0 || self.random.u8(..4) == 0 {
            let variables = self.scope.iter().filter(|(_, own)| own == ty);
            return match self.random.choice(Vec::from_iter(variables)) {
                Some((name, _)) if self.random.u8(..4) > 0 => format!("{name}.clone()"),
                _ => self.leaf(ty),
            };
        }
        let fitting = self.templates.iter().filter_map(|it| Some((it, it.binding(ty)?)));
        let (template, binding) = self.random.choice(Vec::from_iter(fitting)).unwrap();
        self.fill(template, binding, depth - 1)
    }

    fn leaf(&mut self, ty: &str) -> String {
        let parts = ty.strip_suffix('>').and_then(|ty| ty.split_once('<'));
        match (parts, ty) {
            (Some(("Iter", item)), _) => self.leaf(&format!("Vec<{item}>")) + ".into_iter()",
            (Some(("Option", item)), _) if self.random.bool() => {
                format!("Some({})", self.leaf(item))
            }
            (Some(("Option", item)), _) => format!("None::<{item}>"),
            (Some((_, item)), _) => match self.random.usize(..6) {
                0 => format!("Vec::<{item}>::new()"),
                count => format!(
                    "vec![{}]",
                    Vec::from_iter((0..count).map(|_| self.leaf(item))).join(", ")
                ),
            },
            (_, "bool") => self.random.bool().to_string(),
            (_, "String") => {
                format!("String::from({:?})", &"abé"[..self.random.choice([0, 1, 2, 4]).unwrap()])
            }
            (_, "f64") if self.random.u8(..10) == 0 => {
                format!(
                    "f64::{}",
                    self.random.choice(["NAN", "INFINITY", "MIN", "EPSILON"]).unwrap()
                )
            }
            (_, "f64") => format!("({:?}f64)", f64::from(self.random.i8(..) | 1) / 16.0),
            _ => format!("({}{ty})", self.literal(ty)),
        }
    }

    /// An integer without its suffix: small, or near an end of its type.
    fn literal(&mut self, ty: &str) -> i128 {
        let ty = crate::ast::IntType::named(ty).unwrap();
        let small = self.random.i128(0..5);
        match self.random.u8(..12) {
            0 => ty.max - small,
            1 => ty.min + small,
            2 => self.random.i128(ty.min..=ty.max),
            3 | 4 => (-small).max(ty.min),
            _ => small,
        }
    }

    fn fill(&mut self, template: &Template, (bound, ty): (char, &str), depth: usize) -> String {
        self.uses += 1;
        let mut text = template.text.replace('#', &format!("v{}", self.uses));
        for variable in "TUIJSN".chars() {
            let free = self.random.choice(choices(variable)).unwrap();
            text = text.replace(&format!("@{variable}"), if variable == bound { ty } else { free });
        }
        let mut pieces = text.split("${");
        let mut filled = pieces.next().unwrap().to_owned();
        for (hole, after) in pieces.map(|piece| piece.split_once('}').unwrap()) {
            filled += &(self.hole(hole, depth) + after);
        }
        format!("({filled})")
    }

    fn hole(&mut self, hole: &str, depth: usize) -> String {
        if let Some(ty) = hole.strip_prefix("bare ") {
            return format!("({})", self.literal(ty));
        }
        if let Some(end) = hole.strip_prefix("..") {
            return self.random.u8(..end.parse::<u8>().unwrap()).to_string();
        }
        let (variables, ty) = hole.split_once(" => ").unwrap_or(("", hole));
        let outer = self.scope.len();
        let variables = variables.split(", ").filter_map(|it| it.split_once(": "));
        self.scope.extend(variables.map(|(name, ty)| (name.to_owned(), ty.to_owned())));
        let expression = self.expression(ty, depth);
        self.scope.truncate(outer);
        expression
    }
}

/// What each expression is to rustc: `=` and its value, or `panic`.
fn compiled(cases: &[String]) -> Vec<String> {
    let functions = cases.iter().map(|case| format!("|| format!(\"={{:?}}\", {case}),\n"));
    let source = format!(
        "#![allow(warnings, arithmetic_overflow, overflowing_literals, unconditional_panic)]\n{PREAMBLE}
        const CASES: &[fn() -> String] = &[\n{}];
        fn main() {{
            std::panic::set_hook(Box::new(|_| ()));
            for case in CASES {{
                println!(\"{{}}\", std::panic::catch_unwind(case).unwrap_or(\"panic\".into()));
            }}
        }}",
        String::from_iter(functions)
    );
    let folder = tempfile::tempdir().unwrap();
    let (path, program) = (folder.path().join("cases.rs"), folder.path().join("cases.exe"));
    std::fs::write(&path, source).unwrap();
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    let built = rustc.arg(&path).args(["--edition=2024", "-o"]).arg(&program).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let output = Command::new(program).output().unwrap().stdout;
    String::from_utf8(output).unwrap().lines().map(str::to_owned).collect()
}

/// `=` and the value, or the error.
fn evaluated(case: &str) -> String {
    let source =
        format!("mod m {{ {PREAMBLE} #[forward] fn run() {{ panic!(\"={{:?}}\", {case}) }} }}");
    evaluate(&source).unwrap_err().swap_remove(0)
}

#[test]
fn the_evaluator_agrees_with_rustc() {
    let templates = templates();
    for seed in seeds(3) {
        let mut writer =
            Writer { random: Rng::with_seed(seed), templates: &templates, scope: vec![], uses: 0 };
        let mut cases = Vec::new();
        for (template, depth) in templates.iter().flat_map(|it| [(it, 0), (it, 2)]) {
            let end = if template.result.starts_with("Iter") { ".collect::<Vec<_>>()" } else { "" };
            cases.push(writer.fill(template, ('_', ""), depth) + end);
        }
        let wanted = compiled(&cases);
        let outcomes =
            cases.iter().zip(&wanted).map(|(case, wanted)| (case, wanted, evaluated(case)));
        let differences = outcomes
            .filter(|(_, wanted, found)| {
                *wanted != found && (*wanted != "panic" || found.starts_with('='))
            })
            .map(|(case, wanted, found)| {
                format!("{case}\n  rustc: {wanted}\n  evaluator: {found}\n")
            });
        let mut differences = Vec::from_iter(differences);
        differences.sort_by_key(String::len);
        assert!(differences.is_empty(), "seed {seed}:\n{}", differences.concat());
        let values = wanted.iter().filter(|outcome| *outcome != "panic").count();
        assert!(values > cases.len() / 2, "only {values} of {} give a value", cases.len());
    }
}

#[test]
fn every_row_has_a_template() {
    let templates = templates();
    for row in rows(&TABLES[1..]) {
        let calls = |it: &Template| {
            ["(", "::<"].iter().any(|next| {
                ['.', ':', ' '].iter().any(|before| {
                    format!(" {}", it.text).contains(&format!("{before}{}{next}", row.name))
                })
            })
        };
        let is_used = templates.iter().any(|it| it.table == row.table && calls(it));
        assert!(is_used, "no template of {} calls `{}`", row.table, row.name);
    }
}

//! Every built-in function, called with ordinary and with extreme arguments.

use fastrand::Rng;

use super::{evaluate, seeds};
use crate::backend::generate;
use crate::driver::isolated;

/// The signatures are read from the tables, so that a new row is covered at once.
pub const TABLES: [&str; 4] = [
    include_str!("../eval/library/tensors.rs"),
    include_str!("../eval/library/collections.rs"),
    include_str!("../eval/library/iterators.rs"),
    include_str!("../eval/library/numbers.rs"),
];

const PREAMBLE: &str = "
    use tensorweld::prelude::*;
    const B: Dim = Dim::up_to(5);
    #[train]
    fn run(a: Tensor![f32; B, 4], b: Tensor![f32; 4, 4], c: Tensor![f32; 2, 4, 6, 4],
           d: Tensor![i64; B], e: Tensor![bf16; 2, 4, 4], f: Tensor![f32], g: Tensor![bool; 4],
           h: Tensor![f32; 4], i: Tensor![f32; 0, 4], j: Tensor![i64], k: Tensor![f32; 4, 4, 3, 3])";

const EXTREMES: [&str; 8] =
    ["-1", "-5", "0", "70000", "1 << 31", "1 << 40", "i64::MAX", "i64::MIN"];

pub struct Row {
    pub table: &'static str,
    pub name: &'static str,
    parameters: Vec<&'static str>,
}

pub fn rows(tables: &[&'static str]) -> Vec<Row> {
    let (mut rows, mut table) = (Vec::new(), "");
    for line in tables.iter().flat_map(|source| source.lines()) {
        if !line.starts_with(' ') && !line.is_empty() {
            table = line.strip_prefix("table!(").and_then(|l| l.split(' ').next()).unwrap_or("");
        }
        let Some((name, rest)) = line.strip_prefix("    ").and_then(|l| l.split_once('(')) else {
            continue;
        };
        if !table.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_') {
            let list = rest.split([';', '=']).next().unwrap();
            let types = list.split(": ").skip(1).map(|ty| ty.split([',', ')']).next().unwrap());
            rows.push(Row { table, name, parameters: types.collect() });
        }
    }
    rows
}

struct Writer {
    random: Rng,
    tensors: Vec<String>,
}

impl Writer {
    fn pick(&mut self, options: &[&str]) -> String {
        self.random.choice(options).unwrap().to_string()
    }

    fn several(&mut self, ty: &str) -> String {
        (0..self.random.usize(..4)).map(|_| self.value(ty) + ",").collect()
    }

    fn value(&mut self, ty: &str) -> String {
        match (ty, self.random.u8(..8)) {
            ("Tensor" | "Group", _) | ("Operand", ..4) => {
                self.random.choice(&self.tensors).unwrap().clone()
            }
            ("Option<Tensor>", ..4) => format!("Some({})", self.value("Tensor")),
            ("Option<Tensor>", _) => "None".to_owned(),
            ("Shape", ..4) => format!("({})", self.several("Dim")),
            ("Axes", ..4) => format!("({})", self.several("i64")),
            ("Dim" | "Shape" | "Operand", 4) => {
                self.pick(&["B", "B - 1", "B * B", "B / 2", "3 - B"])
            }
            ("f64" | "Operand", 5) => self.pick(&["f64::NAN", "f64::INFINITY", "-1e300", "1e-300"]),
            ("f64" | "Operand", _) => self.pick(&["0.0", "0.5", "-1.0", "2.0"]),
            ("bool", _) => self.pick(&["true", "false"]),
            ("DType", _) => "DType::".to_owned() + &self.pick(&["F16", "I8", "U8", "I32", "Bool"]),
            ("Name", _) => self.pick(&[r#""ij,jk->ik""#, r#""ii""#, r#""é->""#, r#""""#, r#""{""#]),
            ("Iter", ..4) => format!("[{}]", self.several("Tensor")),
            ("Iter" | "Elements" | "Vec<Value>", _) => format!("vec![{}]", self.several("i64")),
            ("Value", ..5) => self.pick(&["|x| x", "|x| true", "|x, y| (x, y)", "|| 1", "Some"]),
            (_, 7) => self.pick(&EXTREMES),
            _ => self.random.u8(..5).to_string(),
        }
    }

    fn call(&mut self, Row { table, name, parameters }: &Row) -> String {
        let callee = match *table {
            "TENSOR" => self.value("Tensor") + ".",
            "NEW_TENSOR" => "Tensor::".to_owned(),
            "NEW_JSON" => "Json::".to_owned(),
            "FREE" => String::new(),
            "DIM" => "(B * 2).".to_owned(),
            "INT" => format!("(({}) as {}).", self.value("i64"), self.pick(&["i64", "u64", "i8"])),
            "FLOAT" => format!("({}).", self.value("f64")),
            "OPTION" => self.value("Option<Tensor>") + ".",
            "ITERATOR" => self.value("Iter") + ".iter().",
            _ => self.value("Elements") + ".",
        };
        let arguments: Vec<String> = parameters.iter().map(|ty| self.value(ty)).collect();
        format!("{callee}{name}({})", arguments.join(", "))
    }
}

/// Keeps the calls that give a tensor, and then compiles those and their gradients.
fn check(seed: u64, rows: &[Row]) -> usize {
    let tensors: Vec<String> = ('a'..='k').map(String::from).collect();
    let mut writer = Writer { random: Rng::with_seed(seed), tensors };
    let (mut body, mut module, mut kept) = (String::new(), None, 0);
    for _ in 0..40 {
        let row = writer.random.choice(rows).unwrap();
        let call = writer.call(row);
        let longer = format!("{body}let v{kept} = ({call}).tap(\"value\");\n");
        let source = |end: &str| format!("mod m {{ {PREAMBLE} {{\n{longer}{end} }} }}");
        let Ok(plain) = evaluate(&source("")) else { continue };
        let gradient = format!("grad(v{kept}.sum_all(), (a, b, c, e, k)).0.tap(\"gradient\");");
        module = Some(evaluate(&source(&gradient)).unwrap_or(plain));
        writer.tensors.push(format!("v{kept}"));
        (body, kept) = (longer, kept + 1);
    }
    if let Some(Err(panic)) = module.map(|module| isolated(|| drop(generate(&module, "", None)))) {
        panic!("{panic}\n{body}");
    }
    kept
}

#[test]
fn any_call_compiles_or_is_an_error() {
    let (rows, mut kept) = (rows(&TABLES), 0);
    for seed in seeds(40) {
        eprintln!("seed {seed}");
        kept += check(seed, &rows);
    }
    assert!(rows.len() > 300 && kept > seeds(40).count(), "{} rows, {kept} kept", rows.len());
}

#[test]
fn what_the_search_has_found_stays_mended() {
    let model = |body: &str| evaluate(&format!("mod m {{ {PREAMBLE} -> Tensor {{ {body} }} }}"));
    let errors = model("Tensor::full(3, b)").unwrap_err();
    assert!(errors[0].starts_with("full: [4, 4] cannot be broadcast to [3]"), "{errors:?}");
    generate(
        &model("let x = Tensor::rand((3 - B, 4)).exp(); x.matmul(b) + x.sum(0)").unwrap(),
        "",
        None,
    );
}

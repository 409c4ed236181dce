//! Kernels as text.

use std::fmt;

use super::{Access, Groups, Guard, Kernel, Scalar, Skeleton, Store, Strided, Value};

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bindings = self.bindings.iter().enumerate().map(|(number, binding)| {
            let access = match binding.access {
                Access::Read => "",
                Access::Write => "out ",
                Access::WriteState => "state ",
            };
            format!("b{number}: {access}{}", binding.dtype)
        });
        let bindings = Vec::from_iter(bindings).join(", ");
        writeln!(f, "{}({bindings}) over {} x {}", self.name, self.rows, self.cols)?;
        write!(f, "{}", self.skeleton)?;
        values(f, "  ", &self.body)?;
        self.stores.iter().try_for_each(|store| match store {
            Store::Point { buffer, offset, value } => {
                writeln!(f, "  b{buffer}[{offset}] = v{value}")
            }
            Store::Row { buffer, offset, value } => {
                writeln!(f, "  once a row: b{buffer}[{offset}] = v{value}")
            }
            Store::ColumnSum { buffer, value } => {
                writeln!(f, "  b{buffer} = {} partial column sums of v{value}", self.partials)
            }
            Store::Check { index, bound, .. } => writeln!(f, "  check v{index} < {bound}"),
        })
    }
}

fn values(f: &mut fmt::Formatter, indent: &str, values: &[Value]) -> fmt::Result {
    let mut numbered = values.iter().enumerate();
    numbered.try_for_each(|(id, Value { op, dtype })| writeln!(f, "{indent}v{id}: {dtype} = {op}"))
}

fn holds(guard: &Guard) -> String {
    Vec::from_iter(guard.iter().map(|bound| format!("{bound} >= 0"))).join(" and ")
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lower = |name: &dyn fmt::Debug| format!("{name:?}").to_lowercase();
        let name = match self {
            Scalar::Const(literal) => return write!(f, "{literal}"),
            Scalar::Index(e) => return write!(f, "{e}"),
            Scalar::Holds(guard) => return f.write_str(&holds(guard)),
            Scalar::Load { buffer, offset, guard } => {
                let guard =
                    if guard.is_empty() { String::new() } else { format!(" if {}", holds(guard)) };
                return write!(f, "b{buffer}[{offset}]{guard}");
            }
            Scalar::Immediate(number) => format!("immediate {number}"),
            Scalar::Accumulator(number) => format!("accumulator {number}"),
            Scalar::Argument(number) => format!("argument {number}"),
            Scalar::Position { extent, .. } => format!("clamp below {extent}"),
            Scalar::Unary(op, _) => lower(op),
            Scalar::Binary(op, ..) => lower(op),
            Scalar::MulAdd(..) => "mul_add".into(),
            Scalar::Select(..) => "select".into(),
            Scalar::Cast(_) => "cast".into(),
            Scalar::Field { shift, bits, bias, .. } => {
                format!("{bits} bits at {shift} less {bias} of")
            }
            Scalar::Random(..) => "random".into(),
            Scalar::RowReduce(op, _) => format!("row_{}", lower(op)),
            Scalar::Dot { .. } => "dot".into(),
            Scalar::Shifted(_, rows) => format!("{rows} rows on"),
        };
        f.write_str(&name)?;
        self.operands().iter().try_for_each(|operand| write!(f, " v{operand}"))
    }
}

impl fmt::Display for Strided {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "b{} at {} by {:?}", self.buffer, self.offset, self.strides)
    }
}

impl fmt::Display for Skeleton {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Skeleton::Map | Skeleton::Row { .. } | Skeleton::AllReduce => Ok(()),
            Skeleton::Foreign(_, arguments) => writeln!(f, "  arguments: {arguments:?}"),
            Skeleton::Matvec { vectors } => writeln!(f, "  vectors: {vectors}"),
            Skeleton::Matmul(matmul) => {
                match &matmul.gathered {
                    Some(runs) => writeln!(
                        f,
                        "  a: b{}[{}] in runs of {}",
                        matmul.a.buffer, runs.offset, runs.run
                    ),
                    None => writeln!(f, "  a: {}", matmul.a),
                }?;
                match &matmul.unpacked {
                    Some(unpacked) => values(f, "  b: ", &unpacked.values),
                    None => writeln!(f, "  b: {}", matmul.b),
                }?;
                if let Some(Groups { grouping, table, matrices }) = matmul.groups {
                    writeln!(f, "  groups: {grouping:?} by b{table}, of {matrices}")?;
                }
                matmul.paired.iter().try_for_each(|b| writeln!(f, "  paired b: {b}"))?;
                matmul
                    .addends
                    .iter()
                    .try_for_each(|term| writeln!(f, "  plus: {} times {}", term.a, term.b))
            }
            Skeleton::Scatter(scatter) => {
                values(f, "  source: ", &scatter.source)?;
                writeln!(f, "  index: {}", scatter.index)?;
                scatter.starts.iter().try_for_each(|starts| writeln!(f, "  starts: {starts}"))
            }
            Skeleton::Sparse(own) => {
                writeln!(f, "  b{} = {:?} of {:?}", own.result, own.shape.op, own.operands)
            }
            Skeleton::Scan(scan) => {
                let names = |ids: &[u32]| String::from_iter(ids.iter().map(|id| format!(" v{id}")));
                writeln!(f, "  from{} over{}", names(&scan.first), names(&scan.operands))?;
                values(f, "  step: ", &scan.step.values)?;
                writeln!(f, "  step: return{}", names(&scan.step.results))
            }
            Skeleton::Window(window) => {
                window
                    .operands
                    .iter()
                    .try_for_each(|(domain, own)| writeln!(f, "  {domain:?}: {own}"))?;
                values(f, "  term: ", &window.term)
            }
            Skeleton::Attention(own) | Skeleton::AttentionBackward(own, _) => {
                writeln!(f, "  q: {}\n  k: {}\n  v: {}\n  out: {}", own.q, own.k, own.v, own.out)?;
                own.modifiers.iter().try_for_each(|(kind, body)| {
                    values(f, &format!("  {kind:?}: ").to_lowercase(), body)
                })
            }
        }
    }
}

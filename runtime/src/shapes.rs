//! From the shapes of a call's arguments to its run-time sizes.

use std::sync::Arc;

use tensorweld_ir::{Expr, Schema, Signature, TensorSpec};

use crate::backend::Sizes;
use crate::fault::at_site;
use crate::input::Argument;
use crate::{Error, Result};

/// What follows from the shapes of a call's arguments.
pub(crate) struct Shapes {
    /// Each argument's length and shape, as they were given.
    given: Vec<(usize, Option<Vec<usize>>)>,
    /// A size that the entry point does not use is zero.
    pub sizes: Vec<i64>,
    /// Of the results, and then of the taps.
    pub outputs: Vec<Arc<[usize]>>,
}

/// An argument says that `expr` equals `value`.
struct Equation {
    input: usize,
    expr: Expr,
    value: i64,
}

struct Solver<'a> {
    schema: &'a Schema,
    signature: &'a Signature,
    arguments: &'a [Argument<'a>],
    values: Vec<i64>,
    /// For each size that is known, the input that settled it.
    sources: Vec<Option<usize>>,
}

impl Shapes {
    pub fn infer(schema: &Schema, signature: &Signature, arguments: &[Argument]) -> Result<Shapes> {
        let count = schema.sizes.len();
        let (values, sources) = (vec![0; count], vec![None; count]);
        let values = Solver { schema, signature, arguments, values, sources }.solve()?;
        let sizes = Sizes { schema, values: &values };
        if let Some(unmet) = signature.requirements.iter().find(|r| sizes.eval(r.value) < 0) {
            let named = size_indices(schema, unmet.value).into_iter();
            let named: String =
                named.map(|i| format!(" ({} is {})", schema.sizes[i].name, values[i])).collect();
            return Err(Error::input(format!(
                "{}{named}{}",
                unmet.message,
                at_site(schema, unmet.site)
            )));
        }
        let shape =
            |output: &TensorSpec| output.shape.iter().map(|&size| sizes.count(size)).collect();
        Ok(Shapes {
            given: arguments.iter().map(|a| (a.length, a.shape.map(<[usize]>::to_vec))).collect(),
            outputs: signature.outputs.iter().chain(&signature.taps).map(shape).collect(),
            sizes: values,
        })
    }

    /// Whether inference would give these same shapes.
    pub fn fit(&self, arguments: &[Argument]) -> bool {
        let given = self.given.iter().map(|(length, shape)| (*length, shape.as_deref()));
        given.eq(arguments.iter().map(|argument| (argument.length, argument.shape)))
    }
}

impl Solver<'_> {
    fn solve(mut self) -> Result<Vec<i64>> {
        let mut pending = self.equations()?;
        while !pending.is_empty() {
            let before = pending.len();
            for equation in std::mem::take(&mut pending) {
                if !self.apply(&equation)? {
                    pending.push(equation);
                }
            }
            if pending.len() == before {
                let Equation { input, expr, .. } = pending[0];
                let names: Vec<&str> =
                    self.unknowns(expr).iter().map(|&i| &*self.schema.sizes[i].name).collect();
                let advice = match self.arguments[input].shape {
                    None => "; pass its shape too, as in `(&values, [2, 3])`",
                    Some(_) => "",
                };
                return Err(self.error(
                    input,
                    &format!("which does not determine {}{advice}", names.join(" and ")),
                ));
            }
        }
        Ok(self.values)
    }

    /// Those from explicit shapes come first, so that a mismatch is blamed on a bare slice.
    fn equations(&self) -> Result<Vec<Equation>> {
        let (mut shaped, mut flat) = (Vec::new(), Vec::new());
        if self.arguments.len() != self.signature.inputs.len() {
            return Err(Error::input(format!(
                "{} arguments are needed",
                self.signature.inputs.len()
            )));
        }
        for (input, (spec, argument)) in
            self.signature.inputs.iter().zip(self.arguments).enumerate()
        {
            argument
                .check_length()
                .map_err(|error| error.during(format_args!("`{}`", spec.name)))?;
            let equation = |expr, value: usize| Equation {
                input,
                expr,
                value: value.try_into().unwrap_or(i64::MAX),
            };
            match argument.shape {
                None => flat.push(equation(Expr::product(&spec.shape), argument.length)),
                // A scalar that was uploaded without a shape has one axis.
                Some([1]) if spec.shape.is_empty() => {}
                Some(shape) if shape.len() == spec.shape.len() => {
                    shaped
                        .extend(spec.shape.iter().zip(shape).map(|(&e, &size)| equation(e, size)));
                }
                Some(_) => return Err(self.error(input, "which has another number of axes")),
            }
        }
        shaped.append(&mut flat);
        Ok(shaped)
    }

    /// Checks the equation or learns a size from it. False if it does not say enough yet.
    fn apply(&mut self, &Equation { input, expr, value }: &Equation) -> Result<bool> {
        let size = match self.unknowns(expr)[..] {
            [] if self.eval(expr) == value => return Ok(true),
            [] => return Err(self.mismatch(input)),
            [size] => size,
            _ => return Ok(false),
        };
        let spec = &self.schema.sizes[size];
        let mut at = |guess: i64| {
            self.values[size] = guess;
            self.eval(expr)
        };
        // Searching beyond the bound tells a size that is too large from one that does not exist.
        let limit = spec.max.max(value).saturating_mul(2).min(i64::MAX / 2) + 1;
        let direction = if at(limit) < at(0) { -1 } else { 1 };
        let (mut low, mut high) = (0, limit);
        while low < high {
            let middle = low + (high - low) / 2;
            if at(middle).saturating_mul(direction) < value * direction {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        let (found, ambiguous) = (at(low) == value, low < spec.max && at(low + 1) == value);
        if !found {
            return Err(self.mismatch(input));
        } else if low > spec.max {
            let (name, max) = (&spec.name, spec.max);
            return Err(
                self.error(input, &format!("which makes {name} {low}, past its bound of {max}"))
            );
        } else if !ambiguous {
            (self.values[size], self.sources[size]) = (low, Some(input));
        }
        Ok(!ambiguous)
    }

    fn eval(&self, expr: Expr) -> i64 {
        Sizes { schema: self.schema, values: &self.values }.eval(expr)
    }

    fn unknowns(&self, expr: Expr) -> Vec<usize> {
        let mut sizes = size_indices(self.schema, expr);
        sizes.retain(|&size| self.sources[size].is_none());
        sizes
    }

    fn mismatch(&self, input: usize) -> Error {
        let count = Expr::product(&self.signature.inputs[input].shape);
        let mut why = match (self.arguments[input].shape, self.unknowns(count).is_empty()) {
            (Some(_), _) => "which does not match".to_owned(),
            (None, true) => format!("where {} are needed", self.eval(count)),
            (None, false) => format!("which cannot be {count}"),
        };
        for size in size_indices(self.schema, count) {
            if let Some(source) = self.sources[size] {
                let (name, source) =
                    (&self.schema.sizes[size].name, &self.signature.inputs[source].name);
                why += &format!(" (`{source}` makes {name} {})", self.values[size]);
            }
        }
        self.error(input, &why)
    }

    fn error(&self, input: usize, why: &str) -> Error {
        let TensorSpec { name, shape, .. } = &self.signature.inputs[input];
        let given = match &self.arguments[input] {
            Argument { shape: Some(shape), .. } => format!("the shape {shape:?}"),
            Argument { length, .. } => format!("{length} elements"),
        };
        Error::input(format!("`{name}` has the shape {shape:?} but was given {given}, {why}"))
    }
}

/// The sizes that an expression mentions, each once.
fn size_indices(schema: &Schema, expr: Expr) -> Vec<usize> {
    expr.size_names().iter().filter_map(|name| Sizes::index(schema, name.0)).collect()
}

#[cfg(test)]
mod tests {
    use tensorweld_ir::{DType, SizeSpec};

    use super::*;
    use crate::input::Data;

    type Given<'a> = (usize, Option<&'a [usize]>);

    fn sizes() -> (Expr, Expr) {
        (Expr::size("B", 8), Expr::size("T", 16))
    }

    fn infer(shapes: &[&[Expr]], given: &[Given]) -> Result<Vec<i64>, String> {
        let sizes = [("B", 8), ("T", 16)].map(|(name, max)| SizeSpec { name: name.into(), max });
        let schema = Schema { sizes: sizes.into(), ..Schema::default() };
        let spec = |(name, shape): (&str, &&[Expr])| TensorSpec {
            name: name.into(),
            dtype: DType::F32,
            shape: shape.to_vec(),
        };
        let inputs = ["x", "y"].into_iter().zip(shapes).map(spec).collect();
        let signature = Signature { name: "f".into(), inputs, ..Signature::default() };
        let arguments: Vec<_> = given
            .iter()
            .map(|&(length, shape)| Argument { data: Data::Host(&[]), length, shape })
            .collect();
        Shapes::infer(&schema, &signature, &arguments).map(|s| s.sizes).map_err(|e| e.to_string())
    }

    #[test]
    fn sizes_follow_from_any_argument() {
        let (b, t) = sizes();
        assert_eq!(infer(&[&[b, t], &[b]], &[(12, None), (3, None)]), Ok(vec![3, 4]));
        assert_eq!(infer(&[&[b, t + 1]], &[(10, Some(&[2, 5]))]), Ok(vec![2, 4]));
        assert_eq!(infer(&[&[t, t]], &[(49, None)]), Ok(vec![0, 7]));
        assert_eq!(infer(&[&[Expr::from(16) - t]], &[(6, None)]), Ok(vec![0, 10]));
        assert_eq!(infer(&[&[b, 4.into()]], &[(0, None)]), Ok(vec![0, 0]));
    }

    #[test]
    fn errors_name_the_cause() {
        let (b, t) = sizes();
        let fails = |shapes: &[&[Expr]], given: &[Given], text: &str| {
            let message = infer(shapes, given).unwrap_err();
            assert!(message.contains(text), "{message}");
        };
        fails(&[&[b, 4.into()]], &[(10, None)], "10 elements, which cannot be B * 4");
        fails(&[&[b, 4.into()]], &[(400, None)], "makes B 100, past its bound of 8");
        fails(&[&[b], &[b]], &[(3, None), (4, None)], "3 are needed (`x` makes B 3)");
        fails(&[&[b, t]], &[(12, None)], "does not determine B and T; pass its shape");
        fails(&[&[b], &[b, t]], &[(0, None), (0, None)], "does not determine T");
        fails(&[&[b, t]], &[(12, Some(&[12]))], "another number of axes");
        fails(&[&[b, t]], &[(12, Some(&[5, 2]))], "12 elements were given with the shape [5, 2]");
        fails(&[&[b, t]], &[(0, Some(&[0, usize::MAX]))], "`x`");
    }
}

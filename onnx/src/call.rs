//! A node with its operands: what an operator's lowering is given.

use tensorweld_ir::{DType, Expr, Tensor};

use crate::known::Known;
use crate::proto::{Graph, Node};
use crate::scope::Scope;
use crate::value::Value;
use crate::{Result, elements};

/// The largest window, stride or the like. It keeps their products from overflowing.
const LARGEST_SETTING: i64 = 1 << 20;

pub struct Call<'a> {
    pub scope: &'a Scope<'a>,
    pub node: &'a Node,
    inputs: Vec<Option<&'a Value>>,
}

impl<'a> Call<'a> {
    pub fn new(scope: &'a Scope<'a>, node: &'a Node) -> Result<Call<'a>> {
        let input = |name: &String| (!name.is_empty()).then(|| scope.value(name)).transpose();
        Ok(Call { scope, node, inputs: node.input.iter().map(input).collect::<Result<_>>()? })
    }

    pub fn operator(&self) -> &'a str {
        &self.node.op_type
    }

    /// Whether anything reads this output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.output.get(output).is_some_and(|name| !name.is_empty())
    }

    pub fn has(&self, input: usize) -> bool {
        self.value(input).is_ok()
    }

    pub fn value(&self, input: usize) -> Result<&'a Value> {
        self.inputs.get(input).copied().flatten().ok_or_else(|| format!("it lacks input {input}"))
    }

    /// The inputs from this one on.
    pub fn values(&self, first: usize) -> Result<Vec<&'a Value>> {
        (first..self.inputs.len()).map(|input| self.value(input)).collect()
    }

    pub fn tensor(&self, input: usize) -> Result<Tensor> {
        self.value(input).map(Value::tensor)
    }

    pub fn optional(&self, input: usize) -> Option<Tensor> {
        self.tensor(input).ok()
    }

    pub fn known(&self, input: usize) -> Result<&'a Known> {
        self.value(input)?.known().ok_or_else(|| {
            let name = &self.node.input[input];
            format!(
                "`{name}` depends on a tensor's values, but must be known while the crate builds"
            )
        })
    }

    /// An input's integers, which may depend on run-time sizes.
    pub fn sizes(&self, input: usize) -> Result<Vec<Expr>> {
        let sizes = self.known(input)?.sizes();
        sizes.ok_or_else(|| format!("`{}` does not hold integers", self.node.input[input]))
    }

    pub fn integers(&self, input: usize) -> Result<Vec<i64>> {
        self.sizes(input)?.into_iter().map(fixed).collect()
    }

    pub fn floats(&self, input: usize) -> Result<Vec<f64>> {
        let floats = self.known(input)?.floats();
        floats.ok_or_else(|| format!("`{}` depends on a run-time size", self.node.input[input]))
    }

    /// Integers that were an attribute in early opsets, and are an input in later ones.
    pub fn sizes_from(&self, attribute: &str, input: usize) -> Result<Option<Vec<Expr>>> {
        match self.list(attribute) {
            Some(list) => Ok(Some(list.iter().map(|&size| size.into()).collect())),
            None => self.has(input).then(|| self.sizes(input)).transpose(),
        }
    }

    /// The same for distinct axes of a tensor with `rank` of them.
    pub fn axes_from(&self, input: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        let Some(given) = self.sizes_from("axes", input)? else { return Ok(None) };
        let mut axes = Vec::new();
        for &axis in &given {
            let axis = resolve(fixed(axis)?, rank)?;
            if axes.contains(&axis) {
                refuse!("the axes {given:?} name one twice");
            }
            axes.push(axis);
        }
        Ok(Some(axes))
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.node.find(name).map_or(default, |attribute| attribute.i)
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn float(&self, name: &str, default: f64) -> f64 {
        self.node.find(name).map_or(default, |attribute| attribute.f.unwrap_or(0.0).into())
    }

    pub fn text(&self, name: &str, default: &'a str) -> &'a str {
        self.node.find(name).map_or(default, |own| str::from_utf8(&own.s).unwrap_or("not UTF-8"))
    }

    pub fn list(&self, name: &str) -> Option<&'a [i64]> {
        self.node.find(name).map(|attribute| &attribute.ints[..])
    }

    pub fn graph(&self, name: &str) -> Result<&'a Graph> {
        let graph = self.node.find(name).and_then(|attribute| attribute.g.as_ref());
        graph.ok_or_else(|| format!("it lacks `{name}`"))
    }

    pub fn dtype(&self, name: &str, default: DType) -> Result<DType> {
        self.node.find(name).map_or(Ok(default), |attribute| elements::dtype(attribute.i))
    }

    /// The attribute `axis`, of a tensor with `rank` of them.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        resolve(self.int("axis", default), rank)
    }

    /// A positive attribute, such as a number of groups. A default of zero makes it required.
    pub fn count(&self, name: &str, default: i64) -> Result<i64> {
        match self.int(name, default) {
            count @ 1..=LARGEST_SETTING => Ok(count),
            count => refuse!("`{name}` cannot be {count}"),
        }
    }

    /// `length` numbers, each at least the default.
    pub fn settings(&self, name: &str, length: usize, default: i64) -> Result<Vec<i64>> {
        let list = self.list(name).map_or_else(|| vec![default; length], <[i64]>::to_vec);
        if list.len() != length || list.iter().any(|n| !(default..=LARGEST_SETTING).contains(n)) {
            refuse!("`{name}` cannot be {list:?}");
        }
        Ok(list)
    }
}

/// An axis that may count from the last.
pub fn resolve(axis: i64, rank: usize) -> Result<usize> {
    let resolved = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok();
    (resolved.filter(|&axis| axis < rank))
        .ok_or_else(|| format!("a tensor with {rank} axes has no axis {axis}"))
}

/// A size that is the same on every call.
pub fn fixed(size: Expr) -> Result<i64> {
    size.as_const().ok_or_else(|| format!("it needs a fixed number in place of {size}"))
}

/// The elements of a list that must have `N`.
pub fn exactly<T: std::fmt::Debug, const N: usize>(list: Vec<T>) -> Result<[T; N]> {
    list.try_into().map_err(|list| format!("it needs {N} numbers or axes, not {list:?}"))
}

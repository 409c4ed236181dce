//! The types of the functions and methods in the evaluator's tables.
//!
//! A row is `names: type`. A single capital is a type variable and `?` is unknown. A method's first
//! parameter is its receiver. `Collected<T>` and `Total<T>` are whatever such items are collected or
//! summed into. `Variadic<T>` gives a `T` for any arguments.

use super::{Inference, RelationKind, Ty};
use crate::eval::library;

const INT: &str = "
    abs isqrt next_power_of_two signum: Fn<T, T>
    div_ceil div_euclid max min next_multiple_of rem_euclid: Fn<T, T, T>
    saturating_add saturating_sub wrapping_add wrapping_mul wrapping_sub: Fn<T, T, T>
    abs_diff: Fn<T, T, ?>
    checked_sub: Fn<T, T, Option<T>>
    clamp: Fn<T, T, T, T>
    ilog2: Fn<T, u32>
    is_multiple_of: Fn<T, T, bool>
    is_power_of_two: Fn<T, bool>
    pow: Fn<T, u32, T>
    from: Fn<?, T>";

const FLOAT: &str = "
    abs atan cbrt ceil cos exp exp2 exp_m1 floor fract ln ln_1p log10 log2: Fn<T, T>
    recip round signum sin sqrt tan tanh trunc: Fn<T, T>
    atan2 log max min powf: Fn<T, T, T>
    clamp mul_add: Fn<T, T, T, T>
    is_finite is_infinite is_nan: Fn<T, bool>
    powi: Fn<T, i32, T>
    from: Fn<?, f64>";

const BOOL: &str = "
    then: Fn<bool, Fn<T>, Option<T>>
    then_some: Fn<bool, T, Option<T>>";

const STR: &str = "
    len: Fn<str, usize>
    is_empty: Fn<str, bool>
    as_str from: Fn<str, str>
    contains starts_with ends_with: Fn<str, str, bool>
    new: Fn<str>";

const LIST: &str = "
    len: Fn<Vec<T>, usize>
    is_empty: Fn<Vec<T>, bool>
    get get_mut: Fn<Vec<T>, usize, Option<T>>
    first first_mut last last_mut pop: Fn<Vec<T>, Option<T>>
    contains: Fn<Vec<T>, T, bool>
    to_vec as_slice from: Fn<Vec<T>, Vec<T>>
    concat: Fn<Vec<Vec<T>>, Vec<T>>
    split_at: Fn<Vec<T>, usize, Tuple<Vec<T>, Vec<T>>>
    split_first split_last: Fn<Vec<T>, Option<Tuple<T, Vec<T>>>>
    map: Fn<Vec<T>, Fn<T, U>, Vec<U>>
    iter iter_mut into_iter: Fn<Vec<T>, Iter<T>>
    chunks windows: Fn<Vec<T>, usize, Iter<Vec<T>>>
    push: Fn<Vec<T>, T, Tuple>
    insert resize: Fn<Vec<T>, usize, T, Tuple>
    remove: Fn<Vec<T>, usize, T>
    swap: Fn<Vec<T>, usize, usize, Tuple>
    reverse clear: Fn<Vec<T>, Tuple>
    truncate: Fn<Vec<T>, usize, Tuple>
    append extend_from_slice: Fn<Vec<T>, Vec<T>, Tuple>
    extend: Fn<Vec<T>, Iter<T>, Tuple>
    split_off: Fn<Vec<T>, usize, Vec<T>>
    retain: Fn<Vec<T>, Fn<T, bool>, Tuple>
    new: Fn<Vec<T>>
    with_capacity: Fn<usize, Vec<T>>
    from_iter: Fn<Iter<T>, Vec<T>>";

const OPTION: &str = "
    is_some is_none: Fn<Option<T>, bool>
    unwrap: Fn<Option<T>, T>
    expect: Fn<Option<T>, str, T>
    unwrap_or: Fn<Option<T>, T, T>
    unwrap_or_else: Fn<Option<T>, Fn<T>, T>
    map: Fn<Option<T>, Fn<T, U>, Option<U>>
    map_or: Fn<Option<T>, U, Fn<T, U>, U>
    map_or_else: Fn<Option<T>, Fn<U>, Fn<T, U>, U>
    and_then: Fn<Option<T>, Fn<T, Option<U>>, Option<U>>
    is_some_and is_none_or: Fn<Option<T>, Fn<T, bool>, bool>
    filter: Fn<Option<T>, Fn<T, bool>, Option<T>>
    or: Fn<Option<T>, Option<T>, Option<T>>
    zip: Fn<Option<T>, Option<U>, Option<Tuple<T, U>>>
    as_ref as_deref as_mut copied cloned take: Fn<Option<T>, Option<T>>
    replace: Fn<Option<T>, T, Option<T>>
    iter iter_mut into_iter: Fn<Option<T>, Iter<T>>";

const ITERATOR: &str = "
    contains: Fn<Range<T>, T, bool>
    is_empty: Fn<Range<T>, bool>
    len count: Fn<Iter<T>, usize>
    into_iter by_ref copied cloned rev cycle: Fn<Iter<T>, Iter<T>>
    enumerate: Fn<Iter<T>, Iter<Tuple<usize, T>>>
    map: Fn<Iter<T>, Fn<T, U>, Iter<U>>
    filter skip_while take_while: Fn<Iter<T>, Fn<T, bool>, Iter<T>>
    filter_map: Fn<Iter<T>, Fn<T, Option<U>>, Iter<U>>
    flat_map: Fn<Iter<T>, Fn<T, Iter<U>>, Iter<U>>
    flatten: Fn<Iter<Iter<T>>, Iter<T>>
    zip: Fn<Iter<T>, Iter<U>, Iter<Tuple<T, U>>>
    chain: Fn<Iter<T>, Iter<T>, Iter<T>>
    take skip step_by: Fn<Iter<T>, usize, Iter<T>>
    next last min max: Fn<Iter<T>, Option<T>>
    nth: Fn<Iter<T>, usize, Option<T>>
    collect: Fn<Iter<T>, Collected<T>>
    unzip: Fn<Iter<Tuple<T, U>>, Tuple<Collected<T>, Collected<U>>>
    partition: Fn<Iter<T>, Fn<T, bool>, Tuple<Collected<T>, Collected<T>>>
    for_each: Fn<Iter<T>, Fn<T, U>, Tuple>
    fold: Fn<Iter<T>, U, Fn<U, T, U>, U>
    reduce: Fn<Iter<T>, Fn<T, T, T>, Option<T>>
    sum product: Fn<Iter<T>, Total<T>>
    find: Fn<Iter<T>, Fn<T, bool>, Option<T>>
    find_map: Fn<Iter<T>, Fn<T, Option<U>>, Option<U>>
    any all: Fn<Iter<T>, Fn<T, bool>, bool>
    position: Fn<Iter<T>, Fn<T, bool>, Option<usize>>";

/// Of the tensor API, only the results that are not of the owner's own type.
const TENSOR: &str = "
    dtype: Variadic<DType>
    rank: Variadic<usize>
    shape: Variadic<Vec<Dim>>
    size: Variadic<Dim>
    backward: Variadic<Grads>
    chunk routes split: Variadic<Vec<Tensor>>
    max min sort topk: Variadic<Tuple<Tensor, Tensor>>";

const STATE: &str = "
    dtype: Variadic<DType>
    get: Variadic<Tensor>
    is_frozen: Variadic<bool>
    set: Variadic<Tuple>
    shape: Variadic<Vec<Dim>>";

const GRADS: &str = "
    get: Variadic<Option<Tensor>>
    into_iter: Variadic<Iter<Tuple<Param, Tensor>>>
    norm: Variadic<Tensor>
    when: Variadic<Tuple>";

const DIM: &str = "
    bound: Variadic<usize>
    known: Variadic<Option<usize>>";

const DTYPE: &str = "
    is_float: Variadic<bool>
    size: Variadic<usize>";

const JSON: &str = "
    get: Variadic<Option<Json>>
    items: Variadic<Vec<Json>>
    keys: Variadic<Vec<str>>
    usize: Variadic<usize>
    f64: Variadic<f64>
    bool: Variadic<bool>
    string: Variadic<str>";

const ONNX: &str = "
    forward: Variadic<Vec<Tensor>>
    param: Variadic<Param>";

const ANY: &str = "
    clone to_owned as_ref: Fn<T, T>
    to_string: Fn<T, str>
    into: Fn<?, T>
    params: Variadic<Vec<Param>>
    freeze quantize to_dtype: Variadic<Tuple>";

const FREE: &str = "
    Some: Fn<T, Option<T>>
    default: Fn<T>
    drop: Fn<T, Tuple>
    new: Fn<T, T>
    replace: Fn<T, T, T>
    swap: Fn<T, T, Tuple>
    empty: Fn<Iter<T>>
    once repeat: Fn<T, Iter<T>>
    repeat_n: Fn<T, usize, Iter<T>>
    repeat_with: Fn<Fn<T>, Iter<T>>
    grad: Fn<Tensor, T, T>
    scan: Fn<C, X, Fn<C, X, Tuple<C, Y>>, Tuple<C, Y>>
    checkpoint: Fn<T, Fn<T, U>, U>
    cuda_kernel: Fn<str, ?, ?, T, Fn<T, U>, U>
    is_training: Fn<bool>";

/// The rows of a built-in type, and the type of its other functions.
fn rows_of(owner: &str) -> (&'static str, Option<&'static str>) {
    match owner {
        "Tensor" => (TENSOR, Some("Variadic<Tensor>")),
        "Param" => (STATE, Some("Variadic<Param>")),
        "Buffer" => (STATE, Some("Variadic<Buffer>")),
        "Grads" => (GRADS, Some("Variadic<Grads>")),
        "Dim" => (DIM, Some("Variadic<Dim>")),
        "Json" => (JSON, Some("Variadic<Json>")),
        "Onnx" => (ONNX, Some("Variadic<Onnx>")),
        "DType" => (DTYPE, None),
        "f64" => (FLOAT, None),
        "bool" => (BOOL, None),
        "str" | "String" => (STR, None),
        "Vec" => (LIST, None),
        "Option" => (OPTION, None),
        "Range" | "Iterator" => (ITERATOR, None),
        _ if library::is_number(owner) => (INT, None),
        _ => ("", None),
    }
}

fn find(rows: &'static str, name: &str) -> Option<&'static str> {
    let mut rows = rows.lines().filter_map(|row| row.split_once(':'));
    rows.find(|(names, _)| names.split(' ').any(|own| own == name)).map(|(_, ty)| ty)
}

pub(super) fn method(owner: &str, name: &str) -> Option<&'static str> {
    let (rows, usual) = rows_of(owner);
    match library::methods(owner).any(|(known, _)| *known == name) {
        true => find(rows, name).or(usual),
        false => find(ANY, name),
    }
}

/// The type of `owner::name`.
pub(super) fn function(owner: &str, name: &str) -> Option<&'static str> {
    let (rows, usual) = rows_of(owner);
    match library::functions(owner).any(|(known, _)| *known == name) {
        true => find(rows, name).or(usual).or_else(|| find(FREE, name)),
        false => method(owner, name),
    }
}

impl Inference<'_> {
    /// A row's type, with new variables.
    pub(super) fn parsed(&mut self, text: Option<&'static str>) -> Ty {
        text.map_or(Ty::Unknown, |mut text| self.parse(&mut text, &mut Vec::new()))
    }

    fn parse(&mut self, text: &mut &'static str, variables: &mut Vec<(&'static str, Ty)>) -> Ty {
        let (name, rest) = text.split_at(text.find(['<', ',', '>']).unwrap_or(text.len()));
        let (name, mut arguments) = (name.trim(), Vec::new());
        *text = rest;
        if text.starts_with('<') {
            while let Some(rest) = text.strip_prefix(['<', ',']) {
                *text = rest;
                arguments.push(self.parse(text, variables));
            }
            *text = &text[1..];
        }
        match name {
            "?" => Ty::Unknown,
            "Collected" | "Total" => {
                let kind =
                    if name == "Total" { RelationKind::Total } else { RelationKind::Collect };
                let target = self.table.fresh();
                self.relate(kind, target.clone(), arguments.remove(0));
                target
            }
            _ if let Some((_, known)) = variables.iter().find(|(own, _)| *own == name) => {
                known.clone()
            }
            _ if name.len() == 1 => {
                variables.push((name, self.table.fresh()));
                variables[variables.len() - 1].1.clone()
            }
            _ if arguments.is_empty() => Ty::plain(name),
            _ => Ty::named(name, arguments),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_has_a_type() {
        let owners = "usize f64 bool String Vec Option Range DType Box Default mem iter ";
        for owner in owners.split(' ') {
            let rows = library::methods(owner).chain(library::functions(owner));
            for (name, _) in rows.chain(library::common_methods()) {
                assert!(function(owner, name).is_some(), "`{owner}::{name}` has no type");
            }
        }
    }
}

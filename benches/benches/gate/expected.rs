//! PyTorch's results from the same weights and inputs, which `peers/follow.py` records.

use std::collections::BTreeMap;

use serde::Deserialize;
use tensorweld_benches::Series;

#[derive(Deserialize)]
struct Expected {
    /// A fraction of the largest number in each series.
    tolerance: f32,
    series: Series,
}

pub fn check(kind: &str, name: &str, observed: &Series) -> Result<(), String> {
    let all: BTreeMap<String, Expected> =
        serde_json::from_str(include_str!("../../expected.json")).map_err(|e| e.to_string())?;
    let Some(Expected { tolerance, series }) = all.get(&format!("{kind}/{name}")) else {
        return Err("benches/expected.json has no results for it; see peers/follow.py".to_owned());
    };
    for (label, wanted) in series {
        let allowed = tolerance * wanted.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
        let got = observed.get(label).map_or(&[][..], Vec::as_slice);
        let agrees = |(got, wanted): (&f32, &f32)| (got - wanted).abs() <= allowed;
        if got.len() != wanted.len() || !got.iter().zip(wanted).all(agrees) {
            return Err(format!("`{label}` is {got:?}, but PyTorch's is {wanted:?}"));
        }
    }
    Ok(())
}

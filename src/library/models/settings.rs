/// Checks of a `config.json`. A setting that is absent has its usual value, as in transformers.
#[tensorweld::model]
pub mod settings {
    use tensorweld::prelude::*;

    /// Refuses a setting that is none of `known`, which are written as JSON.
    pub fn require(json: &Json, key: &str, known: &[&str]) {
        let Some(value) = json.get(key) else { return };
        let all = known[1..].iter().fold(known[0].to_string(), |all, it| all + " or " + it);
        assert!(
            known.contains(&value.to_string().as_str()),
            "`{key}` is {value}, but this network computes only what {all} does"
        );
    }

    /// Refuses a setting that is another number.
    pub fn require_number(json: &Json, key: &str, known: f64) {
        if json.get(key).is_some_and(|value| value.f64() != known) {
            require(json, key, &[&known.to_string()]);
        }
    }

    /// Refuses weights that were quantised by another library.
    pub fn require_unquantized(json: &Json) {
        assert!(
            json.get("quantization_config").is_none(),
            "`quantization_config` is set, but this network reads only plain weights; load those \
             and `quantize` them"
        );
    }
}

//! Ranks sentences by how near they are in meaning to a query.
//!
//! ```text
//! cargo run --release --example embed -- --query "How do I bake bread?" --sentences FILE
//! ```

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::Value;
use tensorweld::{Device, model, models::mappings};
use tensorweld_pretrained::{Result, Source};
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";
const SENTENCES: &str = "The oven must be hot before the dough goes in.
A violin has four strings.
Knead the flour and water, and let it rise overnight.
The train to Lisbon leaves at noon.
Borrowing rules keep Rust programs free of data races.";

#[model]
mod encoder {
    use tensorweld::models::bert::{Bert, Config};
    use tensorweld::prelude::*;

    pub const CONFIG: &str = include_str!("../configs/minilm-l6.json");
    pub const BATCH: usize = 32;
    pub const LENGTH: usize = 256;
    const B: Dim = Dim::up_to(BATCH);
    const T: Dim = Dim::up_to(LENGTH);

    #[init]
    fn init() -> Bert {
        Bert::new(Config::from_json(&Json::parse(CONFIG)))
    }

    #[forward]
    fn embed(bert: &Bert, ids: Tensor![i64; B, T], keep: Tensor![bool; B, T]) -> Tensor {
        bert.embed(ids, keep)
    }
}

/// Prints the sentences that are nearest to a query, with their cosine similarities.
#[derive(clap::Parser)]
struct Options {
    #[arg(long, default_value = "How do I bake bread?")]
    query: String,
    /// A sentence on each line [default: five examples]
    #[arg(long, value_name = "FILE")]
    sentences: Option<PathBuf>,
    /// How many to print
    #[arg(long, default_value_t = 5)]
    top: usize,
    /// A Hugging Face name or a folder, with MiniLM-L6's architecture
    #[arg(long, default_value = MINILM)]
    model: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: String,
}

struct Embedder {
    model: encoder::Model,
    tokenizer: Tokenizer,
    lowers_case: bool,
}

/// Refuses a model that sentence-transformers would not embed as the mean of its hidden states.
/// Without a `modules.json`, it would.
fn check_pooling(source: &Source) -> Result<()> {
    let refuse = |what: String| {
        Err(format!(
            "`{}` has {what}, but this program takes the mean of the hidden states",
            source.name()
        )
        .into())
    };
    for module in source.optional_json("modules.json")?.as_array().into_iter().flatten() {
        let [kind, folder] = ["type", "path"].map(|key| module[key].as_str().unwrap_or_default());
        match kind.strip_prefix("sentence_transformers.").and_then(|kind| kind.rsplit('.').next()) {
            Some("Transformer" | "Normalize") => continue,
            Some("Pooling") => {}
            _ => return refuse(format!("the module `{kind}`")),
        }
        let pooling = source.json(&format!("{folder}/config.json"))?;
        for (key, value) in pooling.as_object().into_iter().flatten() {
            // A mean over the root of the length has the same direction.
            let is_mean = |mode: &Value| mode.as_str().is_some_and(|it| it.starts_with("mean"));
            let agrees = match key.strip_prefix("pooling_mode") {
                Some("") => {
                    is_mean(value) || value.as_array().is_some_and(|all| all.iter().all(is_mean))
                }
                Some(mode) => mode.starts_with("_mean") || value == false,
                None => true,
            };
            if !agrees {
                return refuse(format!("{key} = {value}"));
            }
        }
    }
    match &source.optional_json("config_sentence_transformers.json")?["default_prompt_name"] {
        Value::Null => Ok(()),
        name => refuse(format!("default_prompt_name = {name}")),
    }
}

impl Embedder {
    fn new(source: &Source, device: &Device) -> Result<Self> {
        source.check_config(encoder::CONFIG)?;
        check_pooling(source)?;
        let (mut tokenizer, settings) =
            (source.tokenizer()?, source.optional_json("sentence_bert_config.json")?);
        let max_length =
            settings["max_seq_length"].as_f64().map_or(usize::MAX, |most| most as usize);
        let truncation = TruncationParams {
            max_length: max_length.clamp(3, encoder::LENGTH),
            ..Default::default()
        };
        tokenizer.with_padding(Some(PaddingParams::default())).with_truncation(Some(truncation))?;
        let builder =
            encoder::Model::builder().checkpoint_with(source.weights()?, &mappings::bert());
        Ok(Self {
            model: builder.build(device)?,
            tokenizer,
            lowers_case: settings["do_lower_case"] == true,
        })
    }

    /// A vector of length one for each sentence. Each batch is padded to its longest.
    fn embed(&mut self, sentences: &[&str]) -> Result<Vec<Vec<f32>>> {
        let mut vectors = Vec::new();
        for batch in sentences.chunks(encoder::BATCH) {
            let cased =
                |text: &&str| if self.lowers_case { text.to_lowercase() } else { text.to_string() };
            let rows = self.tokenizer.encode_batch(batch.iter().map(cased).collect(), true)?;
            let ids: Vec<u32> = rows.iter().flat_map(|row| row.get_ids()).copied().collect();
            let keep: Vec<bool> =
                rows.iter().flat_map(|row| row.get_attention_mask()).map(|&x| x == 1).collect();
            let embedded = self.model.embed((ids, [rows.len(), rows[0].len()]), keep)?;
            vectors.extend(embedded.to_vec()?.chunks(embedded.shape()[1]).map(<[f32]>::to_vec));
        }
        Ok(vectors)
    }
}

fn search(options: Options) -> Result<()> {
    let text = match &options.sentences {
        Some(path) => {
            std::fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))?
        }
        None => SENTENCES.to_owned(),
    };
    let lines = text.trim_start_matches('\u{feff}').lines();
    let sentences: Vec<&str> = lines.filter(|line| !line.trim().is_empty()).collect();
    if sentences.is_empty() {
        return Err("there are no sentences to search".into());
    }
    let device = tensorweld_pretrained::device(&options.device)?;
    let mut embedder = Embedder::new(&Source::new(&options.model), &device)?;
    let query = embedder.embed(&[&options.query])?.concat();
    let similarity = |vector: &Vec<f32>| vector.iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
    let mut ranked: Vec<(f32, &str)> =
        embedder.embed(&sentences)?.iter().map(similarity).zip(sentences).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked
        .iter()
        .take(options.top)
        .for_each(|(score, sentence)| println!("{score:6.3}  {sentence}"));
    Ok(())
}

fn main() -> ExitCode {
    tensorweld_pretrained::run(search)
}

#[test]
#[ignore = "downloads the weights"]
fn published_minilm_matches_transformers() -> Result<()> {
    let wanted = tensorweld_pretrained::reference("minilm");
    let sentences: Vec<&str> =
        wanted["sentences"].as_array().unwrap().iter().flat_map(|s| s.as_str()).collect();
    let vectors = Embedder::new(&Source::new(MINILM), &Device::cpu())?.embed(&sentences)?;
    tensorweld_pretrained::assert_matches(&vectors.concat(), 11, &wanted["vectors"]);
    Ok(())
}

#[test]
fn another_pooling_is_refused() {
    let check = |module: &str, pooling: &str| {
        let folder = tempfile::tempdir().unwrap();
        let modules = serde_json::json!([{"path": "1", "type": format!("sentence_transformers.models.{module}")}]);
        std::fs::write(folder.path().join("modules.json"), modules.to_string()).unwrap();
        std::fs::create_dir(folder.path().join("1")).unwrap();
        std::fs::write(folder.path().join("1/config.json"), pooling).unwrap();
        check_pooling(&Source::new(folder.path().to_str().unwrap())).map_err(|it| it.to_string())
    };
    check("Pooling", r#"{"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}"#)
        .unwrap();
    check("Pooling", r#"{"pooling_mode": "mean"}"#).unwrap();
    assert!(check("Pooling", r#"{"pooling_mode_cls_token": true}"#).unwrap_err().contains("cls"));
    assert!(check("Pooling", r#"{"pooling_mode": ["mean", "max"]}"#).unwrap_err().contains("max"));
    assert!(check("Dense", "{}").unwrap_err().contains("Dense"));
}

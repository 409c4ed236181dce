use tensorweld::Device;
use tensorweld_pretrained::{Source, assert_matches, reference};
use tokenizers::Tokenizer;

use super::{LanguageModel, Writer, adapter, models};

fn greedy(
    model: &mut dyn LanguageModel,
    tokenizer: &Tokenizer,
    prompt: &str,
    tokens: usize,
) -> super::Result<String> {
    let mut output = Vec::new();
    Writer { model, tokenizer, read: 0, temperature: 0.0 }.extend(prompt, tokens, &mut output)?;
    Ok(String::from_utf8(output)?)
}

fn check(model: &mut dyn LanguageModel, tokenizer: &Tokenizer, name: &str) {
    let wanted = reference(name);
    let prompt = wanted["prompt"].as_str().unwrap();
    let (_, logits) =
        model.prefill(tokenizer.encode(prompt, false).unwrap().get_ids(), 0, 0.0).unwrap();
    assert_matches(&logits.to_vec().unwrap(), 499, &wanted["logits"]);
    assert_eq!(greedy(model, tokenizer, prompt, 24).unwrap(), wanted["text"]);
}

#[test]
#[ignore = "downloads the weights"]
fn published_gpt2_matches_transformers() {
    let source = Source::new("gpt2");
    let (mut model, tokenizer) =
        (models::load_gpt2(&source, &Device::cpu(), 0).unwrap(), source.tokenizer().unwrap());
    check(&mut model, &tokenizer, "gpt2");
    let error = greedy(&mut model, &tokenizer, &" a".repeat(1025), 1).unwrap_err().to_string();
    assert!(error.contains("1025 tokens") && error.contains("1024"), "{error}");
}

#[test]
#[ignore = "downloads the weights"]
fn published_smollm2_matches_transformers_also_on_threads_and_with_an_adapter() {
    let source = Source::new("smollm2-135m");
    let (mut model, tokenizer) =
        (models::load_smollm2(&source, &Device::cpu(), 0).unwrap(), &source.tokenizer().unwrap());
    check(&mut model, tokenizer, "smollm2");

    let prompts = ["One, two,", "Water boils at", "def add(a, b):", "She opened the"];
    let alone = prompts.map(|prompt| greedy(&mut model, tokenizer, prompt, 4).unwrap());
    let together = std::thread::scope(|scope| {
        let threads = prompts.map(|prompt| {
            let mut fork = model.fork().unwrap();
            scope.spawn(move || greedy(&mut fork, tokenizer, prompt, 4).unwrap())
        });
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, alone);

    adapter::merge(&mut model, &Source::new(concat!(env!("CARGO_MANIFEST_DIR"), "/adapter")))
        .unwrap();
    check(&mut model, tokenizer, "adapted");
}

#[test]
fn a_model_with_other_settings_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), "\u{feff}{\"rope_theta\": 5e5}\r\n").unwrap();
    let source = Source::new(folder.path().to_str().unwrap());
    let error = models::load_smollm2(&source, &Device::cpu(), 0).unwrap_err().to_string();
    assert!(error.contains("rope_theta = 500000"), "{error}");
}

#[test]
fn a_setting_that_only_one_file_has_counts() {
    let check = |built: &str, key: &str, value: Option<&str>| {
        let mut config: serde_json::Map<_, _> = serde_json::from_str(built).unwrap();
        config.remove(key);
        let added = value.map(|value| format!("{{\"{key}\": {value},")).unwrap_or("{".into());
        let folder = tempfile::tempdir().unwrap();
        let text = serde_json::to_string(&config).unwrap().replacen('{', &added, 1);
        std::fs::write(folder.path().join("config.json"), text).unwrap();
        Source::new(folder.path().to_str().unwrap())
            .check_config(built)
            .map_err(|it| it.to_string())
    };
    let (llama, gpt2) = (models::smollm2::CONFIG, models::gpt2::CONFIG);
    for (built, key, value, named) in [
        (llama, "rope_theta", None, "rope_base: 10000.0"),
        (llama, "tie_word_embeddings", None, "tied: false"),
        (llama, "head_dim", Some("32"), "head_width: 32"),
        (llama, "model_type", Some("\"granite\""), "granite"),
        (gpt2, "scale_attn_weights", Some("false"), "scale_attn_weights"),
    ] {
        let error = check(built, key, value).unwrap_err();
        assert!(error.contains(named), "{error}");
    }
    check(llama, "best_loss", Some("NaN")).unwrap();
    check(llama, "hidden_size", Some("576.0")).unwrap();
    check(gpt2, "resid_pdrop", Some("0.1")).unwrap();
}

#[test]
fn only_a_plain_adapter_is_merged() {
    let plain: serde_json::Value =
        serde_json::from_str(include_str!("../../adapter/adapter_config.json")).unwrap();
    assert_eq!(adapter::alpha(&plain).unwrap(), 24.0);
    let changes = serde_json::json!([
        ["init_lora_weights", "pissa_niter_4"],
        ["init_lora_weights", "olora"],
        ["peft_type", "ADALORA"],
        ["use_dora", true],
        ["layer_replication", [[0, 2]]],
        ["alora_invocation_tokens", [5]],
    ]);
    for (key, value) in serde_json::from_value::<Vec<(String, serde_json::Value)>>(changes).unwrap()
    {
        let mut config = plain.clone();
        config[&key] = value;
        assert!(adapter::alpha(&config).unwrap_err().to_string().contains(&key));
    }
}

//! GGUF files, as llama.cpp's tools wrote them for `gguf_files.py`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tensorweld::gguf::Gguf;
use tensorweld::models::decoder::Config;
use tensorweld::models::read_config;
use tensorweld::{Device, ErrorKind};
use tokenizers::Tokenizer;

use crate::families::{Run, check_against_transformers, net::Family, settings};

const PARTS: [&str; 2] = ["mixed-00001-of-00002.gguf", "mixed-00002-of-00002.gguf"];

fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gguf_files").join(name)
}

fn config(path: &Path) -> Value {
    serde_json::from_str(&Gguf::open(path).unwrap().config().unwrap()).unwrap()
}

#[test]
fn each_family_has_the_weights_and_the_settings_that_it_was_converted_from() {
    let divisors = config(&file("llama.gguf"))["rope_scaling"].take();
    // Llama 3's formula, for wavelengths of 6, 20, 63 and 199 positions.
    let wanted = [1.0, 1.2004, 2.7691, 4.0];
    let got = divisors["short_factor"].as_array().unwrap().iter().map(|own| own.as_f64().unwrap());
    assert!(got.zip(wanted).all(|(got, wanted)| (got - wanted).abs() < 1e-3), "{divisors}");
    let mut gemma3: Value =
        serde_json::from_slice(&fs::read(file("../families/gemma3/config.json")).unwrap()).unwrap();
    gemma3["text_config"]["query_pre_attn_scalar"] = 16.into();
    // The changes are what a file cannot say, or says in another way.
    for (family, name, changes) in [
        (Family::Llama, "llama", json!({"rope_scaling": divisors, "rope_theta": 100})),
        (Family::Qwen3, "qwen3", json!({})),
        (Family::Gemma2, "gemma2", json!({"query_pre_attn_scalar": 16})),
        (Family::Gemma3, "gemma3", gemma3),
        (Family::Phi3, "phi3", json!({})),
        (Family::Smollm3, "smollm3", json!({})),
        (Family::Mixtral, "mixtral", json!({})),
        (Family::Qwen2Moe, "qwen2_moe", json!({})),
        (Family::GraniteMoe, "granitemoe", json!({})),
        (Family::Qwen35, "qwen3_5", json!({})),
        (Family::Qwen35Moe, "qwen3_5_moe", json!({})),
    ] {
        let path = file(&format!("{name}.gguf"));
        check_against_transformers(family, name, &path);
        let mut own = config(&path);
        assert_eq!(own["tensor_types"].take()["model.embed_tokens.weight"], "BF16");
        if name == "gemma3" {
            // As in every published Gemma 3, each sixth layer is taken to see the whole context.
            assert_eq!(own["layer_types"][1].take(), "sliding_attention");
            own["layer_types"][1] = "full_attention".into();
        }
        own["dtype"] = "bfloat16".into();
        let got = read_config(&own.to_string(), |json| format!("{:?}", Config::from_json(json)));
        assert_eq!(in_f32(&got.unwrap()), in_f32(&settings(name, changes).unwrap()), "{name}");
    }
}

/// The text with each number as a file holds it.
fn in_f32(text: &str) -> String {
    let word =
        |word: &str| word.parse::<f64>().map_or(word.to_owned(), |own| (own as f32).to_string());
    Vec::from_iter(text.split([' ', ',', '(', ')', '[', ']']).map(word)).join(" ")
}

#[tensorweld::model(only = cpu)]
mod mixed {
    use tensorweld::models::decoder::{Config, Decoder, Mlp};
    use tensorweld::prelude::*;

    pub const CONFIG: &str = include_str!("../gguf_files/mixed.json");
    const FLOATS: &str = r#"{
        "model_type": "llama", "vocab_size": 24, "hidden_size": 256, "intermediate_size": 32, "head_dim": 16,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 12,
        "tensor_types": {"lm_head.weight": "F32"}
    }"#;
    const T: Dim = Dim::up_to(12);

    #[derive(Clone, Copy)]
    pub enum Stored {
        AsInFile,
        Floats,
        /// As `--quantize` makes a file of floats.
        Quantised,
    }

    #[init]
    fn init(stored: Stored) -> Decoder {
        let text = match stored {
            Stored::AsInFile => CONFIG,
            Stored::Floats | Stored::Quantised => FLOATS,
        };
        let mut config = Config::from_json(&Json::parse(text));
        config.quantization = matches!(stored, Stored::Quantised).then_some(Quantization::Q8_0);
        Decoder::new(config, DType::F32)
    }

    #[forward]
    fn logits(net: &Decoder, ids: Tensor![i64; 1, T]) -> Tensor {
        net.forward(ids)
    }

    #[forward]
    fn weights(net: &Decoder) -> Tensor {
        let block = &net.model.layers[0];
        let (Some(own), Mlp::Dense { gate_proj, up_proj, down_proj }) =
            (&block.self_attn, &block.mlp)
        else {
            panic!("it is a Llama")
        };
        let mut all = vec![net.model.embed_tokens.weight, net.lm_head.weight, own.o_proj.weight];
        all.extend([gate_proj, up_proj, down_proj].map(|layer| layer.weight));
        all.extend(
            [&own.q_proj, &own.k_proj, &own.v_proj].map(|layer| layer.as_ref().unwrap().weight),
        );
        Tensor::cat(all.iter().map(|own| own.get().flatten(0, -1)), 0)
    }
}

fn load(stored: mixed::Stored, path: &Path) -> tensorweld::Result<mixed::Model> {
    mixed::Model::builder(stored).checkpoint(path).build(&Device::cpu())
}

#[test]
fn every_type_is_read_exactly_whether_it_is_kept_or_widened() {
    let settings = config(&file(PARTS[1]));
    assert_eq!(settings, serde_json::from_str::<Value>(mixed::CONFIG).unwrap());
    for kind in ["Q8_0", "Q5_0", "Q4_0", "Q6_K", "Q5_K", "Q4_K"] {
        assert!(settings["tensor_types"].as_object().unwrap().values().any(|own| own == kind));
    }
    let run = Run::of(&fs::read(file("mixed.run")).unwrap());
    let mut floats = load(mixed::Stored::Floats, &file(PARTS[0])).unwrap();
    run.check(0, &floats.logits(&run.ids[..]).unwrap().to_vec().unwrap());

    let mut kept = load(mixed::Stored::AsInFile, &file(PARTS[1])).unwrap();
    assert!(
        kept.weights().unwrap().to_vec().unwrap() == floats.weights().unwrap().to_vec().unwrap()
    );
    // Its products round their other operands to eight bits.
    let wanted = run.logits.concat();
    for length in [1, run.ids.len()] {
        let got = kept.logits(&run.ids[..length]).unwrap().to_vec().unwrap();
        let [error, size] = [1.0, 0.0].map(|own| {
            got.iter().zip(&wanted).map(|(got, x)| (got * own - x).powi(2)).sum::<f32>()
        });
        assert!((error / size).sqrt() < 0.04, "{error} against {size}");
    }
}

#[test]
fn matrices_that_are_listed_as_floats_are_quantised_if_asked() {
    let [mut floats, mut quantised] = [mixed::Stored::Floats, mixed::Stored::Quantised]
        .map(|stored| load(stored, &file(PARTS[0])).unwrap());
    assert!(quantised.names().any(|name| name == "lm_head.weight.scale"));
    let [exact, got] =
        [&mut floats, &mut quantised].map(|own| own.weights().unwrap().to_vec().unwrap());
    let step = exact.iter().fold(0.0, |largest, x| x.abs().max(largest)) / 127.0;
    assert!(exact.iter().zip(got).all(|(exact, got)| (exact - got).abs() <= step));
}

/// The bytes with the first `old` replaced.
fn patched(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|own| own == old).unwrap();
    [&bytes[..at], new, &bytes[at + old.len()..]].concat()
}

/// As a file has it.
fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn opened(bytes: &[u8]) -> Result<Gguf, tensorweld::gguf::Error> {
    let scratch = tempfile::NamedTempFile::new().unwrap();
    fs::write(&scratch, bytes).unwrap();
    Gguf::open(&scratch)
}

#[test]
fn tokens_are_those_of_llama_cpp() {
    let wanted: Value = serde_json::from_slice(&fs::read(file("tokens.json")).unwrap()).unwrap();
    let (sample, bpe) = (wanted["text"].as_str().unwrap(), fs::read(file("bpe.gguf")).unwrap());
    for (name, ids) in wanted["ids"].as_object().unwrap() {
        let is_bpe = name != "sentencepiece";
        let gguf = match is_bpe {
            true => opened(&patched(&bpe, &text("gpt-2"), &text(name))).unwrap(),
            false => Gguf::open(file("sentencepiece.gguf")).unwrap(),
        };
        let tokenizer = Tokenizer::from_bytes(gguf.tokenizer().unwrap()).unwrap();
        assert_eq!(&json!(tokenizer.encode(sample, true).unwrap().get_ids()), ids, "{name}");
        let plain = &sample[3..sample.find("<|").unwrap()];
        let ids = tokenizer.encode(format!("{plain}<|im_end|>"), true).unwrap();
        assert_eq!(tokenizer.decode(ids.get_ids(), true).unwrap(), plain, "{name}");
        assert_eq!((gguf.start_token(), gguf.end_token()), (Some("<s>"), Some("</s>")));
        assert!(gguf.chat_template().unwrap().starts_with("{{ bos_token }}"));
    }
    for (old, new) in [("gpt-2", "falcon"), ("gpt2", "rwkv")] {
        let error =
            opened(&patched(&bpe, &text(old), &text(new))).unwrap().tokenizer().unwrap_err();
        assert!(error.to_string().contains(&format!("`{new}`")), "{error}");
    }
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = PARTS.map(|name| fs::read(file(name)).unwrap());
    let mut model = load(mixed::Stored::AsInFile, &file(PARTS[0])).unwrap();
    let before = model.weights().unwrap().to_vec().unwrap();
    let mut refuses = |bytes: &[u8], blamed: &str| {
        fs::write(folder.path().join(PARTS[0]), bytes).unwrap();
        let error = model.load(folder.path()).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Checkpoint && error.to_string().contains(blamed),
            "{error}"
        );
    };
    refuses(&first, PARTS[1]);
    fs::write(folder.path().join(PARTS[1]), &second[..second.len() - 40]).unwrap();
    refuses(&first, "cut short");
    fs::write(folder.path().join(PARTS[1]), &second).unwrap();
    refuses(&second, "not part 1");
    refuses(&first[..300], "cut short");
    refuses(&patched(&first, b"GGUF\x03", b"GGUF\x01"), "version 1");
    refuses(&patched(&first, &text("llama"), &text("mamba")), "`mamba`");
    refuses(&patched(&first, b"attn_k.", b"attn_j."), "`blk.0.attn_j.weight`");
    let kind = |number: u8| {
        [
            &b"token_embd.weight\x02\0\0\0"[..],
            &256u64.to_le_bytes(),
            &24u64.to_le_bytes(),
            &[number],
        ]
        .concat()
    };
    refuses(&patched(&first, &kind(13), &kind(10)), "`token_embd.weight` is Q2_K");
    refuses(&fs::read(file("qwen3.gguf")).unwrap(), "where [24, 256] is needed");
    assert!(model.weights().unwrap().to_vec().unwrap() == before);
}

#[test]
fn a_damaged_header_is_an_error_or_harmless() {
    let (scratch, mut random) =
        (tempfile::NamedTempFile::new().unwrap(), fastrand::Rng::with_seed(1));
    let mut refused = 0;
    for (name, header) in [("llama", 1800), ("qwen3_5_moe", 3000), ("sentencepiece", 900)] {
        let whole = fs::read(file(&format!("{name}.gguf"))).unwrap();
        for _ in 0..400 {
            let (mut bytes, at) = (whole.clone(), random.usize(..header));
            bytes[at..at + random.usize(1..5)].fill([0, 1, 127, 255][random.usize(..4)]);
            fs::write(&scratch, bytes).unwrap();
            let read = Gguf::open(&scratch).and_then(|gguf| gguf.config().or(gguf.tokenizer()));
            refused += usize::from(read.is_err());
        }
    }
    assert!((300..1200).contains(&refused), "{refused}");
}

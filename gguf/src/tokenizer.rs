//! A file's vocabulary as the `tokenizers` crate reads one, and its special tokens.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::metadata::Metadata;
use crate::{Error, Gguf, Result};

/// The types of tokens.
const NORMAL: f32 = 1.0;
const UNKNOWN: f32 = 2.0;
const CONTROL: f32 = 3.0;
const USER_DEFINED: f32 = 4.0;

/// A file names at most three tokens that end a text, and converters often leave these out.
const ENDS: [&str; 8] = [
    "</s>",
    "<end_of_turn>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
];

struct Vocabulary<'a> {
    gguf: &'a Gguf,
    tokens: &'a [String],
    /// One for each token.
    types: Vec<f32>,
}

/// What differs between the kinds of tokenizer.
struct Steps {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    /// Without its vocabulary.
    model: Value,
    adds_start: bool,
}

impl Gguf {
    /// The text of the model's `tokenizer.json`.
    pub fn tokenizer(&self) -> Result<String> {
        let vocabulary = Vocabulary::of(self)?;
        let Steps { normalizer, pre_tokenizer, decoder, mut model, adds_start } = match self
            .metadata
            .needed("tokenizer.ggml.model", Metadata::text)?
        {
            "gpt2" => vocabulary.byte_level()?,
            "llama" => vocabulary.sentencepiece()?,
            other => {
                return Err(Error(format!(
                    "its tokenizer is `{other:.100}`, but only `gpt2` (byte-level BPE) and `llama` (SentencePiece) are read"
                )));
            }
        };
        model["vocab"] = vocabulary.tokens.iter().zip(0u32..).collect();
        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": vocabulary.added()?,
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer,
            "post_processor": vocabulary.post_processor(adds_start)?,
            "decoder": decoder,
            "model": model,
        });
        Ok(tokenizer.to_string())
    }

    /// The Jinja template that turns a conversation into a prompt.
    pub fn chat_template(&self) -> Option<&str> {
        self.metadata.text("tokenizer.chat_template").ok()?
    }

    /// What the chat template calls `bos_token`.
    pub fn start_token(&self) -> Option<&str> {
        self.token("bos")
    }

    /// What the chat template calls `eos_token`.
    pub fn end_token(&self) -> Option<&str> {
        self.token("eos")
    }

    fn token(&self, role: &str) -> Option<&str> {
        let tokens = self.metadata.texts("tokenizer.ggml.tokens").ok()??;
        Some(tokens.get(self.token_id(role).ok()??)?)
    }

    pub(crate) fn token_id(&self, role: &str) -> Result<Option<usize>> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let count = self.metadata.texts("tokenizer.ggml.tokens")?.map_or(usize::MAX, <[_]>::len);
        match self.metadata.size(&key)? {
            Some(id) if id >= count => {
                Err(Error(format!("its `{key}` is {id}, but it has {count} tokens")))
            }
            id => Ok(id),
        }
    }

    /// The tokens that end a text or a turn.
    pub(crate) fn stop_tokens(&self) -> Result<Vec<usize>> {
        let named = [self.token_id("eos")?, self.token_id("eot")?, self.token_id("eom")?];
        let mut known = Vec::new();
        if self.metadata.0.contains_key("tokenizer.ggml.tokens") {
            let Vocabulary { tokens, types, .. } = Vocabulary::of(self)?;
            known.extend(
                (0..tokens.len())
                    .filter(|&id| types[id] != NORMAL && ENDS.contains(&&tokens[id][..])),
            );
        }
        let mut all = Vec::new();
        for id in named.into_iter().flatten().chain(known) {
            all.extend((!all.contains(&id)).then_some(id));
        }
        Ok(all)
    }
}

impl<'a> Vocabulary<'a> {
    fn of(gguf: &'a Gguf) -> Result<Self> {
        let tokens = gguf.metadata.needed("tokenizer.ggml.tokens", Metadata::texts)?;
        let mut own = Vocabulary { gguf, tokens, types: Vec::new() };
        own.types = own.for_each_token("token_type", NORMAL)?;
        Ok(own)
    }

    fn for_each_token(&self, name: &str, usual: f32) -> Result<Vec<f32>> {
        let (key, count) = (format!("tokenizer.ggml.{name}"), self.tokens.len());
        match self.gguf.metadata.numbers(&key)? {
            Some(list) if list.len() != count => {
                Err(Error(format!("its `{key}` has {} items, for {count} tokens", list.len())))
            }
            list => Ok(list.map_or_else(|| vec![usual; count], <[_]>::to_vec)),
        }
    }

    fn flag(&self, name: &str, usual: bool) -> Result<bool> {
        Ok(self.gguf.metadata.flag(&format!("tokenizer.ggml.{name}"))?.unwrap_or(usual))
    }

    /// The tokens that are cut out of a text before the rest is merged.
    fn added(&self) -> Result<Vec<Value>> {
        let text = |key| self.gguf.metadata.text(key);
        // Phi-3's markers swallow the white space after them. No file says so.
        let strips = (text("general.architecture")?, text("tokenizer.ggml.model")?)
            == (Some("phi3"), Some("llama"));
        let all = self.tokens.iter().zip(&self.types).zip(0u32..);
        let added = all.filter(|((token, kind), _)| {
            [UNKNOWN, CONTROL, USER_DEFINED].contains(kind) && !token.is_empty()
        });
        let describe = |((token, &kind), id): ((&String, &f32), u32)| {
            json!({
                "id": id,
                "content": token,
                "single_word": false,
                "lstrip": false,
                "rstrip": strips && !["<unk>", "<s>", "<|endoftext|>"].contains(&&token[..]),
                "normalized": false,
                "special": kind != USER_DEFINED || ENDS.contains(&&token[..]),
            })
        };
        Ok(added.map(describe).collect())
    }

    fn post_processor(&self, adds_start: bool) -> Result<Value> {
        let (mut special, mut around) = (json!({}), [None, None]);
        for (marker, (role, usual)) in around.iter_mut().zip([("bos", adds_start), ("eos", false)])
        {
            if let (true, Some(id)) =
                (self.flag(&format!("add_{role}_token"), usual)?, self.gguf.token_id(role)?)
            {
                let token = &self.tokens[id];
                special[token] = json!({ "id": token, "ids": [id], "tokens": [token] });
                *marker = Some(json!({ "SpecialToken": { "id": token, "type_id": 0 } }));
            }
        }
        let [first, second] = ["A", "B"].map(|id| {
            let [start, end] = around.clone();
            Vec::from_iter(
                [start, Some(json!({ "Sequence": { "id": id, "type_id": 0 } })), end]
                    .into_iter()
                    .flatten(),
            )
        });
        let pair = [&first[..], &second].concat();
        Ok(
            json!({ "type": "TemplateProcessing", "single": first, "pair": pair, "special_tokens": special }),
        )
    }

    fn byte_level(&self) -> Result<Steps> {
        let metadata = &self.gguf.metadata;
        let name = metadata.needed("tokenizer.ggml.pre", Metadata::text)?;
        let bytes = |splits: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits });
        let steps = match name {
            "gpt-2" => vec![bytes(true)],
            "smollm" | "refact" | "starcoder" => {
                vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)]
            }
            _ => {
                let pattern = pattern(name).ok_or_else(|| {
                    Error(format!("its pre-tokenizer, `{name:.100}`, is unknown here"))
                })?;
                let split = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
                vec![split, bytes(false)]
            }
        };
        let merges =
            metadata.needed("tokenizer.ggml.merges", Metadata::texts)?.iter().map(|merge| {
                merge
                    .split_once(' ')
                    .ok_or_else(|| Error(format!("its merge `{merge:.100}` is not two tokens")))
            });
        let is_like_llama = ["llama-bpe", "llama3", "llama-v3", "tekken"].contains(&name);
        Ok(Steps {
            normalizer: if name.contains("qwen") { json!({ "type": "NFC" }) } else { Value::Null },
            pre_tokenizer: json!({ "type": "Sequence", "pretokenizers": steps }),
            decoder: bytes(true),
            model: json!({ "type": "BPE", "ignore_merges": is_like_llama, "merges": merges.collect::<Result<Vec<_>>>()? }),
            adds_start: is_like_llama,
        })
    }

    fn sentencepiece(&self) -> Result<Steps> {
        let replace = |old: &str, new: &str| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders =
            vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if self.flag("add_space_prefix", true)? {
            normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        let unknown = self
            .types
            .iter()
            .position(|&kind| kind == UNKNOWN)
            .or(self.gguf.token_id("unknown")?);
        Ok(Steps {
            normalizer: json!({ "type": "Sequence", "normalizers": normalizers }),
            pre_tokenizer: Value::Null,
            decoder: json!({ "type": "Sequence", "decoders": decoders }),
            model: json!({
                "type": "BPE",
                "unk_token": unknown.map(|id| &self.tokens[id]),
                "fuse_unk": true,
                "byte_fallback": true,
                "merges": self.merges_by_score()?,
            }),
            adds_start: true,
        })
    }

    /// SentencePiece joins the two neighbours that make the best token. That is BPE, with a merge
    /// for each way to cut a token in two.
    fn merges_by_score(&self) -> Result<Vec<(&'a str, &'a str)>> {
        /// SentencePiece's own limit. It keeps the work linear in the file's length.
        const LONGEST: usize = 512;
        let scores = self.for_each_token("scores", 0.0)?;
        let ids: HashMap<&str, usize> =
            self.tokens.iter().map(|token| &token[..]).zip(0..).collect();
        let mut wholes =
            Vec::from_iter((0..self.tokens.len()).filter(|&id| self.types[id] == NORMAL));
        wholes.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let cuts = |id: usize| {
            let token = &self.tokens[id];
            let cuts = token.char_indices().skip(1).take(LONGEST).map(|(at, _)| token.split_at(at));
            let mut cuts =
                Vec::from_iter(cuts.filter(|(a, b)| ids.contains_key(a) && ids.contains_key(b)));
            cuts.sort_by_key(|(a, b)| (ids[a], ids[b]));
            cuts
        };
        Ok(wholes.into_iter().flat_map(cuts).collect())
    }
}

/// What a named pre-tokenizer cuts a text into: words, numbers, runs of signs, and white space.
fn pattern(name: &str) -> Option<String> {
    const ENDINGS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
    const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
    const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let plain = |letters: &str| format!("{ENDINGS}|{LEAD}[{letters}]+");
    let cased = |end: &str| format!("{LEAD}{UPPER}*{LOWER}+{end}|{LEAD}{UPPER}+{LOWER}*{end}");
    let (words, digits, letters, trailing) = match name {
        "llama-bpe" | "llama3" | "llama-v3" | "smaug-bpe" | "dbrx" => {
            (plain(r"\p{L}"), 3, r"\p{L}", "")
        }
        "qwen2" | "deepseek-r1-qwen" => (plain(r"\p{L}"), 1, r"\p{L}", ""),
        "qwen35" => (plain(r"\p{L}\p{M}"), 1, r"\p{L}\p{M}", ""),
        "tekken" => (cased(""), 1, r"\p{L}", "/"),
        "gpt-4o" => (cased(&format!("{ENDINGS}?")), 3, r"\p{L}", "/"),
        _ => return None,
    };
    Some(format!(
        r"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n{trailing}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ))
}

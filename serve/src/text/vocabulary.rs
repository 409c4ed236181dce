//! A model's tokenizer, chat template and special tokens.

use serde_json::Value;
use tokenizers::Tokenizer;

use super::template::{Message, Template, Variables};
use crate::Result;
use crate::engine::Refusal;
use crate::settings::strict;

/// How a model reads and writes text.
pub struct Vocabulary {
    tokenizer: Tokenizer,
    /// Or why there is none. Plain completions need no template.
    template: std::result::Result<Template, String>,
    /// Such as `bos_token`, for the template.
    named_tokens: Variables,
    start: Option<u32>,
    pub(crate) ends: Vec<u32>,
    /// A plain token and its text. After it, another is spelt as in the middle of a text.
    anchor: (Vec<u32>, String),
}

impl Vocabulary {
    /// `read` gives the text of each file of a Hugging Face model, if it has that. Only
    /// `tokenizer.json` is needed.
    pub fn read(read: impl Fn(&str) -> Result<Option<String>>) -> Result<Vocabulary> {
        let json = |name: &str| -> Result<Value> {
            let Some(text) = read(name)? else { return Ok(Value::Null) };
            Ok(strict(&text).map_err(|error| format!("{name}: {error}"))?)
        };
        let text = read("tokenizer.json")?
            .ok_or("the model has no tokenizer.json; transformers saves one")?;
        let mut tokenizer: Tokenizer =
            text.parse().map_err(|error| format!("tokenizer.json: {error}"))?;
        tokenizer.with_padding(None).with_truncation(None)?;

        let (model, generation, settings) =
            (json("config.json")?, json("generation_config.json")?, json("tokenizer_config.json")?);
        let named = |(key, token): (&String, &Value)| {
            let text =
                token.as_str().or(token["content"].as_str()).filter(|_| key.ends_with("_token"))?;
            Some((key.clone(), text.into()))
        };
        let older = json("special_tokens_map.json")?;
        let all = [&older, &settings].into_iter().filter_map(Value::as_object).flatten();
        let named_tokens: Variables = all.filter_map(named).collect();
        let special = |role: &str| {
            let ids = [&generation, &model, &model["text_config"]]
                .map(|file| &file[format!("{role}_token_id")]);
            let ids = ids
                .into_iter()
                .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
            let named = named_tokens
                .get(&format!("{role}_token"))
                .and_then(|text| tokenizer.token_to_id(text.as_str()?));
            Vec::from_iter(ids.filter_map(|id| u32::try_from(id.as_u64()?).ok()).chain(named))
        };
        let (start, ends) = (special("bos").first().copied(), special("eos"));

        let source = match read("chat_template.jinja")? {
            Some(source) => Some(source),
            None => default_template(&settings).map_or_else(
                || json("chat_template.json").map(|own| default_template(&own)),
                |own| Ok(Some(own)),
            )?,
        };
        let template =
            source.ok_or("the model has no chat template".to_owned()).and_then(|source| {
                Template::new(&source)
                    .map_err(|error| format!("the model's chat template cannot be used: {error}"))
            });
        let plain =
            tokenizer.encode_fast("a", false).map(|own| own.get_ids().to_vec()).unwrap_or_default();
        let anchor = (plain.clone(), tokenizer.decode(&plain, false)?);
        Ok(Vocabulary { tokenizer, template, named_tokens, start, ends, anchor })
    }

    /// The tokens of a prompt, with those that the tokenizer puts around it. One that is far longer
    /// than `context` is refused before all of it is read.
    pub(crate) fn encode(
        &self,
        text: &str,
        context: usize,
    ) -> std::result::Result<Vec<u32>, Refusal> {
        let ids = self.encode_within(text, true, context, "prompt")?;
        Ok(if ids.is_empty() { Vec::from_iter(self.start) } else { ids })
    }

    /// The prompt for the assistant's answer to `messages`. `variables` are further ones for the template.
    pub(crate) fn encode_chat(
        &self,
        messages: &[Message],
        variables: Variables,
        context: usize,
    ) -> std::result::Result<Vec<u32>, Refusal> {
        let unfit = |why: &dyn std::fmt::Display| {
            Refusal::Invalid("messages", format!("cannot be made a prompt: {why}"))
        };
        let template = self.template.as_ref().map_err(|why| unfit(why))?;
        let mut all = self.named_tokens.clone();
        all.extend(
            [
                ("add_generation_prompt", true.into()),
                ("tools", ().into()),
                ("documents", ().into()),
            ]
            .map(|(name, value)| (name.to_owned(), value)),
        );
        all.extend(variables);
        all.insert("messages".into(), minijinja::Value::from_serialize(messages));
        // The template writes the start token itself.
        self.encode_within(
            &template.render(all).map_err(|why| unfit(&why))?,
            false,
            context,
            "messages",
        )
    }

    fn encode_within(
        &self,
        text: &str,
        adds_special: bool,
        context: usize,
        name: &'static str,
    ) -> std::result::Result<Vec<u32>, Refusal> {
        /// More than the tokens that cutting a text can add.
        const SLACK: usize = 64;
        let mut length = 8 * (context + SLACK);
        loop {
            let start = &text[..text.floor_char_boundary(length)];
            let encoded = self.tokenizer.encode_fast(start, adds_special);
            let encoded = encoded
                .map_err(|error| Refusal::Invalid(name, format!("cannot be read: {error}")))?;
            if start.len() == text.len() {
                return Ok(encoded.get_ids().to_vec());
            } else if encoded.len() > context + SLACK {
                return Err(Refusal::TooLong(format!(
                    "the prompt has more tokens than the context of {context}"
                )));
            }
            length *= 2;
        }
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    /// A token's text, which may be part of a character. At the start of a text, some tokenizers drop a space.
    pub(crate) fn spell(&self, id: u32, is_first: bool) -> Vec<u8> {
        let (before, its_text) =
            if is_first { (&[][..], "") } else { (&self.anchor.0[..], &self.anchor.1[..]) };
        let both = self.tokenizer.decode(&[before, &[id]].concat(), false).unwrap_or_default();
        let text = both.strip_prefix(its_text).unwrap_or(&both);
        let raw = text
            .contains(char::REPLACEMENT_CHARACTER)
            .then(|| raw_bytes(&self.tokenizer.id_to_token(id)?));
        raw.flatten().unwrap_or_else(|| text.into())
    }
}

/// A file has one template, or a list of named ones.
fn default_template(settings: &Value) -> Option<String> {
    let own = &settings["chat_template"];
    let listed = own.as_array().into_iter().flatten().find(|one| one["name"] == "default");
    listed.map_or(own, |one| &one["template"]).as_str().map(str::to_owned)
}

/// The bytes of SentencePiece's `<0x80>`, or of a token in byte-level BPE's alphabet. There, a visible
/// byte stands for itself, and the others are numbered from U+0100.
fn raw_bytes(token: &str) -> Option<Vec<u8>> {
    if let Some(digits) = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return Some(vec![u8::from_str_radix(digits, 16).ok()?]);
    }
    let invisible = || (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    token
        .chars()
        .map(|letter| u8::try_from(letter).ok().or_else(|| invisible().nth(letter as usize - 256)))
        .collect()
}

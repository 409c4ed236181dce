//! Reads the body of a completion. Each parameter is honoured or refused.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Service;
use super::error::Failure;
use crate::engine::{Request, Sampling};
use crate::step::MOST_ALTERNATIVES;
use crate::text::{Message, Variables};

const MOST_STOPS: usize = 16;
const LONGEST_STOP: usize = 256;
/// What `/v1/completions` writes unless it is told.
const USUAL_TOKENS: usize = 16;

type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Text,
    Chat,
}

/// What a client has asked for.
pub struct Order {
    /// One for each choice.
    pub requests: Vec<Request>,
    /// How many choices share each prompt.
    pub repeats: usize,
    pub stops: Vec<String>,
    pub streams: bool,
    pub streams_usage: bool,
}

/// The parameters of an object that have not been read. A null is as good as none.
struct Fields {
    path: String,
    unread: Map<String, Value>,
}

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str, wanted: &str) -> Result<Option<T>> {
        let value = self.unread.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|_| self.invalid(name, &format!("must be {wanted}")))
    }

    fn number(&mut self, name: &str, usual: f32) -> Result<f32> {
        Ok(self.take(name, "a number")?.unwrap_or(usual))
    }

    fn count(&mut self, name: &str) -> Result<Option<usize>> {
        self.take(name, "a whole number that is not negative")
    }

    fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name, "true or false")?.unwrap_or(false))
    }

    fn invalid(&self, name: &str, why: &str) -> Failure {
        Failure::invalid(&format!("{}{name}", self.path), why)
    }

    /// Refuses what is left, unless it asks for nothing, as in `neutral`.
    fn finish(self, neutral: &Value) -> Result<()> {
        let asks = |(name, value): &(&String, &Value)| {
            let is_same_number = value.is_number() && value.as_f64() == neutral[name].as_f64();
            !value.is_null() && **value != neutral[name] && !is_same_number
        };
        self.unread
            .iter()
            .find(asks)
            .map_or(Ok(()), |(name, _)| Err(Failure::unsupported(&format!("{}{name}", self.path))))
    }
}

impl Order {
    pub fn read(service: &Service, endpoint: Endpoint, body: &[u8]) -> Result<Order> {
        let fields = &mut Fields { path: String::new(), unread: parse(body)? };
        fields
            .take::<String>("model", "a string")?
            .map_or(Ok(()), |name| service.check_name(&name))?;
        // It names the client, and asks for nothing.
        fields.take::<String>("user", "a string")?;
        let repeats = fields.count("n")?.unwrap_or(1);
        if repeats == 0 {
            return Err(fields.invalid("n", "must be at least 1"));
        }
        let (streams, stops) = (fields.flag("stream")?, stops(fields)?);
        let streams_usage = streams_usage(fields, streams)?;
        let mut pattern = Request::new(Vec::new());
        pattern.sampling = sampling(fields)?;
        pattern.most_tokens = fields.count("max_tokens")?;
        if !fields.flag("ignore_eos")? {
            pattern.ends = service.vocabulary.ends.clone();
        }
        let prompts = match endpoint {
            Endpoint::Text => text_prompts(fields, &mut pattern)?,
            Endpoint::Chat => vec![conversation(fields, &mut pattern, body)?],
        };
        Fields { path: String::new(), unread: std::mem::take(&mut fields.unread) }.finish(&json!({
            "best_of": repeats, "echo": false, "suffix": "", "tools": [], "tool_choice": "none", "store": false,
            "response_format": {"type": "text"}, "modalities": ["text"], "repetition_penalty": 1, "min_p": 0,
            "functions": [], "metadata": {}, "parallel_tool_calls": false, "service_tier": "auto",
        }))?;

        service.engine.check_count(prompts.len().saturating_mul(repeats))?;
        let (vocabulary, context, mut requests) =
            (&service.vocabulary, service.engine.limits.context, Vec::new());
        for prompt in prompts {
            let mut request = pattern.clone();
            request.prompt = match prompt {
                Prompt::Ids(ids) => ids,
                Prompt::Text(text) => vocabulary.encode(&text, context)?,
                Prompt::Chat(messages, variables) => {
                    vocabulary.encode_chat(&messages, variables, context)?
                }
            };
            if endpoint == Endpoint::Text && request.prompt.len() + USUAL_TOKENS <= context {
                request.most_tokens.get_or_insert(USUAL_TOKENS);
            }
            service.engine.check(&request)?;
            for _ in 0..repeats {
                request.sampling.seed = pattern.sampling.seed.wrapping_add(requests.len() as u64);
                requests.push(request.clone());
            }
        }
        Ok(Order { requests, repeats, stops, streams, streams_usage })
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let refuse = |why: String| Failure::new(StatusCode::BAD_REQUEST, "invalid_json", why);
    let text = str::from_utf8(body).map_err(|error| {
        refuse(format!("the body is not UTF-8 text, at byte {}", error.valid_up_to()))
    })?;
    serde_json::from_str(text.strip_prefix('\u{feff}').unwrap_or(text)).map_err(|error| {
        refuse(format!("the body is not a JSON object: {:.200}", error.to_string()))
    })
}

enum Prompt {
    Ids(Vec<u32>),
    Text(String),
    Chat(Vec<Message>, Variables),
}

fn sampling(fields: &mut Fields) -> Result<Sampling> {
    let seed = fields.take::<serde_json::Number>("seed", "a whole number")?;
    let seed = seed.map_or(Some(fastrand::u64(..)), |own| {
        own.as_u64().or(own.as_i64().map(i64::cast_unsigned))
    });
    let top_k = match fields.take::<i64>("top_k", "a whole number")?.unwrap_or(0) {
        ..-1 => return Err(fields.invalid("top_k", "must be positive, or 0 or -1 for all tokens")),
        count => count.clamp(0, u32::MAX.into()) as u32,
    };
    let biases: Option<BTreeMap<u32, f32>> =
        fields.take("logit_bias", "an object of token ids and numbers")?;
    Ok(Sampling {
        temperature: fields.number("temperature", 1.0)?,
        top_k,
        top_p: fields.number("top_p", 1.0)?,
        seed: seed.ok_or_else(|| fields.invalid("seed", "must be a whole number of 64 bits"))?,
        presence_penalty: fields.number("presence_penalty", 0.0)?,
        frequency_penalty: fields.number("frequency_penalty", 0.0)?,
        biases: biases.into_iter().flatten().collect(),
    })
}

fn stops(fields: &mut Fields) -> Result<Vec<String>> {
    if let Some(one @ Value::String(_)) = fields.unread.get_mut("stop") {
        *one = json!([one.take()]);
    }
    let stops: Vec<String> =
        fields.take("stop", "a string or a list of strings")?.unwrap_or_default();
    if stops.len() > MOST_STOPS
        || stops.iter().any(|stop| !(1..=LONGEST_STOP).contains(&stop.len()))
    {
        return Err(fields.invalid(
            "stop",
            &format!("may have up to {MOST_STOPS} strings, of 1 to {LONGEST_STOP} bytes"),
        ));
    }
    Ok(stops)
}

fn streams_usage(fields: &mut Fields, streams: bool) -> Result<bool> {
    let Some(unread) = fields.take("stream_options", "an object")? else { return Ok(false) };
    if !streams {
        return Err(fields.invalid("stream_options", "needs `stream`"));
    }
    let mut options = Fields { path: "stream_options.".into(), unread };
    let wanted = options.flag("include_usage")?;
    options.finish(&json!({"include_obfuscation": false})).map(|()| wanted)
}

fn text_prompts(fields: &mut Fields, pattern: &mut Request) -> Result<Vec<Prompt>> {
    pattern.alternatives = fields.count("logprobs")?;
    let one = |value: Value| match value {
        Value::String(text) => Some(Prompt::Text(text)),
        ids => serde_json::from_value(ids).ok().map(Prompt::Ids),
    };
    let prompts = match fields.unread.remove("prompt").unwrap_or_default() {
        Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => {
            list.into_iter().map(one).collect()
        }
        alone => one(alone).map(|prompt| vec![prompt]),
    };
    prompts.ok_or_else(|| {
        fields.invalid("prompt", "must be a string, a list of token ids, or a list of those")
    })
}

fn conversation(fields: &mut Fields, pattern: &mut Request, body: &[u8]) -> Result<Prompt> {
    if let Some(most) = fields.count("max_completion_tokens")? {
        if most == 0 || pattern.most_tokens.is_some_and(|other| other != most) {
            return Err(fields.invalid(
                "max_completion_tokens",
                "must be at least 1, and agree with `max_tokens`",
            ));
        }
        pattern.most_tokens = Some(most);
    }
    let (is_scored, alternatives) =
        (fields.flag("logprobs")?, fields.count("top_logprobs")?.unwrap_or(0));
    if alternatives > if is_scored { MOST_ALTERNATIVES } else { 0 } {
        return Err(fields.invalid(
            "top_logprobs",
            &format!("needs `logprobs`, and may be at most {MOST_ALTERNATIVES}"),
        ));
    }
    pattern.alternatives = is_scored.then_some(alternatives);
    let variables = variables(fields, body)?;
    let messages: Vec<Map<String, Value>> =
        fields.take("messages", "a list of objects")?.unwrap_or_default();
    if messages.is_empty() {
        return Err(fields.invalid("messages", "must have at least one message"));
    }
    let read = |(at, unread)| message(Fields { path: format!("messages[{at}]."), unread });
    Ok(Prompt::Chat(messages.into_iter().enumerate().map(read).collect::<Result<_>>()?, variables))
}

fn variables(fields: &mut Fields, body: &[u8]) -> Result<Variables> {
    #[derive(Deserialize)]
    struct Body {
        chat_template_kwargs: Variables,
    }

    if fields.take::<Map<String, Value>>("chat_template_kwargs", "an object")?.is_none() {
        return Ok(Variables::new());
    }
    // `fields` has sorted the keys of nested objects, which a template sees in the client's order.
    let variables = parse::<Body>(body)?.chat_template_kwargs;
    // These are arguments of transformers' `apply_chat_template`, and no variables.
    let is_given = |name: &&str| variables.get(*name).is_some_and(|value| value.is_true());
    match ["continue_final_message", "chat_template", "messages"].into_iter().find(is_given) {
        Some(name) => Err(Failure::unsupported(&format!("chat_template_kwargs.{name}"))),
        None => Ok(variables),
    }
}

fn message(mut fields: Fields) -> Result<Message> {
    let role = match fields.take::<String>("role", "a string")?.as_deref() {
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        _ => return Err(fields.invalid("role", "must be system, developer, user or assistant")),
    };
    let content = fields.unread.remove("content");
    let unfit = || fields.invalid("content", "must be a string or a list of text parts");
    let text = |(at, part): (usize, Value)| {
        let Value::Object(mut unread) = part else { return Err(unfit()) };
        match [unread.remove("type"), unread.remove("text")] {
            [Some(kind), Some(Value::String(text))] if kind == "text" => {
                let path = format!("{}content[{at}].", fields.path);
                Fields { path, unread }.finish(&json!({"annotations": []})).map(|()| text)
            }
            _ => Err(unfit()),
        }
    };
    let content = match content {
        Some(Value::String(text)) => Ok(text),
        Some(Value::Array(parts)) => {
            let texts: Result<Vec<_>> = parts.into_iter().enumerate().map(text).collect();
            texts.map(|all| all.join("\n"))
        }
        _ => Err(unfit()),
    };
    let name = fields.take("name", "a string")?;
    fields.finish(&json!({"tool_calls": [], "annotations": []}))?;
    Ok(Message { role, content: content?, name })
}

//! Writes a completion, whole or as a stream of events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Map, Value, json};

use super::error::Failure;
use super::request::{Endpoint, Order};
use super::{Service, seconds_now};
use crate::engine::{Finish, Refusal, Scores};
use crate::text::{Piece, Writer};

/// Starts the order's requests. Dropping this future, or the response, cancels them.
pub async fn answer(
    service: Arc<Service>,
    endpoint: Endpoint,
    order: Order,
) -> Result<Response, Failure> {
    let Order { requests, repeats, stops, streams, streams_usage } = order;
    let mut completion = Completion {
        id: format!(
            "{}-{:032x}",
            if endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" },
            fastrand::u128(..)
        ),
        created: seconds_now(),
        prompt_tokens: requests.iter().step_by(repeats).map(|request| request.prompt.len()).sum(),
        choices: requests
            .iter()
            .map(|request| Choice {
                is_scored: request.alternatives.is_some(),
                ..Choice::default()
            })
            .collect(),
        repeats,
        endpoint,
        streams,
        service: service.clone(),
    };
    let pieces = |(index, answer)| {
        let writer = Writer::new(
            answer,
            service.vocabulary.clone(),
            stops.clone(),
            endpoint == Endpoint::Text,
        );
        Box::pin(stream::unfold(writer, move |mut writer| async move {
            Some((writer.next().await?.map(|piece| (index, piece)), writer))
        }))
    };
    let mut pieces =
        stream::select_all(service.engine.submit(requests)?.into_iter().enumerate().map(pieces));
    if streams {
        return Ok(Sse::new(events(completion, pieces, streams_usage)).into_response());
    }
    while let Some((index, piece)) = pieces.next().await.transpose()? {
        completion.choices[index].add(piece);
    }
    let choices = (0..completion.choices.len()).map(|index| completion.drain(index)).collect();
    Ok(Json(completion.body(choices, Some(completion.usage()))).into_response())
}

fn events(
    completion: Completion,
    pieces: impl Stream<Item = Result<(usize, Piece), Refusal>> + Unpin,
    streams_usage: bool,
) -> impl Stream<Item = Result<Event, Infallible>> {
    let next = move |state: Option<(Completion, _)>| async move {
        let (mut completion, mut pieces) = state?;
        Some(match StreamExt::next(&mut pieces).await {
            Some(Ok((index, piece))) => {
                let choice: &mut Choice = &mut completion.choices[index];
                choice.add(piece);
                let is_news = choice.tokens == 1
                    || choice.is_scored
                    || choice.finish.is_some()
                    || !choice.text.is_empty();
                let chunk = is_news.then(|| completion.drain(index));
                let chunk = chunk.map(|own| {
                    completion.body(vec![own], streams_usage.then_some(Value::Null)).to_string()
                });
                (Vec::from_iter(chunk), Some((completion, pieces)))
            }
            Some(Err(refusal)) => {
                (vec![<Failure as From<Refusal>>::from(refusal).body().to_string()], None)
            }
            None => {
                let usage = streams_usage
                    .then(|| completion.body(Vec::new(), Some(completion.usage())).to_string());
                (usage.into_iter().chain(["[DONE]".to_owned()]).collect(), None)
            }
        })
    };
    stream::unfold(Some((completion, pieces)), next)
        .flat_map(stream::iter)
        .map(|data| Ok(Event::default().data(data)))
}

struct Completion {
    id: String,
    created: u64,
    prompt_tokens: usize,
    choices: Vec<Choice>,
    repeats: usize,
    endpoint: Endpoint,
    streams: bool,
    service: Arc<Service>,
}

#[derive(Default)]
struct Choice {
    is_scored: bool,
    /// The text and the scored tokens that have not been sent.
    text: String,
    scored: Vec<(u32, Scores)>,
    /// Where each of those tokens begins in the whole text.
    offsets: Vec<usize>,
    has_begun: bool,
    tokens: usize,
    cached: usize,
    finish: Option<Finish>,
}

impl Choice {
    fn add(&mut self, Piece { token, text, offset }: Piece) {
        self.text += &text;
        self.offsets.extend(self.is_scored.then_some(offset));
        self.scored.extend(token.scores.map(|scores| (token.id, scores)));
        (self.tokens, self.cached, self.finish) = (self.tokens + 1, token.cached, token.finish);
    }
}

impl Completion {
    fn body(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let object = match (self.endpoint, self.streams) {
            (Endpoint::Text, _) => "text_completion",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Chat, true) => "chat.completion.chunk",
        };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.service.name});
        body["choices"] = choices.into();
        if let Some(usage) = usage {
            body["usage"] = usage;
        }
        body
    }

    fn usage(&self) -> Value {
        let written: usize = self.choices.iter().map(|choice| choice.tokens).sum();
        let cached: usize =
            self.choices.iter().step_by(self.repeats).map(|choice| choice.cached).sum();
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self.prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        })
    }

    /// What has not been sent of a choice.
    fn drain(&mut self, index: usize) -> Value {
        let choice = &mut self.choices[index];
        let (text, scored) = (std::mem::take(&mut choice.text), std::mem::take(&mut choice.scored));
        let offsets = std::mem::take(&mut choice.offsets);
        let spell = |id: u32| self.service.vocabulary.spell(id, false);
        let logprobs = choice.is_scored.then(|| match self.endpoint {
            Endpoint::Text => text_scores(&scored, &offsets, spell),
            Endpoint::Chat => chat_scores(&scored, spell),
        });
        let reason =
            choice.finish.map(|finish| if finish == Finish::Stop { "stop" } else { "length" });
        let mut own = json!({"index": index, "finish_reason": reason});
        own["logprobs"] = logprobs.into();
        match (self.endpoint, self.streams, std::mem::replace(&mut choice.has_begun, true)) {
            (Endpoint::Text, ..) => own["text"] = text.into(),
            (Endpoint::Chat, false, _) => {
                own["message"] = json!({"role": "assistant", "content": text, "refusal": null})
            }
            (Endpoint::Chat, true, false) => {
                own["delta"] = json!({"role": "assistant", "content": text})
            }
            (Endpoint::Chat, true, true) => own["delta"] = json!({"content": text}),
        }
        own
    }
}

/// JSON has no infinity, and OpenAI gives this in its place.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

fn chat_scores(scored: &[(u32, Scores)], spell: impl Fn(u32) -> Vec<u8>) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| {
        let bytes = spell(id);
        json!({"token": String::from_utf8_lossy(&bytes), "logprob": finite(logprob), "bytes": bytes})
    };
    let content = scored.iter().map(|(id, scores)| {
        let mut own = entry(&(*id, scores.own));
        own["top_logprobs"] = scores.alternatives.iter().map(entry).collect();
        own
    });
    json!({"content": Value::from_iter(content), "refusal": null})
}

fn text_scores(
    scored: &[(u32, Scores)],
    offsets: &[usize],
    spell: impl Fn(u32) -> Vec<u8>,
) -> Value {
    // Tokens are keys here, so parts of characters must stay distinct.
    let name = |id: u32| {
        let escaped =
            |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("\\x{byte:02x}")));
        String::from_utf8(spell(id))
            .unwrap_or_else(|error| format!("bytes:{}", escaped(error.as_bytes())))
    };
    let alternatives = |(id, scores): &(u32, Scores)| {
        let all = scores.alternatives.iter().copied().chain([(*id, scores.own)]);
        Map::from_iter(all.map(|(id, logprob)| (name(id), finite(logprob).into())))
    };
    json!({
        "tokens": Value::from_iter(scored.iter().map(|(id, _)| name(*id))),
        "token_logprobs": Value::from_iter(scored.iter().map(|(_, scores)| finite(scores.own))),
        "top_logprobs": Value::from_iter(scored.iter().map(alternatives)),
        "text_offset": offsets,
    })
}

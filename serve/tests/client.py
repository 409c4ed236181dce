"""Uses the tiny chat model through OpenAI's own client. `serve/protocol.rs` serves it at $ADDRESS."""

import json
import os
import unittest
from pathlib import Path
from typing import Any, TypeAlias

import openai

*TEXTS, CHAT = json.loads(Path(__file__).with_name("model.json").read_text())
MOON = TEXTS[1]
MODEL = "own/tiny"
GREEDY = {"temperature": 0, "max_tokens": 80, "extra_body": {"ignore_eos": True}}
# It holds each response to the client's own types.
CLIENT: Any = openai.OpenAI(
    base_url=f"http://{os.environ['ADDRESS']}/v1",
    api_key="secret",
    max_retries=0,
    http_client=openai.DefaultHttpxClient(trust_env=False),
    _strict_response_validation=True,
)
# Its type for a streamed completion has no null `finish_reason`, which OpenAI's own server sends.
LENIENT: Any = CLIENT.copy(_extra_kwargs={"_strict_response_validation": False})
# A response or a stream of them, as the settings decide.
Reply: TypeAlias = Any


def complete(**settings: object) -> Reply:
    client = LENIENT if settings.get("stream") else CLIENT
    return client.completions.create(**{"model": MODEL, "prompt": MOON["prompt"], **settings})


def chat(**settings: object) -> Reply:
    extra = {"ignore_eos": True, "chat_template_kwargs": {"mood": "!"}}
    usual = {"model": MODEL, "messages": CHAT["messages"], **GREEDY, "extra_body": extra}
    return CLIENT.chat.completions.create(**usual | settings)


class Protocol(unittest.TestCase):
    def assert_close(self, given: list[float], wanted: list[float]) -> None:
        self.assertLess(max(abs(a - b) for a, b in zip(given, wanted, strict=True)), 2e-4)

    def test_models(self) -> None:
        self.assertEqual([model.id for model in CLIENT.models.list()], [MODEL])
        self.assertEqual(CLIENT.models.retrieve(MODEL).id, MODEL)

    def test_prompts_of_each_form(self) -> None:
        for key in ["prompt", "ids"]:
            answer = complete(prompt=[own[key] for own in TEXTS], n=2, **GREEDY)
            wanted = [(at, TEXTS[at // 2]["text"], "length") for at in range(2 * len(TEXTS))]
            self.assertEqual([(own.index, own.text, own.finish_reason) for own in answer.choices], wanted)
            read = sum(len(own["ids"]) for own in TEXTS)
            self.assertEqual(
                (answer.usage.prompt_tokens, answer.usage.total_tokens), (read, read + 80 * len(wanted))
            )
            self.assertEqual(complete(prompt=MOON[key], **GREEDY).choices[0].text, MOON["text"])
        self.assertEqual(complete(extra_body={"ignore_eos": True}).usage.completion_tokens, 16)

    def test_a_repeated_prompt_is_cached(self) -> None:
        usages = [complete(prompt="ab" * 70, max_tokens=1).usage for _ in range(2)]
        self.assertEqual([own.prompt_tokens_details.cached_tokens for own in usages], [0, 128])

    def test_streamed_text(self) -> None:
        *chunks, last = complete(stream=True, stream_options={"include_usage": True}, logprobs=1, **GREEDY)
        choices = [chunk.choices[0] for chunk in chunks]
        self.assertEqual("".join(own.text for own in choices), MOON["text"])
        self.assertEqual([own.finish_reason for own in choices], [None] * 79 + ["length"])
        self.assert_close([own.logprobs.token_logprobs[0] for own in choices], MOON["logprobs"])
        self.assertEqual((last.choices, last.usage.completion_tokens), ([], 80))

    def test_text_logprobs(self) -> None:
        scores = complete(logprobs=3, **GREEDY).choices[0].logprobs
        self.assert_close(scores.token_logprobs, MOON["logprobs"])
        self.assertEqual([max(own, key=own.get) for own in scores.top_logprobs], scores.tokens)
        self.assertEqual(max(len(own) for own in scores.top_logprobs), 3)
        self.assertEqual(
            complete(logprobs=0, logit_bias={259: 100}, max_tokens=3).choices[0].logprobs.text_offset,
            [0, 28, 56],
        )

    def test_chat(self) -> None:
        answer = chat(logprobs=True, top_logprobs=2)
        choice, scores = answer.choices[0], answer.choices[0].logprobs.content
        self.assertEqual(
            (choice.message.content, answer.usage.prompt_tokens), (CHAT["text"], len(CHAT["ids"]))
        )
        self.assert_close([own.logprob for own in scores], CHAT["logprobs"])
        self.assertEqual([own.top_logprobs[0].bytes for own in scores], [own.bytes for own in scores])
        plain = [own for own, token in zip(scores, CHAT["answer"]) if token not in (256, 257, 258)]
        self.assertEqual(b"".join(bytes(own.bytes) for own in plain).decode(errors="replace"), CHAT["text"])

        parts = [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            CHAT["messages"][1],
        ]
        same = chat(messages=parts, max_tokens=None, max_completion_tokens=80, tools=[], user="me")
        self.assertEqual(same.choices[0].message.content, CHAT["text"])
        chat(messages=[*parts, choice.message, {"role": "user", "content": "And?"}], max_tokens=1)

    def test_streamed_chat(self) -> None:
        chunks = list(chat(stream=True, n=2))
        for index in range(2):
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
            self.assertEqual((own[0].delta.role, own[-1].finish_reason), ("assistant", "length"))
            self.assertEqual("".join(choice.delta.content for choice in own), CHAT["text"])

    def test_stops(self) -> None:
        stop = MOON["text"][20:23]
        wanted = MOON["text"].split(stop)[0]
        choice = complete(stop=["never", stop], **GREEDY).choices[0]
        self.assertEqual((choice.text, choice.finish_reason), (wanted, "stop"))
        self.assertEqual(
            "".join(own.choices[0].text for own in complete(stop=stop, stream=True, **GREEDY)), wanted
        )
        for end in [257, 258]:
            answer = complete(logit_bias={end: 100})
            own = answer.choices[0]
            self.assertEqual((own.text, own.finish_reason, answer.usage.completion_tokens), ("", "stop", 1))

    def test_seeds(self) -> None:
        def texts(**settings: object) -> list[str]:
            return [own.text for own in complete(n=2, extra_body={"ignore_eos": True}, **settings).choices]

        self.assertEqual(texts(seed=-7), texts(seed=-7))
        self.assertEqual(len({*texts(seed=7), *texts(seed=70), *texts(), *texts()}), 8)
        self.assertEqual(texts(top_p=0, max_tokens=80), [MOON["text"]] * 2)

    def test_errors(self) -> None:
        tool = {"type": "function", "function": {"name": "f"}}
        picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
        cases: list[tuple[Any, str, dict[str, Any]]] = [
            (complete, "echo", {"echo": True}),
            (complete, "suffix", {"suffix": "end"}),
            (complete, "best_of", {"best_of": 3}),
            (complete, "mirostat", {"extra_body": {"mirostat": 1}}),
            (complete, "temperature", {"temperature": -1}),
            (complete, "top_p", {"top_p": "high"}),
            (complete, "max_tokens", {"max_tokens": 0}),
            (complete, "logprobs", {"logprobs": 21}),
            (complete, "logit_bias", {"logit_bias": {264: 1}}),
            (complete, "prompt", {"prompt": [264]}),
            (complete, "prompt", {"prompt": []}),
            (complete, "stop", {"stop": ""}),
            (complete, "n", {"n": 0}),
            (chat, "tools", {"tools": [tool]}),
            (chat, "response_format", {"response_format": {"type": "json_object"}}),
            (chat, "top_logprobs", {"top_logprobs": 2}),
            (chat, "stream_options", {"stream_options": {"include_usage": True}}),
            (chat, "messages", {"messages": []}),
            (chat, "messages", {"messages": [{"role": "assistant", "content": "Hello"}]}),
            (chat, "messages[0].content", {"messages": [picture]}),
            (chat, "messages[0].role", {"messages": [{"role": "tool", "content": "1"}]}),
        ]
        for call, parameter, settings in cases:
            with self.assertRaises(openai.BadRequestError, msg=parameter) as caught:
                call(**settings)
            self.assertEqual(
                (caught.exception.param, caught.exception.type), (parameter, "invalid_request_error")
            )
        others: list[tuple[Any, str, Any]] = [
            (
                openai.BadRequestError,
                "context_length_exceeded",
                lambda: complete(max_tokens=384, stream=True),
            ),
            (openai.NotFoundError, "model_not_found", lambda: complete(model="gpt-4")),
            (openai.AuthenticationError, "invalid_api_key", CLIENT.copy(api_key="wrong").models.list),
        ]
        for kind, code, call in others:
            with self.assertRaises(kind) as caught:
                call()
            self.assertEqual(caught.exception.code, code)


if __name__ == "__main__":
    unittest.main()

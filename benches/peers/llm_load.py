#!/usr/bin/env python3
"""Loads a server that speaks OpenAI's protocol, and prints a line of JSON for each load.

A load is CLIENTS:PROMPT:ANSWER, in tokens. Each client sends its next request when its last has ended.
Prompts are random token ids, so none is found in a cache. `tokens_per_second` counts the answers' tokens over
the whole time, the prompts' included. It needs only the standard library.
"""

import argparse
import asyncio
import json
import math
import os
import random
import statistics
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    clients: int
    prompt: int
    answer: int

    @staticmethod
    def parse(text: str) -> "Load":
        return Load(*map(int, text.split(":")))

    def prompts(self, count: int, vocab: int) -> list[list[int]]:
        return [random.choices(range(vocab), k=self.prompt) for _ in range(count)]

    def report(self, seconds: float, first_tokens: list[float]) -> str:
        """`first_tokens` has the seconds that each request waited for its first token."""
        ordered = sorted(first_tokens)
        figures = {
            "tokens_per_second": len(ordered) * self.answer / seconds,
            "first_token_median_ms": 1e3 * statistics.median(ordered),
            "first_token_p99_ms": 1e3 * ordered[math.ceil(0.99 * len(ordered)) - 1],
        }
        rounded = {name: round(value, 1) for name, value in figures.items()}
        return json.dumps(vars(self) | {"requests": len(ordered)} | rounded)


def parser(description: str) -> argparse.ArgumentParser:
    own = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    usual = [Load(1, 128, 512), Load(8, 128, 512), Load(64, 1000, 1000)]
    own.add_argument("loads", nargs="*", type=Load.parse, default=usual, metavar="LOAD")
    own.add_argument("--rounds", type=int, default=2, help="how many requests each client sends")
    own.add_argument("--temperature", type=float, default=1.0)
    own.add_argument("--vocab", type=int, default=32000, help="the prompts' ids are below this")
    return own


async def request(options: argparse.Namespace, prompt: list[int], tokens: int) -> float:
    """Streams one answer, and gives the seconds until its first token."""
    settings = {
        "prompt": prompt,
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": options.temperature,
    }
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(settings | stream | options.extra).encode()
    # HTTP/1.0 has no chunks to undo.
    head = f"POST /v1/completions HTTP/1.0\r\nHost: {options.address}\r\nContent-Type: application/json\r\n"
    head += f"Authorization: Bearer {os.environ.get('TENSORWELD_API_KEY', 'none')}\r\n"
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection(*options.address.rsplit(":", 1))
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    if (await reader.readuntil(b"\r\n\r\n")).split()[1] != b"200":
        raise SystemExit(f"the server refused: {(await reader.read()).decode()}")
    events = await reader.readuntil(b"\n\n")
    first = time.perf_counter() - start
    events += await reader.read()
    writer.close()
    *_, last, done = [line.removeprefix(b"data: ") for line in events.split(b"\n\n") if line]
    if done != b"[DONE]" or json.loads(last)["usage"]["completion_tokens"] != tokens:
        raise SystemExit(f"an answer does not have {tokens} tokens: {last.decode()} {done.decode()}")
    return first


async def measure(options: argparse.Namespace, load: Load, rounds: int) -> str:
    async def client(prompts: list[list[int]]) -> list[float]:
        return [await request(options, prompt, load.answer) for prompt in prompts]

    clients = [client(load.prompts(rounds, options.vocab)) for _ in range(load.clients)]
    start = time.perf_counter()
    firsts = await asyncio.gather(*clients)
    return load.report(time.perf_counter() - start, sum(firsts, []))


async def main() -> None:
    own = parser(__doc__)
    own.add_argument("--address", default="127.0.0.1:8000")
    own.add_argument("--extra", type=json.loads, default={}, help='further parameters, as in {"top_p": 0.9}')
    options = own.parse_args()
    for load in options.loads:
        await measure(options, Load(load.clients, load.prompt, 4), 1)
        print(await measure(options, load, options.rounds), flush=True)


if __name__ == "__main__":
    asyncio.run(main())

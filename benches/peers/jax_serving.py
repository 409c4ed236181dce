"""The workloads of published models in JAX, at their sizes for the CPU."""

from collections.abc import Callable
from functools import partial

import jax
import numpy
import optax
from jax import Array
from jax import numpy as jnp
from jax_workloads import RANDOM, Step, apply, layer, noise, trainer

VOCAB, WIDTH, HEAD = 49152, 576, 64


def llama() -> dict:
    sides = {"qkv": (WIDTH, 960), "out": (WIDTH, WIDTH), "gate_up": (WIDTH, 3072), "down": (1536, WIDTH)}
    blocks = [{name: 0.02 * noise(*pair) for name, pair in sides.items()} for _ in range(30)]
    angles = jnp.arange(1024)[:, None, None] / 1e5 ** (jnp.arange(0, HEAD, 2) / HEAD)
    tables = {"tokens": 0.02 * noise(VOCAB, WIDTH), "cos": jnp.cos(angles), "sin": jnp.sin(angles)}
    return {"blocks": blocks, "gains": jnp.ones(WIDTH), **tables}


def logits(net: dict, ids: Array, positions: Array, adapters: list, attend: Callable[..., Array]) -> Array:
    cos, sin = net["cos"][positions], net["sin"][positions]

    def normed(x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * net["gains"]

    def rotate(heads: Array) -> Array:
        low, high = jnp.split(heads, 2, -1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    x = net["tokens"][ids]
    for number, block in enumerate(net["blocks"]):
        parts = jnp.split(normed(x) @ block["qkv"], [576, 768], -1)
        for part, (a, b) in adapters[number].items():
            parts[part] += 2.0 * (normed(x) @ a @ b)
        q, k, v = (part.reshape(len(ids), -1, HEAD) for part in parts)
        x += attend(number, rotate(q), rotate(k), v).reshape(x.shape) @ block["out"]
        gate, up = jnp.split(normed(x) @ block["gate_up"], 2, -1)
        x += (jax.nn.silu(gate) * up) @ block["down"]
    return jnp.einsum("tw,vw->tv", normed(x), net["tokens"])


def lora() -> Step:
    def attend(_: int, q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    def loss(adapters: list, net: dict, ids: Array, targets: Array) -> Array:
        scores = logits(net, ids, jnp.arange(len(ids)), adapters, attend)
        return optax.softmax_cross_entropy_with_integer_labels(scores, targets).mean()

    def factors(outputs: int) -> list[Array]:
        return [0.02 * noise(WIDTH, 16), 0.02 * noise(16, outputs)]

    adapters = [{0: factors(576), 2: factors(192)} for _ in range(30)]
    text = [jnp.asarray(RANDOM.integers(VOCAB, size=128)) for _ in range(2)]
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
    return trainer(loss, adapters, [llama(), *text], optimizer)


def decode() -> Step:
    @partial(jax.jit, donate_argnums=1)
    def advance(net: dict, cache: list, ids: Array, start: Array) -> list:
        def attend(number: int, q: Array, *new: Array) -> Array:
            pairs = zip(cache[number], new, strict=True)
            write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
            keys, values = cache[number] = [write(old, part.swapaxes(0, 1)) for old, part in pairs]
            scores = q.reshape(3, 3, HEAD) @ keys.mT * HEAD**-0.5
            return jax.nn.softmax(jnp.where(jnp.arange(1024) > start, -jnp.inf, scores)) @ values

        scores = logits(net, ids, start[None], [{}] * 30, attend)
        return [cache, scores.argmax(-1), scores]

    net, start = llama(), jnp.asarray(512)
    state = [[[noise(3, 1024, HEAD), noise(3, 1024, HEAD)] for _ in range(30)], jnp.asarray([1])]

    def step() -> Array:
        *state[:], scores = advance(net, *state, start)
        return scores

    return step


def encoder() -> Step:
    @jax.jit
    def embed(net: dict, ids: Array, keep: Array) -> Array:
        def normed(x: Array) -> Array:
            return jax.nn.standardize(x, epsilon=1e-5) * net["gains"][0] + net["gains"][1]

        x = normed(net["tokens"][ids] + net["positions"])
        for block in net["blocks"]:
            heads = jnp.split(apply(block["qkv"], x).reshape(*ids.shape, 36, -1), 3, 2)
            mixed = jax.nn.dot_product_attention(*heads, mask=keep[:, None, None])
            x = normed(x + apply(block["out"], mixed.reshape(x.shape)))
            x = normed(x + apply(block["down"], jax.nn.gelu(apply(block["up"], x), approximate=False)))
        pooled = (x * keep[..., None]).sum(1)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)

    sides = {"qkv": (384, 1152), "out": (384, 384), "up": (384, 1536), "down": (1536, 384)}
    blocks = [{name: layer(*pair) for name, pair in sides.items()} for _ in range(6)]
    tables = {"tokens": noise(30522, 384), "positions": noise(128, 384), "gains": noise(2, 384)}
    net = {"blocks": blocks, **tables}
    ids, lengths = RANDOM.integers(30522, size=(8, 128)), RANDOM.integers(96, 129, (8, 1))
    return partial(embed, net, jnp.asarray(ids), jnp.asarray(numpy.arange(128) < lengths))


def resnet18() -> Step:
    """Each batch norm is folded into its convolution."""

    def filters(size: int, inputs: int, outputs: int) -> list[Array]:
        return [0.02 * noise(size, size, inputs, outputs), noise(outputs)]

    def conv(params: list[Array], x: Array, stride: int) -> Array:
        padding, layout = [(len(params[0]) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return params[1] + jax.lax.conv_general_dilated(
            x, params[0], (stride, stride), padding, dimension_numbers=layout
        )

    @jax.jit
    def classify(stem: list, blocks: list, classes: dict, images: Array) -> Array:
        x, padding = jax.nn.relu(conv(stem, images, 2)), [(0, 0), (1, 1), (1, 1), (0, 0)]
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for first, second, shortcut in blocks:
            change = conv(second, jax.nn.relu(conv(first, x, 2 if shortcut else 1)), 1)
            x = jax.nn.relu(change + (conv(shortcut, x, 2) if shortcut else x))
        return apply(classes, x.mean((1, 2)))

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [
        [filters(3, a, b), filters(3, b, b), filters(1, a, b) if a != b else None]
        for a, b in zip(widths, widths[1:], strict=False)
    ]
    return partial(classify, filters(7, 3, 64), blocks, layer(512, 1000), noise(2, 224, 224, 3))


STEPPERS = {"lora": lora, "decode-135m": decode, "encoder": encoder, "resnet18": resnet18}

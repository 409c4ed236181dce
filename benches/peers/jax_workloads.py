"""The workloads in JAX, each one jitted function with its state donated."""

from collections.abc import Callable
from functools import partial

import jax
import numpy
import optax
from jax import Array
from jax import numpy as jnp

GPU = jax.default_backend() == "gpu"
NARROW = jnp.bfloat16 if GPU else jnp.float32
RANDOM = numpy.random.default_rng(0)

# Batch, context, vocabulary, layers, heads and width.
GPTS = {"gpt-mini": (64, 256, 128, 6, 6, 384), "gpt2": (16, 1024, 50304, 12, 12, 768)}

Step = Callable[[], Array]


def noise(*shape: int) -> Array:
    return jnp.asarray(RANDOM.standard_normal(shape, dtype=numpy.float32))


def layer(inputs: int, outputs: int) -> dict:
    return {"weight": 0.02 * noise(inputs, outputs), "bias": jnp.zeros(outputs)}


def apply(params: dict, x: Array) -> Array:
    return x @ params["weight"].astype(x.dtype) + params["bias"].astype(x.dtype)


def trainer(loss: Callable, params: object, inputs: list, optimizer: optax.GradientTransformation) -> Step:
    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: object, moments: object, inputs: list) -> list:
        value, gradients = jax.value_and_grad(loss)(params, *inputs)
        changes, moments = optimizer.update(gradients, moments, params)
        return [optax.apply_updates(params, changes), moments, value]

    state = [params, optimizer.init(params)]

    def step() -> Array:
        *state[:], value = update(*state, inputs)
        return value

    return step


def head() -> Step:
    def loss(layers: list, x: Array, y: Array) -> Array:
        for hidden in layers[:-1]:
            x = jax.nn.gelu(apply(hidden, x), approximate=False)
        return jnp.square(apply(layers[-1], x) - y).mean()

    layers = [layer(768, 256), layer(256, 256), layer(256, 1)]
    return trainer(loss, layers, [noise(64, 768), noise(64, 1)], optax.adamw(3e-4))


def gpt(batch: int, context: int, vocab: int, layers: int, heads: int, width: int) -> Step:
    def gains() -> Array:
        return jnp.stack([jnp.ones(width), jnp.zeros(width)])

    def normed(gains: Array, x: Array) -> Array:
        return (jax.nn.standardize(x, epsilon=1e-5) * gains[0] + gains[1]).astype(NARROW)

    def loss(net: dict, ids: Array, targets: Array) -> Array:
        x = net["tokens"][ids] + net["positions"]
        for block in net["blocks"]:
            qkv = apply(block["qkv"], normed(block["norm1"], x)).reshape(*ids.shape, 3 * heads, -1)
            kernel = "cudnn" if GPU else "xla"
            mixed = jax.nn.dot_product_attention(*jnp.split(qkv, 3, 2), is_causal=True, implementation=kernel)
            x += apply(block["proj"], mixed.reshape(x.shape))
            x += apply(block["down"], jax.nn.gelu(apply(block["up"], normed(block["norm2"], x))))
        logits = normed(net["norm"], x) @ net["tokens"].astype(NARROW).T
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets).mean()

    def block() -> dict:
        sides = {"qkv": (1, 3), "proj": (1, 1), "up": (1, 4), "down": (4, 1)}
        linears = {name: layer(a * width, b * width) for name, (a, b) in sides.items()}
        return {"norm1": gains(), "norm2": gains(), **linears}

    net = {
        "tokens": 0.02 * noise(vocab, width),
        "positions": 0.02 * noise(context, width),
        "blocks": [block() for _ in range(layers)],
        "norm": gains(),
    }
    text = [jnp.asarray(RANDOM.integers(vocab, size=(batch if GPU else 2, context))) for _ in range(2)]
    return trainer(loss, net, text, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4)))


def mixer() -> Step:
    batch, length, width = (8, 2048, 2048) if GPU else (1, 1024, 1024)

    def forward(x: Array, gate: Array, scale: Array, taps: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5) * scale
        padded = jnp.pad(normed, [(0, 0), (3, 0), (0, 0)])
        mixed = sum(padded[:, i : i + length] * taps[i] for i in range(4))
        return (x + jax.nn.silu(mixed) * gate).astype(NARROW)

    @jax.jit
    def with_gradients(leaves: list, upstream: Array) -> list:
        out, backward = jax.vjp(forward, *leaves)
        return [out, *backward(upstream)]

    x, gate, upstream = (noise(batch, length, width).astype(NARROW) for _ in range(3))
    leaves = [x, gate, noise(width), noise(4, width)]
    return lambda: with_gradients(leaves, upstream)[-1]


def stepper(name: str) -> Step:
    return gpt(*GPTS[name]) if name in GPTS else {"head": head, "mixer": mixer}[name]()

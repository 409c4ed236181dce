"""Mamba-2 and the gated delta rule in their chunked forms, for `zoo_workloads.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def chunks(x: Tensor) -> Tensor:
    """From `[batch, length, heads, ..]` to `[batch, heads, chunks, CHUNK, ..]`."""
    return x.transpose(1, 2).unflatten(2, (-1, CHUNK))


def fades(totals: Tensor) -> Tensor:
    """What is left between each two places along the last axis, from running totals of log-decays."""
    places = torch.arange(totals.shape[-1], device=totals.device)
    return (
        (totals[..., :, None] - totals[..., None, :]).masked_fill(places[:, None] < places, -torch.inf).exp()
    )


def state_space(q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor) -> Tensor:
    """Queries and keys have one head."""
    q, k, v, totals = chunks(q), chunks(k), chunks(v), chunks(log_decays).cumsum(-1)
    within = ((q @ k.mT) * fades(totals)) @ v
    written = k.mT @ (v * (totals[..., -1:] - totals).exp()[..., None])
    carried = fades(F.pad(totals[..., -1].cumsum(-1), (1, 0)))[..., :-1, 1:]
    states = (carried @ written.flatten(-2)).view_as(written)
    return (within + (q @ states) * totals.exp()[..., None]).flatten(2, 3).transpose(1, 2)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, rates: Tensor) -> Tensor:
    q, k, v, rates = chunks(q), chunks(k), chunks(v), chunks(rates)[..., None]
    totals = chunks(log_decays).cumsum(-1)
    pairs, since = fades(totals), totals.exp()[..., None]
    identity = torch.eye(CHUNK, device=q.device).expand_as(pairs)
    lower = (k @ k.mT) * rates * pairs
    inverses = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
    parts = inverses @ (v * rates), inverses @ (k * rates * since)
    onward = (k * (totals[..., -1:] - totals).exp()[..., None]).to(parts[0].dtype)
    state = since.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1])
    states, updates = [], []
    for fresh, read, keys, whole in zip(
        *(x.unbind(2) for x in (*parts, onward, since[..., -1:, :])), strict=True
    ):
        states.append(state.to(fresh.dtype))
        updates.append(fresh - read @ states[-1])
        state = state * whole + keys.mT @ updates[-1]
    out = ((q @ k.mT) * pairs) @ torch.stack(updates, 2) + (q @ torch.stack(states, 2)) * since
    return out.flatten(2, 3).transpose(1, 2)


def filtered(w: dict[str, Tensor], x: Tensor) -> Tensor:
    """As shifted products, which torch.compile fuses."""
    padded, taps = F.pad(x, (0, 0, 3, 0)), w["conv1d.weight"][:, 0]
    total = sum(padded[:, tap : tap + x.shape[1]] * taps[:, tap] for tap in range(4))
    return F.silu(total + w.get("conv1d.bias", 0)).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, eps)


def mamba2(w: dict[str, Tensor], x: Tensor) -> Tensor:
    heads = len(w["D"])
    gate, mixed, steps = F.linear(x, w["in_proj.weight"]).split([64 * heads, 64 * heads + 256, heads], -1)
    v, k, q = filtered(w, mixed).split([64 * heads, 128, 128], -1)
    v, steps = v.unflatten(-1, (heads, 64)), F.softplus(steps + w["dt_bias"])
    out = state_space(q[:, :, None], k[:, :, None], v * steps[..., None], -w["A_log"].exp() * steps)
    gated = (out + v * w["D"][:, None]).flatten(2) * F.silu(gate)
    return F.linear(rms_norm(gated, w["norm.weight"], 1e-5), w["out_proj.weight"])


def delta(w: dict[str, Tensor], x: Tensor) -> Tensor:
    mixed, gate, rates, steps = (F.linear(x, w[f"in_proj_{name}.weight"]) for name in ("qkv", "z", "b", "a"))
    q, k, v = (part.unflatten(-1, (-1, 128)) for part in filtered(w, mixed).chunk(3, -1))
    q, k = (own * (own.square().sum(-1, True) + 1e-6).rsqrt() for own in (q, k))
    log_decays = -w["A_log"].exp() * F.softplus(steps + w["dt_bias"])
    out = delta_rule((q * 128**-0.5).to(v.dtype), k.to(v.dtype), v, log_decays, rates.sigmoid())
    return F.linear(rms_norm(out, w["norm.weight"], 1e-6).flatten(2) * F.silu(gate), w["out_proj.weight"])

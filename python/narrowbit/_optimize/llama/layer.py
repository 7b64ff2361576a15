"""A decoder layer as four products, with one fused operation before each."""

import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from narrowbit import ops
from narrowbit._optimize.block import FusedBlock
from narrowbit._optimize.llama.architectures import is_known
from narrowbit._optimize.llama.cache import LayerCache
from narrowbit._optimize.matching import require
from narrowbit._optimize.projection import Projection
from narrowbit._optimize.verification import STREAM_SCALE, Probes, verify

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_PROBE_TOKENS = 8


class Residual(NamedTuple):
    """Hidden states as a sum, which the next norm makes on its way."""

    stream: Tensor
    branch: Tensor | None = None

    def total(self) -> Tensor:
        return self.stream if self.branch is None else self.stream + self.branch


class Position(NamedTuple):
    """Where a decoding step is. All of it is on the device."""

    cos: Tensor
    sin: Tensor
    start: Tensor  # the new token's index in the cache
    length: Tensor  # one more
    mask: Tensor | None  # [batch, capacity], false at padding


def normalize(norm: Any, hidden: Residual, quantize: torch.dtype | None) -> tuple[Tensor, Any]:
    return ops.normalize(
        hidden.stream,
        "rms",
        norm.variance_epsilon,
        weight=norm._parameters["weight"],
        branch=hidden.branch,
        quantize=quantize,
    )


class FusedLayer(FusedBlock):
    """Is run by the `StackForward` of its model, which keeps the residual sum open."""

    def __init__(self, layer: Any) -> None:
        _check_structure(layer)
        attention, mlp = layer.self_attn, layer.mlp
        self._attention = attention
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if _has_norms(attention) else None
        self._activation: Any = _ACTIVATIONS[type(mlp.act_fn).__name__]
        self._rotates = getattr(attention, "use_rope", True)
        self._eager = sys.modules[type(attention).__module__].eager_attention_forward
        self._qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = Projection(attention.o_proj)
        self._gate_up = Projection(mlp.gate_proj, mlp.up_proj)
        self._down = Projection(mlp.down_proj)

        weight = layer.input_layernorm.weight
        self.dtype, self.device = weight.dtype, weight.device
        self.width = self._qkv.in_features
        self.head_size: int = attention.head_dim
        self.key_heads = self._qkv.sizes[1] // self.head_size
        # transformers renamed the argument, and gave the cache the call's keywords.
        self._is_renamed = "cache" in inspect.signature(type(attention).forward).parameters

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """A layer is called by itself for the sake of hooks or gradients, so as it always was."""
        return NotImplemented

    @property
    def window(self) -> int | None:
        """Mistral has one for the whole model, and Llama none."""
        attention = self._attention
        owner = attention.config if type(attention).__name__ == "MistralAttention" else attention
        return getattr(owner, "sliding_window", None)

    def __call__(
        self,
        hidden: Residual,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        store: Any = None,
        **options: Any,
    ) -> Residual:
        """Takes the original's keywords. A `store` for keys and values replaces the cache."""
        attention = self._attention
        cache = options.pop("cache" if self._is_renamed else "past_key_values", None)
        stream, (query, key, value) = self._project(hidden)
        if self._rotates or self._head_norms:
            self._rotate(query, key, None, *position_embeddings, out=(query, key, None))
        if (cache := cache if store is None else store) is not None:
            extras = {"kwargs": options} if self._is_renamed else {}
            key, value = cache.update(key, value, attention.layer_idx, **extras)
        if (window := self.window) is not None:
            options["sliding_window"] = window
        implementation = attention.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, self._eager)
        options |= {"dropout": 0.0, "scaling": attention.scaling}
        attended = attend(attention, query, key, value, attention_mask, **options)[0]
        [branch] = self._out.of_floats(attended.reshape(*stream.shape[:-1], -1))
        return self._feed_forward(Residual(stream, branch))

    def decode(
        self, hidden: Residual, cache: LayerCache, at: Position, window: int | None
    ) -> Residual:
        """One token of each sequence."""
        stream, (query, key, value) = self._project(hidden)
        out = query, cache.keys, cache.values
        self._rotate(
            query, key, value, at.cos, at.sin, out=out, start=at.start, cache_scales=cache.scales
        )
        attended = ops.decode_attention(
            query.squeeze(2),
            cache.keys,
            cache.values,
            at.length,
            scale=self._attention.scaling,
            mask=at.mask,
            window=window,
            cache_scales=cache.scales,
            quantize=self._out.quantize,
        )
        [branch] = self._out(attended, self.dtype)
        return self._feed_forward(Residual(stream, branch))

    def _project(self, hidden: Residual) -> tuple[Tensor, list[Tensor]]:
        """From [batch, tokens, n], or [batch, n] for one token, to [batch, heads, tokens, size]."""
        stream, tokens = normalize(self._norms[0], hidden, self._qkv.quantize)
        parts = self._qkv(tokens, self.dtype)
        if stream.dim() == 2:
            return stream, [part.view(part.shape[0], -1, 1, self.head_size) for part in parts]
        return stream, [part.unflatten(2, (-1, self.head_size)).transpose(1, 2) for part in parts]

    def _rotate(
        self, query: Tensor, key: Tensor, value: Any, cos: Any, sin: Any, **destination: Any
    ) -> None:
        if not self._rotates:
            cos = sin = None
        if (norms := self._head_norms) is not None:
            destination["norms"] = norms[0].weight, norms[1].weight
            destination["eps"] = norms[0].variance_epsilon
        ops.rotate_heads(query, key, value, cos, sin, pairing="halves", **destination)

    def _feed_forward(self, hidden: Residual) -> Residual:
        stream, tokens = normalize(self._norms[1], hidden, self._gate_up.quantize)
        gate, up = self._gate_up(tokens, self.dtype)
        tokens = ops.activate(gate, self._activation, times=up, quantize=self._down.quantize)
        del gate, up  # the largest tensors of a prefill
        return Residual(stream, self._down(tokens, self.dtype)[0])

    def verify(self, layer: Any) -> float:
        def original(hidden: Tensor, cos: Tensor, sin: Tensor) -> Any:
            return type(layer).forward(layer, hidden, position_embeddings=(cos, sin))

        def fused(hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return self(Residual(hidden), position_embeddings=(cos, sin)).total()

        probes = Probes(self.device, self.dtype)
        hidden = probes.normal(1, _PROBE_TOKENS, self.width, scale=STREAM_SCALE)
        angles = probes.normal(1, _PROBE_TOKENS, self.head_size // 2).repeat(1, 1, 2)
        return verify(original, fused, hidden, angles.cos(), angles.sin())


def _has_norms(attention: Any) -> bool:
    return "q_norm" in attention._modules


def _check_structure(layer: Any) -> None:
    require(is_known(layer, "DecoderLayer"), f"{type(layer).__name__} has no fused form")
    attention = layer.self_attn
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    parts = [(attention, "Attention"), (layer.mlp, "MLP")]
    if is_known(attention, "Attention") and _has_norms(attention):
        norms += [attention.q_norm, attention.k_norm]
    for part, role in (*parts, *((norm, "RMSNorm") for norm in norms)):
        require(is_known(part, role), f"it has a {type(part).__name__} for its {role}")
    require(len({norm.variance_epsilon for norm in norms[2:]}) < 2, "its heads' norms differ")
    activation = type(layer.mlp.act_fn).__name__
    require(activation in _ACTIVATIONS, f"its activation is {activation}")
    drops = attention.training and attention.attention_dropout
    require(not drops, "it is in training mode, with dropout")
    size = attention.head_dim
    require(size % 16 == 0 and size <= 256, f"its head size is {size}, not 16, 32, ... or 256")

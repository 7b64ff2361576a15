"""From projected queries, keys and values to attention's output."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._attention.diffusion import Redirection, is_redirected
from narrowbit._optimize.diffusion.parts import Norm, require_class, require_sequence
from narrowbit._optimize.matching import require
from narrowbit._optimize.projection import Projection
from narrowbit.ops._arguments import FLOAT_DTYPES


class Rotation(NamedTuple):
    """Both are [batch or 1, tokens, head size]. Neighbouring channels turn together."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def of_pairs(cls, tables: Tensor) -> "Rotation":
        """From cosines and sines in [2, batch or 1, tokens, head size / 2]."""
        return cls(*tables.unsqueeze(-1).expand(*tables.shape, 2).flatten(-2).unbind())

    @classmethod
    def of_turns(cls, turns: Tensor) -> "Rotation":
        """From complex [batch or 1, tokens, head size / 2]."""
        return cls.of_pairs(torch.view_as_real(turns.resolve_conj()).movedim(-1, 0))


def is_table(table: Any, stream: Tensor, *shapes: tuple[int, ...], turns: bool = False) -> bool:
    """Whether `table` has one of `shapes`, and holds floats or, with `turns`, complex numbers."""
    dtypes = (torch.complex64,) if turns else FLOAT_DTYPES
    is_beside = type(table) is Tensor and table.device == stream.device
    return is_beside and table.shape in shapes and table.dtype in dtypes


class HeadNorms:
    """An RMSNorm over each head of the query, and one of the key."""

    def __init__(self, of_query: Any, of_key: Any) -> None:
        self.query, self.key = Norm(of_query), Norm(of_key)
        for norm in (self.query, self.key):
            is_plain = norm.kind == "rms" and norm.tensors.get("bias") is None
            require(is_plain and norm.weight.dim() == 1, "its heads have another kind of norm")
        require(self.query.eps == self.key.eps, "its queries and keys differ in epsilon")


class Attention:
    """Ends in the call that the module's processor ends in, so its back end stays in force."""

    def __init__(self, module: Any, kind: type, processor: type) -> None:
        require_class(module, kind)
        require_class(module.processor, processor)
        is_fused = getattr(module, "fused_projections", False)
        require(not is_fused, "diffusers has fused its projections")
        self.width: int = module.inner_dim
        self.head_size: int = module.inner_dim // module.heads
        self._processor = module.processor
        self._context = Redirection if is_redirected(module) else nullcontext

    def is_parallel(self) -> bool:
        return self._processor._parallel_config is not None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Takes and returns [batch, tokens, width], whose rows may be slices."""
        heads = self._split(query), self._split(key), self._split(value)
        backend = self._processor._attention_backend
        with self._context():
            output: Tensor = dispatch_attention_fn(*heads, attn_mask=mask, backend=backend)
        return output.flatten(2).to(query.dtype)

    def rotate(
        self,
        projected: Sequence[Tensor],
        norms: HeadNorms | None,
        rotation: Rotation | None,
        out: Sequence[Tensor] | None = None,
    ) -> None:
        """Normalizes and turns a query and a key in place, or into `out` along with a value."""
        inputs: list[Any] = [self._split(each).transpose(1, 2) for each in projected]
        outputs = inputs if out is None else [self._split(each).transpose(1, 2) for each in out]
        if len(inputs) == 2:
            inputs.append(None)
        options: dict[str, Any] = {"out": tuple(outputs), "pairing": "neighbours"}
        if norms is not None:
            options |= {"norms": (norms.query.weight, norms.key.weight), "eps": norms.query.eps}
        cos, sin = rotation or (None, None)
        ops.rotate_heads(inputs[0], inputs[1], inputs[2], cos, sin, **options)

    def _split(self, rows: Tensor) -> Tensor:
        return rows.view(*rows.shape[:2], -1, self.head_size)


def output_projection(module: Any) -> Projection:
    require_sequence(module.to_out, None, nn.Dropout)
    return Projection(module.to_out[0])

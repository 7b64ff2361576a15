"""The model's side of one call of `generate`: the prompt's logits, and then each token's."""

from typing import Any, Self, cast

import torch
from torch import Tensor

from narrowbit._optimize.llama.layer import FusedLayer
from narrowbit._optimize.llama.rotation import follows_length, rotations
from narrowbit._optimize.llama.stack import StackForward
from narrowbit._optimize.llama.step import Setup, Step

# A larger cache is freed when the call ends. Recording its graph again costs a few tokens' time.
_KEPT_BYTES = 256 * 2**20


class Decoder:
    """Has a `Step` to itself, so calls may overlap, in threads or from within a callback.

    The embedding, the rotary embedding and the head are the model's own, called outside the graph.
    If it `watches`, it looks before each step for layers that a callback has changed.
    """

    def __init__(self, model: Any, layers: list[FusedLayer], *, watches: bool) -> None:
        self._model, self._layers, self._watches = model, tuple(layers), watches
        self._stack: StackForward = model.model.forward
        self._device: torch.device = layers[0].device
        self._stream = torch.cuda.current_stream(self._device) if self._on_gpu else None
        self.can_run_ahead = self._on_gpu and not follows_length(model.model.rotary_emb)

    @property
    def _on_gpu(self) -> bool:
        return self._device.type == "cuda"

    def __enter__(self) -> Self:
        try:
            self._step = self._stack.idle_steps.pop()
        except IndexError:
            self._step = Step(self._device)
        if self._step.device != self._device:
            self._step = Step(self._device)
        self._hold_weights()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._stream is not None:
            self._stream.synchronize()  # a step that ran ahead still uses the graph's memory
        cache = self._step.cache
        if error or not self._on_gpu or cache is None or cache.nbytes > _KEPT_BYTES:
            self._step.release()
        self._stack.idle_steps[:] = [self._step]

    def prefill(
        self, prompt: Tensor, mask: Tensor, positions: Tensor, cache: Any, max_length: int | None
    ) -> Tensor:
        """`cache` is transformers' own and empty. It tells which layers forget old tokens."""
        base, first = self._model.model, self._layers[0]
        limits = [getattr(part, "sliding_window", None) for part in cache.layers]
        windows = tuple(
            limit or layer.window for layer, limit in zip(self._layers, limits, strict=True)
        )
        visible = mask.bool()
        setup = Setup(
            windows,
            len(prompt),
            not visible.all(),
            self._stack.cache_dtype or first.dtype,
            torch.is_inference_mode_enabled(),
            self._stream and self._stream.cuda_stream,
        )
        store = self._step.begin(self._layers, setup, visible, max_length and max_length - 1)
        inputs = {"attention_mask": mask, "position_ids": positions, "use_cache": False}
        hidden = self._stack.run(self._layers, store, 1, prompt, **inputs, return_dict=True)[0]
        like = hidden.new_empty(0)
        self._rotations = rotations(base.rotary_emb, like, positions[:, -1:])
        return self._head(hidden[:, -1])

    def next_logits(self, tokens: Tensor) -> Tensor:
        if self._watches:
            self._follow_changes()
        embeddings = self._model.model.embed_tokens(tokens[:, None])[:, 0]
        return self._head(self._stack.final_norm(self._step(embeddings, next(self._rotations))))

    def export(self, cache: Any, length: int) -> None:
        """Fills transformers' cache, from which a later call can go on."""
        assert self._step.cache is not None
        for index, (stored, layer) in enumerate(
            zip(self._step.cache.layers, self._layers, strict=True)
        ):
            cache.update(*stored.read(length, layer.dtype), index)

    def _head(self, hidden: Tensor) -> Tensor:
        return cast(Tensor, self._model.lm_head(hidden[:, None])[:, 0])

    def _hold_weights(self) -> None:
        """Should another thread replace one, the graph still reads memory that is its own."""
        if self._on_gpu:
            self._weights = [weight.data for weight in self._model.model.layers.parameters()]

    def _follow_changes(self) -> None:
        layers = tuple(self._stack.layers())
        if layers == self._layers:
            return
        if list(map(_layout, layers)) != list(map(_layout, self._layers)):
            raise RuntimeError(
                "generate: a layer was moved, cast, or given a hook or an adapter during the call; "
                "make such changes between calls"
            )
        self._layers = layers
        self._step.use(layers)
        self._hold_weights()


def _layout(layer: object) -> object:
    if not isinstance(layer, FusedLayer):
        return None
    return layer.device, layer.dtype, layer.key_heads, layer.head_size, layer.window

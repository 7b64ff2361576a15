"""The quantized experts of a mixture-of-experts layer."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # the public one takes seconds to import

from narrowbit._nn.expert_stack import ExpertStack, can_stack, routes_by_expert
from narrowbit._nn.float_experts import Projections, matrices_of, without_weights
from narrowbit._nn.linear import QuantizedLinear
from narrowbit._nn.schemes import Scheme


class QuantizedExperts(nn.Module):
    """Stands in for one of transformers' modules of experts, in either of two forms.

    At first each expert has three linear layers, named as checkpoints name them: `0.up_proj`. That
    runs every scheme, one expert at a time. `stack` then joins the layers where it can into
    `gate_up` and `down`, which run all experts at once and never wait for the device.
    """

    _is_hf_initialized = True

    gate_up: ExpertStack
    down: ExpertStack

    def __init__(
        self, module: nn.Module, projections: Projections, layer_of: Callable[[Tensor], nn.Module]
    ) -> None:
        """`layer_of` makes a layer of each weight in `module`, which is left as it was."""
        super().__init__()
        matrices = matrices_of(module)
        self.num_experts = len(matrices)
        self.projections = projections
        self.is_stacked = False
        # Architectures differ in their activation. It is no child, as it cannot run by itself.
        self._activation: Any
        vars(self)["_activation"] = without_weights(module)
        for expert, weights in enumerate(matrices):
            layers = dict(zip(projections, map(layer_of, weights), strict=True))
            self.add_module(str(expert), nn.ModuleDict(layers))
        self.train(module.training)

    @classmethod
    def from_float(cls, module: nn.Module, scheme: Scheme, projections: Projections) -> Self:
        """Quantizes experts for which `experts_obstacle` finds nothing, to a dynamic scheme."""

        def quantized(weight: Tensor) -> nn.Module:
            return QuantizedLinear._from_tensors(weight, None, scheme, None)

        experts = cls(module, projections, quantized)
        experts.stack()
        return experts

    def stack(self) -> None:
        """Does nothing unless the grouped matmul can run all the layers, and they are in memory."""
        if self.is_stacked:
            return
        experts = [self._layers(expert) for expert in range(self.num_experts)]
        layers = [layer for own in experts for layer in own]
        if not can_stack(layers) or layers[0].weight.is_meta:
            return
        gate_up = ExpertStack([own[:2] for own in experts]).train(self.training)
        down = ExpertStack([own[2:] for own in experts]).train(self.training)
        self._modules.clear()
        self.gate_up, self.down, self.is_stacked = gate_up, down, True

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes [tokens, hidden], and [tokens, routes] twice. An id out of range adds nothing."""
        if self.is_stacked:
            inner = self.gate_up(hidden_states, top_k_index).flatten(0, 1)
            rows = self.down(self._activation._apply_gate(inner), top_k_index.flatten())
        else:
            rows = self._one_at_a_time(hidden_states, top_k_index)
        weights = top_k_weights.to(rows.dtype).unsqueeze(1)
        mixed = torch.bmm(weights, rows.unflatten(0, top_k_index.shape))
        return mixed.squeeze(1).to(hidden_states.dtype)

    def stacked_layers(self) -> Iterator[tuple[str, QuantizedLinear]]:
        """The name of each layer that was stacked, with an empty one like it."""
        for stack, names in self._stacks():
            empty = stack.empty_part()
            yield from ((name, empty) for name in names)

    def stacked_state(self) -> dict[str, Tensor]:
        """The state dict that the layers had before they were stacked."""
        return {
            f"{name}.{key}": tensor
            for stack, names in self._stacks()
            for name, tensors in zip(names, stack.part_tensors(), strict=True)
            for key, tensor in tensors.items()
        }

    def _stacks(self) -> Iterator[tuple[ExpertStack, list[str]]]:
        for stack, parts in (
            (self.gate_up, self.projections[:2]),
            (self.down, self.projections[2:]),
        ):
            yield stack, [f"{index}.{part}" for index in range(self.num_experts) for part in parts]

    def _layers(self, expert: int) -> list[Any]:
        return [self.get_submodule(f"{expert}.{name}") for name in self.projections]

    @_disable_dynamo  # its sizes change with each call
    def _one_at_a_time(self, tokens: Tensor, ids: Tensor) -> Tensor:
        rows = tokens.new_zeros(ids.numel(), tokens.shape[1])
        for expert, places in routes_by_expert(ids, self.num_experts):
            gate, up, down = self._layers(expert)
            own = tokens[places // ids.shape[1]]
            inner = self._activation._apply_gate(torch.cat([gate(own), up(own)], dim=1))
            rows[places] = down(inner).to(rows.dtype)
        return rows

"""Seeded shapes, options and values."""

import random

import torch

from op_reference import FLOATS, activations, random_codes, random_scales


class Draw:
    """Shapes and options follow from `seed` alone, and values from `values` too.

    Values are drawn on the CPU, so that every device gets the same. `large` sizes fill a GPU, and
    `tokens` fixes the number of rows.
    """

    def __init__(self, seed, device, *, large=False, tokens=None, values=0):
        self.device, self._is_large, self._tokens = device, large, tokens
        self._chance = random.Random(seed)
        torch.default_generator.manual_seed(self._chance.getrandbits(30) + values)

    def pick(self, *choices):
        return self._chance.choice(choices)

    def maybe(self, value=True):
        return self.pick(value, None)

    def dtype(self):
        return self.pick(*FLOATS)

    def size(self, most, large=None, step=1):
        """A multiple of `step`: often at the edge of a tile, and often fit for wide loads."""
        if self._is_large and large:
            size = self._chance.randint(large // 3, large)
            step = max(step, self.pick(1, 16, 16, 128))
        else:
            edge = 2 ** self._chance.randrange(most.bit_length())
            anywhere = self._chance.randint(1, most)
            size = self.pick(edge + self.pick(-1, 0, 1), anywhere, -(-anywhere // 16) * 16)
            size = min(size, most)
        return max(size // step, 1) * step

    def tokens(self, most, large=None):
        drawn = self.size(most, self.pick(large, large, None))
        return drawn if self._tokens is None else self._tokens

    def leading(self, most, large=None):
        """The sizes before a last dimension."""
        outer = self.pick((), (), (2,), (3,), (1, 2), (2, 2))
        share = torch.Size(outer).numel()
        return *outer, self.tokens(most // share, large and large // share)

    def placed(self, tensor):
        """On the device, and now and then broadcast along one dimension."""
        tensor = tensor.to(self.device)
        axis = self._chance.randrange(24)
        if axis >= tensor.dim() - 1 or tensor.numel() == 0:
            return tensor
        return tensor.narrow(axis, 0, 1).expand(tensor.shape)

    def gaussian(self, *shape, dtype=torch.float32, spread=1.0):
        return self.placed((torch.randn(shape) * spread).to(dtype))

    def activations(self, *shape, dtype=None):
        """Rows of very different sizes. Some are padding, and some too small to invert in fp16."""
        factors = torch.tensor([0, 1e-4, *[1] * 8])[torch.randint(10, (*shape[:-1], 1))]
        values = activations(*shape, dtype=torch.float32) * factors + 0.0
        return self.placed(values.to(dtype or self.dtype()))

    def codes(self, *shape, dtype):
        return self.placed(random_codes(shape, dtype, "cpu"))

    def scales(self, *shape):
        return self.placed(random_scales(*shape, device="cpu") / 4)

    def integers(self, low, high, *shape, dtype=None):
        dtype = dtype or self.pick(torch.int32, torch.int64)
        return self.placed(torch.randint(low, high, shape, dtype=dtype))

    def flags(self, *shape):
        return self.placed(torch.rand(shape) < self.pick(0.05, 0.5, 0.99))

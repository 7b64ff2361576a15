import math

import pytest
import torch

from narrowbit import ops

X = torch.ones(2, 4, 8, 16, dtype=torch.bfloat16)
WIDE = torch.ones(1, 1, 2, 257, dtype=torch.bfloat16)
PACKED = X[0].transpose(0, 1)
STARTS = torch.tensor([0, 3, 8])

CASES = [
    ("`query` has shape", lambda: ops.attention(X[0], X, X)),
    ("`key` has dtype float16", lambda: ops.attention(X, X.half(), X)),
    ("`value` has dtype float32", lambda: ops.attention(X, X, X.float())),
    ("`query` has dtype float64", lambda: ops.attention(X.double(), X.double(), X.double())),
    ("`key` has shape", lambda: ops.attention(X, X[:, :3], X[:, :3])),
    ("`key` has shape", lambda: ops.attention(X, X[:1], X[:1])),
    ("`key` has shape", lambda: ops.attention(X, X[..., :8], X)),
    ("`value` has shape", lambda: ops.attention(X, X, X[:, :, :7])),
    ("`value` has shape", lambda: ops.attention(X, X, X[:, :2])),
    ("256", lambda: ops.attention(WIDE, WIDE, WIDE)),
    ("`mask` has shape", lambda: ops.attention(X, X, X, torch.ones(8, 7))),
    ("`mask` has shape", lambda: ops.attention(X, X, X, torch.ones(2, 8, 8))),
    ("`mask` has dtype int64", lambda: ops.attention(X, X, X, torch.ones(8, 8).long())),
    ("`causal` is True", lambda: ops.attention(X, X, X, causal=True)),
    ("`scale` is", lambda: ops.attention(X, X, X, scale=math.nan)),
    ("cpu and meta", lambda: ops.attention(X, X.to("meta"), X)),
    ("`key_starts` has shape", lambda: ops.packed_attention(*[PACKED] * 3, STARTS, STARTS[:2])),
    ("starts` has dtype", lambda: ops.packed_attention(*[PACKED] * 3, STARTS.float(), STARTS)),
    ("`layout` is 'NDH'", lambda: ops.subtract_mean(X, layout="NDH")),
    ("`input` has dtype float32", lambda: ops.quantize_channels(X.float())),
    ("`max_code` is", lambda: ops.quantize_channels(X, max_code=0.0)),
    ("`group_size` is 48", lambda: ops.quantize_token_groups(X, 48)),
    ("`pad_to` is 48", lambda: ops.quantize_token_groups(X, 32, pad_to=48)),
    ("`mean` has shape", lambda: ops.quantize_token_groups(X, 32, mean=X[:, 0])),
    ("`mean` has dtype", lambda: ops.quantize_token_groups(X, 32, mean=X[:, :, 0].float())),
]


@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_bad_arguments_are_named(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_gradient_is_refused_and_not_dropped():
    trained = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="`value` requires a gradient"):
        ops.attention(X, X, trained)
    with pytest.raises(RuntimeError, match="`mask` requires a gradient"):
        ops.attention(X, X, X, trained[..., :8])
    with torch.no_grad():
        assert torch.equal(ops.attention(X, X, trained), X)


def test_mixed_devices(cuda):
    x = X.to(cuda)
    with pytest.raises(ValueError, match="`mask` has device cpu"):
        ops.attention(x, x, x, X[..., :8])
    with pytest.raises(ValueError, match="starts` has device cpu"):
        ops.packed_attention(*[PACKED.to(cuda)] * 3, STARTS, STARTS)

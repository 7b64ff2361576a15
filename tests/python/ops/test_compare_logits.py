import math

import pytest
import torch

from narrowbit import ops
from op_reference import assert_logit_figures

INF = math.inf


def assert_matches(*operands):
    assert_logit_figures(ops.compare_logits(*operands), *operands)


@pytest.mark.parametrize("vocabulary", [1, 7, 513, 4097, 50257])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.float32), (torch.bfloat16, torch.float16)], ids=str
)
@pytest.mark.parametrize("noise", [1e-3, 3.0])
def test_matches_float64(backend, vocabulary, dtypes, noise):
    logits = torch.randn(2, 3, vocabulary, device=backend) * 4 - 100
    other = logits + noise * torch.randn_like(logits) + 30
    targets = torch.randint(vocabulary, (2, 3), device=backend)
    assert_matches(logits.to(dtypes[0]), other.to(dtypes[1]), targets)


def test_any_strides(backend):
    reference = torch.randn(9001, 5, device=backend).T
    candidate = torch.randn(7, 9010, device=backend).half()[1:6, 3:9004]
    assert_matches(reference, candidate, torch.randint(9001, (10,), device=backend)[::2].int())


def test_equal_logits_diverge_by_exactly_nothing(backend):
    logits = (torch.randn(6, 20001, device=backend) * 9).bfloat16()
    result = ops.compare_logits(logits, logits.float(), logits.argmin(-1))
    assert result.kl.tolist() == [0] * 6
    assert torch.equal(result.reference_loss, result.candidate_loss)


def test_ties_go_to_the_first_token(backend):
    logits = torch.zeros(3, 10000, device=backend)
    logits[1, [9000, 4600, 4700, 5112]] = logits[2, [513, 2, 9999]] = 1
    result = ops.compare_logits(logits, logits.flip(0), torch.zeros(3, device=backend).long())
    assert (result.reference_top.tolist(), result.candidate_top.tolist()) == (
        [0, 4600, 2],
        [2, 4600, 0],
    )


@pytest.mark.parametrize("banned", [-INF, torch.finfo(torch.float32).min])
def test_banned_tokens(backend, banned):
    reference, candidate = torch.randn(2, 3, 9000, device=backend)
    reference[:2, :5000] = banned
    candidate[0, :5000] = candidate[2, 17] = banned
    assert_matches(reference, candidate, torch.tensor([8000, 3, 17], device=backend))


@pytest.mark.parametrize("value", [math.nan, INF])
@pytest.mark.parametrize("column", [0, 4100, 8999])
def test_a_broken_logit_spoils_its_own_figures(backend, value, column):
    reference, candidate = torch.randn(2, 3, 9000, device=backend)
    reference[:, 8000] = candidate[:, 8000] = 1000  # all that came before then weighs nothing
    reference[0, column] = candidate[1, column] = value
    result = ops.compare_logits(reference, candidate, torch.ones(3, device=backend).long())
    spoiled = torch.stack(result[:3]).isnan().tolist()
    assert spoiled == [[True, False, False], [False, True, False], [True, True, False]]


def test_a_target_out_of_range_gives_nan_losses(backend):
    logits = torch.randn(3, 10, device=backend)
    result = ops.compare_logits(logits, logits, torch.tensor([-100, 10, 9], device=backend))
    assert result.candidate_loss.isnan().tolist() == [True, True, False]


def test_no_rows(device):
    logits = torch.zeros(2, 0, 5, device=device)
    assert ops.compare_logits(logits, logits, logits[..., 0].long()).kl.shape == (2, 0)


@pytest.mark.parametrize(
    ("candidate", "targets", "message"),
    [
        (torch.zeros(3, 2, 5), torch.zeros(2, 3).long(), r"`candidate` has shape \[3, 2, 5\]"),
        (torch.zeros(2, 3, 5), torch.zeros(6).long(), r"`targets` has shape \[6\]"),
        (torch.zeros(2, 3, 5), torch.zeros(2, 3), "`targets` has dtype float32"),
        (torch.zeros(2, 3, 5).long(), torch.zeros(2, 3).long(), "`candidate` has dtype int64"),
    ],
)
def test_mismatched_arguments(candidate, targets, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.compare_logits(torch.zeros(2, 3, 5), candidate, targets)


def test_an_empty_vocabulary_is_refused():
    with pytest.raises(ValueError, match="at least one column"):
        ops.compare_logits(torch.zeros(2, 0), torch.zeros(2, 0), torch.zeros(2).long())

"""The reductions."""

import torch

from narrowbit import ops
from op_cases.case import Case, cases_of, dense
from op_cases.quantizers import equals, tokens_of
from op_reference import assert_logit_figures


@cases_of(ops, "column_amax")
def column_amax(op, draw):
    x = tokens_of(draw)
    running = draw.maybe(draw.gaussian(x.shape[-1]).abs())
    start = torch.zeros(x.shape[-1], device=x.device) if running is None else running
    expected = torch.cat([start[None], x.flatten(0, -2).float().abs()]).amax(0)
    return Case(op, equals(expected), input=x, running=dense(running, is_output=True))


@cases_of(ops, "squared_error")
def squared_error(op, draw):
    candidate = tokens_of(draw)
    exact = draw.activations(*candidate.shape)
    terms = candidate.double() - exact.double(), exact.double()
    expected = torch.stack([term.square().sum() for term in terms])

    def check(sums):
        torch.testing.assert_close(sums, expected, rtol=1e-9, atol=0)

    return Case(op, check, candidate=candidate, reference=exact)


@cases_of(ops, "row_sums")
def row_sums(op, draw):
    codes = draw.codes(draw.tokens(150, 20000), draw.size(1500, 200), dtype=torch.int8)
    return Case(op, equals(codes.sum(1).int()), codes=codes)


@cases_of(ops, "compare_logits")
def compare_logits(op, draw):
    shape = *draw.leading(12, 40), draw.size(draw.pick(300, 5000), 30000)
    operands = {
        "reference": draw.gaussian(*shape, dtype=draw.dtype(), spread=4),
        "candidate": draw.gaussian(*shape, dtype=draw.dtype(), spread=4),
        "targets": draw.integers(0, shape[-1], *shape[:-1]),
    }
    return Case(op, lambda figures: assert_logit_figures(figures, **operands), **operands)

import numpy as np
import pytest
import torch
from PIL import Image

from gating import gate_case

FORMS = {
    "bytes": (lambda pixels: pixels, (0, 255)),
    "unit": (lambda pixels: pixels / 255, (0, 1)),
    "signed": (lambda pixels: pixels / 127.5 - 1, (-1, 1)),
    "float bytes": (lambda pixels: pixels.astype(np.float32), (0, 255)),
    "10 bits": (lambda pixels: pixels.astype(np.uint16) * 4, (0, 1020)),
    "tensor": (lambda pixels: torch.tensor(pixels).movedim(-1, -3) / 255, (0, 1)),
    "batch of one": (lambda pixels: torch.tensor(pixels)[None].bfloat16(), (0, 255)),
}


def values(case):
    return [metric.value for metric in case.metrics]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_pair_gets_the_same_figures(picture, clip, form):
    convert, value_range = FORMS[form]
    for make in (picture, clip):
        expected = gate_case(make(0), make(1))
        case = gate_case(convert(make(0)), convert(make(1)), value_range=value_range)
        assert case.task == expected.task
        assert values(case) == pytest.approx(values(expected), rel=1e-4)


def test_kinds_can_be_mixed_and_are_left_unchanged(picture, clip, tmp_path, device):
    expected = values(gate_case(picture(0), picture(1), device=device))
    tensor = (torch.tensor(picture(1), device=device) / 127.5 - 1).requires_grad_()
    before = tensor.clone()
    np.save(tmp_path / "b.npy", before.detach().cpu().numpy())
    for candidate in (tensor, tmp_path / "b.npy"):
        case = gate_case(Image.fromarray(picture(0)), candidate, value_range=(-1, 1), device=device)
        assert values(case) == pytest.approx(expected, rel=1e-4)
    assert torch.equal(tensor, before)
    assert values(gate_case([*map(Image.fromarray, clip())], list(clip())))[0] == 0


@pytest.mark.parametrize(
    ("form", "value_range", "cause"),
    [
        ("unit", None, "state its value range"),
        ("10 bits", None, "state its value range"),
        ("signed", (0, 1), r"outside the stated value range \(0, 1\)"),
        ("float bytes", (-1, 1), "outside the stated"),
        ("unit", (0, 255), r"suggests the value range \(0, 1\)"),
        ("unit", (-1, 1), r"suggests the value range \(0, 1\)"),
        ("float bytes", (0, 65535), r"suggests the value range \(0, 255\)"),
        ("bytes", (0, 1), r"whose range is \(0, 255\)"),
    ],
)
def test_an_unstated_or_wrong_range_is_refused(picture, form, value_range, cause):
    convert, _ = FORMS[form]
    with pytest.raises(ValueError, match=cause):
        gate_case(convert(picture(0)), convert(picture(1)), value_range=value_range)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_dead_candidate_is_a_failure_and_not_a_wrong_range(picture, value):
    reference = picture() / 127.5 - 1
    assert gate_case(reference, np.full_like(reference, value), value_range=(-1, 1)).faults


def test_shapes_that_cannot_be_compared_are_refused(picture, clip):
    small = picture(height=20)
    for first, second, cause in [
        (picture(), picture(width=50), "the reference is 48x40, but the candidate is 50x40"),
        (clip(), clip(frames=4), "the reference has 5 frames, but the candidate has 4"),
        (picture(), clip(), "the candidate is a clip, but the reference is a single picture"),
        (picture(height=10), picture(height=10), "SSIM needs 11 pixels"),
        (clip(height=30), clip(height=30), "needs 31 pixels"),
        (clip()[..., 0], clip()[..., 0], r"has shape \[5, 40, 48\]"),
        (picture()[:0], picture(), r"has shape \[0, 48, 3\]"),
        (picture() > 99, picture(), "needs to hold real numbers"),
        ([picture(), small], clip(frames=2), "differ in size"),
    ]:
        with pytest.raises(ValueError, match=cause):
            gate_case(first, second)
    assert gate_case(small, small).passed

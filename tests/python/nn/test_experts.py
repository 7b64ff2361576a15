"""Quantized experts, against transformers' own module on the weights that the codes stand for."""

import copy
import logging
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import narrowbit
from narrowbit import QuantizedLinear
from narrowbit._nn import get_scheme
from narrowbit._nn.experts import QuantizedExperts
from narrowbit._nn.float_experts import USUAL_PROJECTIONS
from narrowbit._nn.schemes import eight_bit_scheme
from narrowbit._quantize.convert import quantize_with_report
from op_reference import FP8, assert_same_bits
from tiny_models import error_limit, relative_error, tiny_model, token_ids

EXPERTS = [f"model.layers.{index}.mlp.experts" for index in range(2)]
STACKED = ["int8", "fp8", "fp8-block", "int8-weight", "fp8-weight"]


def float_experts(device="cpu", hidden=256, width=128, dtype=torch.float32):
    """Rows differ in size, so that a scale in the wrong place shows."""
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_hidden_layers": 1}
    model = tiny_model("qwen3_moe", dtype=dtype, **sizes)
    model.set_experts_implementation("eager")
    experts = model.get_submodule(EXPERTS[0]).requires_grad_(False)
    for weight in experts.parameters():
        weight *= (
            1 + 4 * torch.rand(len(weight), 1, 1) * torch.linspace(0, 1, weight.shape[1])[:, None]
        )
    return experts.to(device)


def quantized(experts, scheme):
    return QuantizedExperts.from_float(experts, get_scheme(scheme), USUAL_PROJECTIONS)


def separate(experts, scheme):
    return QuantizedExperts(
        experts, USUAL_PROJECTIONS, lambda w: QuantizedLinear._from_tensors(w, None, scheme, None)
    )


def decoded(experts, scheme):
    result = copy.deepcopy(experts)
    for matrix in (*result.gate_up_proj.chunk(2, dim=1), result.down_proj):
        for weight in matrix:
            weight.copy_(QuantizedLinear._from_tensors(weight, None, scheme, None).dequantize())
    return result


def routed(tokens, like):
    weight = like.down_proj
    scores, ids = torch.rand(tokens, len(weight), device=weight.device).topk(3)
    return torch.randn(tokens, weight.shape[1]).to(weight), ids, scores


@pytest.mark.parametrize("scheme", [*STACKED, "nf4", "int4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_follow_the_decoded_weights(device, scheme, dtype):
    experts = float_experts(device, dtype=dtype)
    ours, reference = quantized(experts, scheme), decoded(experts, scheme)
    assert ours.is_stacked == (scheme in STACKED)
    rounding = {"int8": 0.03, "fp8": 0.08, "fp8-block": 0.08}.get(scheme, 1e-5)
    for tokens in (1, 7, 130):
        given = routed(tokens, experts)
        out = ours(*given)
        assert out.dtype == dtype
        assert relative_error(out, reference(*given)) < rounding + 2 * torch.finfo(dtype).eps
    assert ours(*routed(0, experts)).shape == (0, 256)


@pytest.mark.parametrize(
    "scheme",
    [
        *STACKED,
        eight_bit_scheme(FP8, "tensor", "token"),
        eight_bit_scheme(torch.int8, "group", "float", group_size=128),
    ],
    ids=lambda scheme: get_scheme(scheme).name,
)
def test_stacking_keeps_results_and_tensors(device, scheme):
    for hidden, width in [(256, 128), (192, 160)][: 1 if get_scheme(scheme).group_size else 2]:
        experts = float_experts(device, hidden, width)
        ours, given = separate(experts, scheme), routed(40, experts)
        expected, state = ours(*given), ours.state_dict()
        ours.stack()
        assert ours.is_stacked
        if scheme == "int8":
            assert_same_bits(ours(*given), expected)
        # A sum in another order can move a code of the second product's input.
        assert relative_error(ours(*given), expected) < 0.01
        restored = ours.stacked_state()
        assert restored.keys() == state.keys()
        assert_same_bits(tuple(restored[key] for key in state), tuple(state.values()))
        assert restored["0.gate_proj.weight"].data_ptr() == ours.gate_up.codes.data_ptr()


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_an_id_out_of_range_adds_nothing(device, scheme):
    experts = float_experts(device)
    ours, (x, ids, weights) = quantized(experts, scheme), routed(9, experts)
    expected = ours(x, ids, weights * torch.tensor([0, 1, 0], device=device))
    ids[:, 0], ids[:, 2] = -1, 6
    assert relative_error(ours(x, ids, weights), expected) < 1e-5


@pytest.mark.parametrize("scheme", ["int8-weight", "fp8-block", "nf4"])
def test_gradients_reach_tokens_and_routing_weights(device, scheme):
    experts = float_experts(device)
    (x, ids, weights), grad = routed(11, experts), torch.randn(11, 256, device=device)
    inputs = x.requires_grad_(), weights.requires_grad_()
    actual = torch.autograd.grad(quantized(experts, scheme)(x, ids, weights), inputs, grad)
    expected = torch.autograd.grad(decoded(experts, scheme)(x, ids, weights), inputs, grad)
    for pair in zip(actual, expected, strict=True):
        assert relative_error(*pair) < (0.1 if scheme == "fp8-block" else 1e-5)


def test_eight_bits_take_two_products_and_read_no_value():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            names.append(op.name())
            return op(*arguments, **options or {})

    experts, names = float_experts(), []
    ours, given = quantized(experts, "fp8"), routed(30, experts)
    with Recorder():
        ours(*given)
    ours_only = [name.removeprefix("narrowbit::") for name in names if "narrowbit" in name]
    assert ours_only == ["quantize_rows", "grouped_matmul"] * 2
    assert ours.to("meta")(*(tensor.to("meta") for tensor in given)).shape == (30, 256)


def test_compiles_without_graph_breaks(device):
    experts = float_experts(device)
    ours = quantized(experts, "int8")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for tokens in (1, 7):
        given = routed(tokens, experts)
        assert_same_bits(compiled(*given), ours(*given))


@pytest.mark.parametrize("scheme", STACKED)
def test_graph_replay_follows_new_routes(cuda, scheme):
    experts = float_experts(cuda, dtype=torch.bfloat16)
    ours, captured, fresh = quantized(experts, scheme), routed(16, experts), routed(16, experts)
    ours(*captured)  # cuBLAS cannot start during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours(*captured)
    for old, new in zip(captured, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    assert relative_error(out, ours(*fresh)) < 0.01


def test_debug_log_names_the_kernel(caplog):
    experts = float_experts()
    with caplog.at_level(logging.DEBUG, "narrowbit"):
        quantized(experts, "int8")(*routed(2, experts))
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "grouped_matmul [2, 256] x [6, 256, 256]",
        "grouped_matmul [6, 128] x [6, 256, 128]",
    ]


@pytest.mark.parametrize("scheme", ["int8", "fp8", "nf4"])
def test_casts_moves_and_copies_keep_every_bit(device, scheme):
    experts = float_experts()
    ours = quantized(experts, scheme)
    before = tuple(tensor.clone() for tensor in ours.state_dict().values())
    ours.bfloat16().to(device, torch.float16).type(torch.float64)
    given = routed(5, experts.to(device))
    for same in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_bits(tuple(same.state_dict().values()), before)
        assert {tensor.device.type for tensor in same.parameters()} == {device}
        assert_same_bits(same(*given), ours(*given))


def test_a_state_dict_loads_only_into_its_own_scheme():
    experts = float_experts()
    source, target = quantized(experts, "int8"), quantized(float_experts(), "int8")
    target.load_state_dict(source.state_dict())
    given = routed(5, experts)
    with pytest.raises(RuntimeError, match=r"`down\.codes` is torch\.float8_e4m3fn .* scheme int8"):
        target.load_state_dict(quantized(experts, "fp8").state_dict())
    assert_same_bits(target(*given), source(*given))


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("scheme", ["int8", "fp8", "nf4"])
def test_a_model_keeps_only_its_routers_and_ends_float(device, architecture, scheme):
    model, ids = tiny_model(architecture).to(device), token_ids(device=device)
    expected = model(ids).logits
    report = quantize_with_report(model, scheme)
    matrices = {
        name
        for name, tensor in model.named_parameters()
        if tensor.requires_grad and tensor.dim() > 1
    }
    routers = {name.replace("experts", "gate.weight") for name in EXPERTS}
    assert matrices == {"model.embed_tokens.weight", "lm_head.weight", *routers}
    assert [report.quantized[name] for name in EXPERTS] == [scheme, scheme]
    floats = sum(tensor.numel() for tensor in model.parameters() if tensor.requires_grad)
    assert report.quantized_weights == report.total_weights - floats
    assert relative_error(model(ids).logits, expected) < error_limit(scheme, int8=0.05, fp8=0.1)
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False).shape == (2, 27)


def test_a_static_scheme_leaves_the_inputs_of_experts_dynamic():
    report = quantize_with_report(tiny_model("mixtral"), "int8-static", calibration=[token_ids()])
    assert "Fitted 2 layers to int8: model.layers.{0,1}.mlp.experts" in report.summary()


def test_experts_can_be_skipped_or_be_all_that_is_quantized():
    report = quantize_with_report(tiny_model("mixtral"), "int8", skip=["self_attn", "1.mlp"])
    assert list(report.quantized) == EXPERTS[:1]
    assert report.kept_float[EXPERTS[1]] == "named in `skip`"


def test_an_activation_of_the_architectures_own_is_kept():
    experts = float_experts()

    class Clamping(type(experts)):
        limit = 0.1

        def _apply_gate(self, gate_up):
            gate, up = gate_up.chunk(2, dim=-1)
            return gate.sigmoid() * up.clamp(max=self.limit)

    experts.__class__ = Clamping
    reference, given = decoded(experts, "int8-weight"), routed(5, experts)
    reference.config._experts_implementation = "batched_mm"  # which calls `_apply_gate`
    assert relative_error(quantized(experts, "int8-weight")(*given), reference(*given)) < 1e-5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"is_transposed": True}, "are transposed"),
        ({"is_concatenated": False}, "interleave gate and up"),
        ({"has_bias": True}, "have biases"),
        ({"has_gate": False}, "have no gate"),
        ({"forward": print}, "have their own forward"),
        ({"norm": torch.nn.LayerNorm(4)}, "hold more than two weights"),
    ],
)
def test_other_variants_stay_float_and_are_reported(change, reason):
    model = tiny_model("mixtral")
    experts = model.get_submodule(EXPERTS[0])
    for name, value in change.items():
        setattr(experts, name, value)
    assert quantize_with_report(model, "int8").kept_float[EXPERTS[0]] == f"its experts {reason}"
    assert model.get_submodule(EXPERTS[0]) is experts


def test_a_weight_that_is_not_finite_changes_nothing():
    model = tiny_model("mixtral")
    modules = list(model.modules())
    model.get_submodule(EXPERTS[1]).down_proj.data[2, 3, 4] = torch.inf
    with pytest.raises(ValueError, match=f"`{EXPERTS[1]}` holds inf or NaN"):
        narrowbit.quantize(model, "int8")
    assert list(model.modules()) == modules

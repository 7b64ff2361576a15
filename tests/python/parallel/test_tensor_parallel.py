"""Two gloo processes give what one does. A single pair of them runs every case."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowbit
from checkpoint import foreign
from checkpoint.support import quantized
from narrowbit._nn import SCHEMES
from parallel.worker import observe
from tiny_models import relative_error, tiny_model

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
    pytest.mark.filterwarnings("ignore:vLLM will refuse"),
]

# Half of 416 rows ends inside an fp8 block, and inside a block of nf4's nested scales.
SIZES = {"hidden_size": 256, "intermediate_size": 416, "head_dim": 64, "num_hidden_layers": 1}
FOREIGN = (
    "quark uint8",
    "quark w4a8",
    "gptq desc_act",
    "awq",
    "compressed asymmetric inputs",
    "compressed asymmetric groups",
)
MODELS = {
    **{
        scheme: lambda scheme=scheme: quantized(scheme=scheme, **SIZES, attention_bias=True)
        for scheme in SCHEMES
    },
    "bf16": lambda: quantized(scheme="int4", **SIZES, dtype=torch.bfloat16),
    "tied": lambda: quantized("qwen3", **SIZES, tie_word_embeddings=True),
    "fused": lambda: quantized("phi3", **SIZES),
    "float experts": lambda: narrowbit.quantize(tiny_model("mixtral"), "int8", skip=["experts"]),
    "experts": lambda: narrowbit.quantize(tiny_model("mixtral"), "int8"),
    "odd width": lambda: quantized(intermediate_size=161),
    "one head": lambda: quantized(num_key_value_heads=1),
}
MATCHING = [*SCHEMES, *FOREIGN, "bf16", "tied", "fused", "float experts"]
MLP = "model.layers.*.mlp"
MLP_ONLY = {
    **{f"{MLP}.{name}_proj": "colwise_gather_output" for name in ("gate", "up")},
    f"{MLP}.down_proj": "rowwise_split_input",
}
REFUSED = {
    "odd width": ("odd width", {}, "layers.0.mlp.gate_proj: 2 processes cannot share 161 features"),
    "one head": ("one head", {}, "layers.0.self_attn.k_proj: 2 processes cannot share 1 head"),
    "experts": ("experts", {}, "layers.0.mlp.experts: its experts are quantized"),
    "style": (
        "int8",
        {"tp_size": 2, "tp_plan": {f"{MLP}.up_proj": "packed_colwise"}},
        "layers.0.mlp.up_proj: its style is packed_colwise",
    ),
    "module": ("int8", {"tp_size": 2, "tp_plan": {MLP: "all_reduce"}}, "a module around it"),
    "pipeline": ("int8", {"pp_size": 2}, "sets pp_size"),
    "fsdp": ("int8", {"fsdp_size": 2}, "sets fsdp_size"),
    "on load": ("float", {"on_load": "int8"}, "NarrowbitConfig does not support tensor"),
    "save": ("int8", {"then": "save"}, "model is sharded"),
    "save_pretrained": ("int8", {"then": "save_pretrained"}, "model is sharded"),
    "lora": ("int8", {"then": "lora"}, "LoRA is not supported on a layer that is sharded"),
}
CASES = {
    **{name: (name, {}) for name in (*MATCHING, "float")},
    "registered": ("int4", {"registered": True}),
    "own plan": ("nf4", {"tp_size": 2, "tp_plan": MLP_ONLY}),
    **{name: case[:2] for name, case in REFUSED.items()},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("parallel")
    for name, build in MODELS.items():
        narrowbit.save(build(), root / name)
    for name in FOREIGN:
        foreign.write(foreign.VARIANTS[name], root / name)
    tiny_model().save_pretrained(root / "float")
    (root / "cases.json").write_text(json.dumps(CASES))
    return root


@pytest.fixture(scope="module")
def ranks(root):
    workers = []
    for rank in "01":
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        environment = os.environ | place | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "parallel.worker", root, rank]
        workers.append(subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment))
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(root / f"results {rank}.pt") for rank in "01"]


@pytest.mark.parametrize("name", [*MATCHING, "registered", "own plan", "float"])
def test_two_processes_give_what_one_does(name, root, ranks):
    alone = observe(narrowbit.load(root / CASES[name][0]))
    # No sum is split, so only a kernel that suits another shape can change a last bit. A gradient
    # is a sum over the processes.
    limit = 2**-7 if name == "bf16" else 1e-5
    for results in ranks:
        assert isinstance(shared := results[name], dict), shared
        assert relative_error(shared["logits"], alone["logits"]) < limit
        assert relative_error(shared["gradient"], alone["gradient"]) < limit * 2
        assert torch.equal(shared["text"], alone["text"])
    if name in MATCHING:
        first, second = (results[name]["bytes"] / alone["bytes"] for results in ranks)
        assert 0.45 < first < 0.55
        assert first <= second < 0.75  # with the rows that complete its first block


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(name, root, ranks):
    if name == "lora":
        pytest.importorskip("peft", reason="needs PEFT")
    for results in ranks:
        error = str(results[name]).splitlines()[-1]
        assert error.startswith("ValueError: "), results[name]
        assert REFUSED[name][2] in error
    assert not [*root.glob("saved*/*")]

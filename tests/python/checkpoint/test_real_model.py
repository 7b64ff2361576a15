"""SmolLM2 in 4 bits, here and under the real packages. Add -s to see the figures."""

import shutil

import pytest
import torch
import transformers

import narrowbit
from checkpoint.support import run_peer, saved

for package in ("bitsandbytes", "compressed_tensors", "peft"):
    pytest.importorskip(package, reason=f"needs the {package} package")

from checkpoint.real_model_peer import lora_losses, perplexity  # noqa: E402

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """The harbour froze early that winter, and the ferry stayed tied up until late in March.
People who needed to reach the mainland walked across the ice, following a line of small fir trees
that the harbour master had set out to mark the safe route. The school closed for a week when its
boiler failed, so the teacher held her lessons in the bakery, where it was always warm. By the time
the ice broke up, the children had learned long division, and also how to shape a loaf of bread."""
RECIPES = {
    "their nf4": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "their int4": {"preset": "W4A16", "group_size": 64},
}


@pytest.fixture(scope="module")
def ids():
    return transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids


@pytest.fixture(scope="module")
def root(tmp_path_factory, ids):
    """In fp32: over so short a text, bf16's rounding alone would move the perplexity too far."""
    root = tmp_path_factory.mktemp("smollm2")
    for scheme in ("nf4", "int4"):
        model = narrowbit.quantize(narrowbit.load(MODEL, dtype=torch.float32), scheme)
        saved(model, root / "ours" / f"our {scheme}")
    recipes = {name: {"source": MODEL, "dtype": "float32", **own} for name, own in RECIPES.items()}
    run_peer(root, recipes, ids, "real_model_peer")
    yield root
    shutil.rmtree(root)


@pytest.mark.parametrize(
    "folder", ["ours/our nf4", "ours/our int4", "theirs/their nf4", "theirs/their int4"]
)
def test_perplexities_agree_within_a_fifth_of_a_percent(root, ids, folder):
    here = perplexity(narrowbit.load(root / folder), ids)
    there = torch.load(root / "results.pt")[folder.partition("/")[2]]
    print(f"{folder}: {here:.4f} here, {there:.4f} there")
    assert here == pytest.approx(there, rel=0.002)
    assert here < 60


def test_lora_follows_the_loss_curve_on_bitsandbytes(root, ids):
    here = lora_losses(narrowbit.load(root / "ours" / "our nf4"), ids[:, :48])
    there = torch.load(root / "results.pt")["lora"]
    print(f"losses here {here}, there {there}")
    assert here == pytest.approx(there, abs=0.001)
    assert here[-1] < here[0] - 0.5

"""The real packages' side of test_real_model.py. It takes the same folder as peer.py."""

import sys
from pathlib import Path

import peft
import torch

from checkpoint import peer


@torch.no_grad()
def perplexity(model, ids):
    return model(input_ids=ids, labels=ids).loss.exp().item()


def lora_losses(model, ids, steps=5):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(root):
    with torch.no_grad():
        peer.produce(root)
    ids = torch.load(root / "ids.pt")
    results = {folder.name: perplexity(peer.load(folder), ids) for folder in peer.checkpoints(root)}
    results["lora"] = lora_losses(peer.load(root / "ours" / "our nf4"), ids[:, :48])
    assert "narrowbit" not in sys.modules
    torch.save(results, root / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

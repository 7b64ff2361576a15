"""What both sides measure, in the same way. This must not import narrowbit."""

import torch


@torch.no_grad()
def evaluate(model, ids):
    """One window at a time, since Quark shares its per-token scales across a batch."""
    losses = []
    for window in ids[:, None]:
        logits = model(input_ids=window).logits[0].float()
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], window[0, 1:]))
    return {"perplexity": torch.stack(losses).mean().exp().item(), "logits": logits[:32].clone()}

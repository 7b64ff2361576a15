"""One of two gloo processes. It loads each case in a folder, and saves what came of it."""

import datetime
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import narrowbit
from tiny_models import token_ids


def observe(model):
    """What the tests compare between one process and two."""
    ids = token_ids()
    with torch.no_grad():
        logits = model(ids).logits
        embeddings = model.get_input_embeddings()(ids)
    model(inputs_embeds=embeddings.requires_grad_(), labels=ids).loss.backward()
    layers = [m for m in model.modules() if isinstance(m, narrowbit.QuantizedLinear)]
    return {
        "logits": logits,
        "gradient": embeddings.grad,
        "text": model.generate(ids[:1, :4], max_new_tokens=3, do_sample=False),
        # Of the storage, as a view would keep the whole layer alive.
        "bytes": sum(t.untyped_storage().nbytes() for m in layers for t in m.parameters()),
    }


def attempt(folder, *, then="observe", registered=False, on_load=None, **config):
    options = {"distributed_config": DistributedConfig(**config or {"tp_size": 2})}
    if on_load:
        options["quantization_config"] = narrowbit.NarrowbitConfig(on_load)
    if registered:
        narrowbit.register()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        narrowbit.unregister()
    else:
        model = narrowbit.load(folder, **options)
    if then == "save":
        narrowbit.save(model, folder.with_name("saved"))
    elif then == "save_pretrained":
        model.save_pretrained(folder.with_name("saved by transformers"))
    elif then == "lora":
        import peft

        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    return observe(model)


if __name__ == "__main__":
    root, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(str(root / "store"), 2)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    results = {}
    for name, (folder, options) in json.loads((root / "cases.json").read_text()).items():
        try:
            results[name] = attempt(root / folder, **options)
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, root / f"results {rank}.pt")
    dist.destroy_process_group()

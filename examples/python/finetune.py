"""QLoRA: trains a LoRA adapter for a 4-bit language model on a text file.

    python examples/python/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct notes.txt adapter

Needs `pip install peft`. To use the result:

    model = narrowbit.quantize(narrowbit.load(MODEL), "nf4")
    model = peft.PeftModel.from_pretrained(model, "adapter")
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import narrowbit


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a LoRA adapter on a text file.")
    parser.add_argument("model", help="a float model's folder or hub id")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", help="the folder for the adapter")
    parser.add_argument("--scheme", default="nf4")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="the length of one example")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8")
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(ids) < arguments.tokens:
        parser.error(f"{arguments.text} has {len(ids)} tokens, but --tokens is {arguments.tokens}")
    examples = ids.unfold(0, arguments.tokens, arguments.tokens)

    # Most CPUs are slow at 16-bit arithmetic.
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    model = narrowbit.load(arguments.model, dtype=dtype)
    model = narrowbit.quantize(model, arguments.scheme).to(device)
    model = peft.prepare_model_for_kbit_training(model)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).train()

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=arguments.learning_rate)
    for step in range(1, arguments.steps + 1):
        batch = examples[torch.randint(len(examples), (arguments.batch,))].to(device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
    model.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()

"""The files in a checkpoint's folder."""

from fnmatch import fnmatchcase

PLAN_FILE = "narrowbit-plan.json"
# The calls that `tune` calibrated on, beside the plan that names them.
CALIBRATION_FILE = "narrowbit-calibration.jsonl"
REPORT_FILES = ("narrowbit-report.html", "narrowbit-report.json")
# transformers applies the PEFT adapter that it finds beside a model.
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

_CHECKPOINT_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
    "preprocessor_config.json",
    "processor_config.json",
    "model_index.json",
    "scheduler_config.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model-*-of-*.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    CALIBRATION_FILE,
    PLAN_FILE,
    *REPORT_FILES,
)


def is_checkpoint_file(name: str) -> bool:
    """These go when a checkpoint is replaced, as a stale tokenizer harms like a stale shard."""
    return any(fnmatchcase(name, own) for own in _CHECKPOINT_FILES)

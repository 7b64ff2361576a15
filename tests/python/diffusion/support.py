import torch

from narrowbit import QuantizedLinear
from tiny_pipelines import PROMPT, call_options


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def float_names(model):
    return {name for name, module in model.named_modules() if type(module) is torch.nn.Linear}


def calibration_for(scheme, family):
    return [{"prompt": PROMPT, **call_options(family)}] if "static" in scheme else None


def tensors_of(pipeline):
    """Copies of every tensor, as dtypes and bytes."""
    return {
        f"{name}.{key}": (tensor.dtype, tensor.shape, bytes(as_bytes(tensor)))
        for name, model in pipeline.components.items()
        if isinstance(model, torch.nn.Module)
        for key, tensor in model.state_dict().items()
    }


def as_bytes(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()


def predictions(pipeline, family, **options):
    """What the denoisers return at each step, which the start noise cannot hide an error in."""
    outputs = []

    def keep(module, arguments, output):
        first = output[0]
        outputs.append(torch.stack(list(first)).float().cpu().flatten())

    models = [getattr(pipeline, name, None) for name in ("transformer", "transformer_2")]
    hooks = [model.register_forward_hook(keep) for model in models if model is not None]
    pipeline.set_progress_bar_config(disable=True)
    options = {"prompt": PROMPT, "output_type": "latent", **call_options(family), **options}
    try:
        pipeline(generator=torch.Generator().manual_seed(0), **options)
    finally:
        for hook in hooks:
            hook.remove()
    return torch.cat(outputs)

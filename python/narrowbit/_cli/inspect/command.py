"""The arguments of `narrowbit inspect`."""

from narrowbit._cli import options


def inspect(
    model: options.Model,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a checkpoint's format, schemes, size and kernels, and what is wrong with it."""
    from narrowbit._cli.inspect.checkpoint import inspect_checkpoint

    inspect_checkpoint(model, device, as_json)

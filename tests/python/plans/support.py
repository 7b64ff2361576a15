from narrowbit._nn import QuantizedLinear


def plan_of(rules, attention=None, **fields):
    """A plan's dict, from dicts of pattern to scheme."""
    listed = [
        [{"pattern": pattern, "scheme": scheme} for pattern, scheme in (own or {}).items()]
        for own in (rules, attention)
    ]
    return {"version": 1, "rules": listed[0], "attention": listed[1], **fields}


def families(model):
    """Each quantized layer's scheme, whatever its group size."""
    layers = ((name, own) for name, own in model.named_modules() if type(own) is QuantizedLinear)
    return {name: layer.scheme.name.partition(" ")[0] for name, layer in layers}

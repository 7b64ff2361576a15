"""Names the parts of a model that `tune` weighs, and finds each one's block from its name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from narrowbit._quality.reports.wording import shortened
from narrowbit._quality.tuning_results import Sensitivity

# The first index in a name is a block's. So is a later one after these words, as in a U-Net;
# any other, as in `ff.net.2`, tells the layers of one block apart.
_NESTED_STACK = re.compile(r".*(blocks|attentions|resnets|layers)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


@dataclass(frozen=True)
class Place:
    stack: str  # the list of blocks, such as `model.layers`
    block: tuple[int, ...]
    role: str  # what the part is in any such block, such as `mlp.down_proj`


def part_name(part: Sensitivity) -> str:
    return _described(part, part.modules)


def place_of(part: Sensitivity) -> Place | None:
    """None for a part that lies in no numbered block."""
    words = part.modules[0].split(".")
    indices = [at for at, word in enumerate(words) if word.isdecimal()]
    if not indices:
        return None
    indices[1:] = [at for at in indices[1:] if _NESTED_STACK.fullmatch(words[at - 1])]
    inner = (".".join(name.split(".")[indices[-1] + 1 :]) for name in part.modules)
    return Place(
        ".".join(words[: indices[0]]),
        tuple(int(words[at]) for at in indices),
        _described(part, (_EXPERT.sub("*", name) for name in inner)) or "layer",
    )


def _described(part: Sensitivity, names: Iterable[str]) -> str:
    """Writes siblings as a shell would: `attn.{to_q,to_k}`."""
    first, *others = distinct = list(dict.fromkeys(names))
    parents = (first[:at] for at in range(len(first), 0, -1) if first[at - 1] == ".")
    parent = next((p for p in parents if all(name.startswith(p) for name in others)), "")
    ends = ",".join(name.removeprefix(parent) for name in distinct)
    text = shortened(f"{parent}{{{ends}}}" if others else first)
    return f"{text} (attention)".lstrip() if part.kind == "attention" else text

"""Trains a small class-conditional diffusion transformer on generated shapes.

    python scripts/train_shapes.py FOLDER [--steps N]

It exists to try the quality gate on trained weights without a download or a GPU. The prompt names
the class, as in "red circle"; place and background come from the noise. Call it with
guidance_scale=1: the pipeline's default of 4.5 distorts the shapes.

The pipeline is PixArt's, whose blocks share one modulation layer. In DiT each block has its own,
and those stay float, so less than 70% of its weights could be quantized.
"""

import argparse
import itertools
import math
from collections.abc import Iterable

import torch
from diffusers import AutoencoderTiny, DDPMScheduler, PixArtSigmaPipeline, PixArtTransformer2DModel
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from transformers import T5Config, T5EncoderModel, T5Tokenizer

COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1), "yellow": (1, 1, -1)}
SHAPES = ("circle", "square", "triangle", "cross")
CLASSES = list(itertools.product(COLOURS, SHAPES))
SIDE = 32  # of what the transformer draws; the decoder only enlarges it, to 256
RADIUS = 11
TEXT_WIDTH = 32
TIMESTEPS = 1000
BATCH = 48


def draw(labels: Tensor) -> Tensor:
    """A picture in [-1, 1] for each index into CLASSES."""
    count = len(labels)
    centre = torch.empty(2, count, 1, 1).uniform_(RADIUS + 1, SIDE - RADIUS - 1)
    pixels = torch.arange(SIDE) + 0.5
    x, y = torch.broadcast_tensors((pixels - centre[0]).abs(), pixels[:, None] - centre[1])
    far, near = torch.maximum(x, y.abs()), torch.minimum(x, y.abs())
    distances = {  # from the outline, negative inside
        "circle": torch.hypot(x, y) - RADIUS,
        "square": far - 0.85 * RADIUS,
        "triangle": torch.maximum((2 * x - y - RADIUS) / math.sqrt(5), y - RADIUS),
        "cross": torch.maximum(far - RADIUS, near - 0.3 * RADIUS),
    }
    classes = [CLASSES[label] for label in labels.tolist()]
    distance = torch.stack([distances[shape][i] for i, (_, shape) in enumerate(classes)])
    colour = torch.tensor([COLOURS[name] for name, _ in classes]).float()[:, :, None, None]
    background = torch.empty(count, 1, 1, 1).uniform_(-0.5, 0.5)
    return torch.lerp(background, colour, (0.5 - distance[:, None]).clamp(0, 1))


def enlarger() -> AutoencoderTiny:
    """A decoder whose weights are set, not trained, to enlarge its input eight times."""
    vae = AutoencoderTiny(
        latent_channels=3,
        encoder_block_out_channels=(3,) * 4,
        decoder_block_out_channels=(3,) * 4,
        num_encoder_blocks=(0,) * 4,
        num_decoder_blocks=(0,) * 4,
    ).requires_grad_(False)
    first, *smoothing, last = (part for part in vae.decoder.layers if isinstance(part, nn.Conv2d))
    for layer in (first, last):
        nn.init.dirac_(layer.weight)
        layer.bias.zero_()
    first.weight *= 0.5  # it works in [0, 1]
    first.bias += 0.5
    taps = torch.tensor([0.25, 0.5, 0.25])
    for layer in smoothing:
        layer.weight.copy_(torch.eye(3)[:, :, None, None] * torch.outer(taps, taps))
    return vae


def noise_schedule() -> DDPMScheduler:
    """Cosine, shifted towards noise: a large flat shape shows through a great deal of it."""
    noise_to_signal = 5 * torch.linspace(0.002, math.pi / 2 - 0.01, TIMESTEPS).double().tan()
    kept = 1 / (1 + noise_to_signal**2)
    betas = 1 - kept / torch.cat([torch.ones(1), kept[:-1]])
    return DDPMScheduler(
        trained_betas=betas.tolist(), prediction_type="sample", timestep_spacing="trailing"
    )


def untrained_pipeline() -> PixArtSigmaPipeline:
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in (*COLOURS, *SHAPES))]
    # It stays random: all that is needed of it is a different vector for each word.
    text = T5Config(
        vocab_size=len(pieces), d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=1
    )
    return PixArtSigmaPipeline(
        tokenizer=T5Tokenizer(vocab=[(piece, 0.0) for piece in pieces], extra_ids=0),
        text_encoder=T5EncoderModel(text).eval(),
        vae=enlarger(),
        scheduler=noise_schedule(),
        transformer=PixArtTransformer2DModel(
            num_layers=3,
            num_attention_heads=4,
            attention_head_dim=32,
            cross_attention_dim=128,
            caption_channels=TEXT_WIDTH,
            in_channels=3,
            out_channels=3,
            sample_size=SIDE,
            patch_size=8,
            interpolation_scale=0.25,  # so that the few places get very different embeddings
        ),
    )


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalized momentum, which suits a short run better than Adam.

    PyTorch's own works in bf16, which most processors emulate slowly.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.1), 0.9)
            is_tall = len(matrix) > matrix.shape[1]
            wide = (update.T if is_tall else update) / (update.norm() + 1e-12)
            for _ in range(4):  # Newton-Schulz
                gram = wide @ wide.T
                factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
                wide = torch.addmm(wide, factor, wide, beta=3.4445)
            matrix.sub_(wide.T if is_tall else wide, alpha=group["lr"])


def train(pipeline: PixArtSigmaPipeline, steps: int) -> None:
    model, scheduler = pipeline.transformer, pipeline.scheduler
    prompts = [*map(" ".join, CLASSES), ""]  # the last is the one that guidance steers away from
    tokens = pipeline.tokenizer(prompts, padding=True, return_tensors="pt")
    with torch.no_grad():
        texts = pipeline.text_encoder(**tokens)[0]

    parameters = dict(model.named_parameters())
    hidden = [name for name in parameters if "blocks" in name and name.endswith(".weight")]
    optimizers = [
        Muon([parameters.pop(name) for name in hidden], lr=0.01),
        torch.optim.Adam(parameters.values(), lr=0.002, betas=(0.9, 0.95)),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda i: min((i + 1) / 20, 1 - i / steps))
        for each in optimizers
    ]
    for _ in track(range(steps), "Training", console=Console(stderr=True)):
        labels = torch.randint(len(CLASSES), (BATCH,))
        clean = draw(labels)
        labels[torch.rand(BATCH) < 0.1] = len(CLASSES)
        timestep = torch.randint(TIMESTEPS, (BATCH,))
        predicted = model(
            scheduler.add_noise(clean, torch.randn_like(clean), timestep),
            encoder_hidden_states=texts[labels],
            encoder_attention_mask=tokens.attention_mask[labels],
            timestep=timestep,
            added_cond_kwargs={},
        ).sample
        # The root keeps the noisiest samples, whose error no model can lower, from ruling the sum.
        (predicted - clean).square().mean((1, 2, 3)).sqrt().mean().backward()
        for each in (*optimizers, *schedules):
            each.step()
        model.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="where to save the pipeline")
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    pipeline = untrained_pipeline()
    train(pipeline, arguments.steps)
    pipeline.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()

"""Small diffusers pipelines with random weights, which take text prompts and can be saved."""

import diffusers
import torch
import transformers

from tiny_models import VOCABULARY, tiny_model, tiny_tokenizer

FAMILIES = ("flux", "z-image", "qwen-image", "wan")
PROMPT = "a cup of coffee"

_WIDTH = 64  # of the text encoders and the transformers
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
_ROPE = (8, 12, 12)
_LATENTS = 4


def tiny_pipeline(family, *, seed=0, dtype=torch.float32):
    """In eval mode on the CPU. "wan-2.2" is a further family, with two transformers."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        pipeline = _BUILDERS[family]()
        for component in pipeline.components.values():
            if isinstance(component, torch.nn.Module):
                _cast_as_loaded(component.eval(), dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def call_options(family):
    """Keywords that keep a call of the pipeline small. Videos have 5 frames."""
    options = {"height": 32, "width": 32, "num_inference_steps": 2}
    if family.startswith("wan"):
        return options | {"num_frames": 5, "max_sequence_length": 32}
    if family == "qwen-image":  # its template alone takes some 200 one-byte tokens
        return options | {"max_sequence_length": 256, "true_cfg_scale": 1.0}
    return options | {"max_sequence_length": 32}


def latents_of(pipeline, family, prompt=PROMPT, **options):
    """What the denoising loop ends with, from a fixed seed."""
    options = {"output_type": "latent", **call_options(family), **options}
    generator = torch.Generator().manual_seed(0)
    return pipeline(prompt=prompt, generator=generator, **options)[0].float().cpu()


def _cast_as_loaded(model, dtype):
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    is_diffusers = isinstance(model, diffusers.ModelMixin)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not (is_diffusers and kept.intersection(name.split("."))):
            tensor.data = tensor.data.to(dtype)


def _image_vae():
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 32),
        latent_channels=_LATENTS,
        norm_num_groups=2,
        shift_factor=0.1,
        scaling_factor=1.5,
    )


def _video_vae(kind):
    return kind(
        base_dim=4,
        z_dim=_LATENTS,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.0] * _LATENTS,
        latents_std=[1.0] * _LATENTS,
    )


def _t5(config_class, model_class):
    sizes = {"d_model": _WIDTH, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
    return model_class(config_class(vocab_size=VOCABULARY, **sizes))


def _flux():
    clip = transformers.CLIPTextConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=256,
        eos_token_id=258,  # it pools at the first of these, which is where the padding starts
    )
    tokenizer = tiny_tokenizer()
    tokenizer.model_max_length = clip.max_position_embeddings
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4 * _LATENTS,
        num_layers=1,
        num_single_layers=2,
        joint_attention_dim=_WIDTH,
        pooled_projection_dim=clip.hidden_size,
        guidance_embeds=True,
        axes_dims_rope=_ROPE,
        **_HEADS,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_image_vae(),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer,
        text_encoder_2=_t5(transformers.T5Config, transformers.T5EncoderModel),
        tokenizer_2=tiny_tokenizer(),
        transformer=transformer,
    )


def _z_image():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "<s>{{ messages[0].content }}</s>"
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=_LATENTS,
        dim=96,  # its feed-forward layers are 8/3 as wide
        n_layers=2,
        n_refiner_layers=1,
        n_heads=3,
        n_kv_heads=3,
        cap_feat_dim=_WIDTH,
        axes_dims=list(_ROPE),
        axes_lens=[640, 64, 64],
    )
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_image_vae(),
        text_encoder=transformers.Qwen3Model(tiny_model("qwen3").config),
        tokenizer=tokenizer,
        transformer=transformer,
    )


def _qwen_image():
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": VOCABULARY,
            "hidden_size": _WIDTH,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "bos_token_id": 256,
            "eos_token_id": 257,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]},
        },
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": _WIDTH,
            "patch_size": 2,
        },
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=4 * _LATENTS,
        out_channels=_LATENTS,
        num_layers=2,
        joint_attention_dim=_WIDTH,
        axes_dims_rope=_ROPE,
        **_HEADS,
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_video_vae(diffusers.AutoencoderKLQwenImage),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tiny_tokenizer(),
        transformer=transformer,
    )


def _wan_transformer():
    return diffusers.WanTransformer3DModel(
        in_channels=_LATENTS,
        out_channels=_LATENTS,
        text_dim=_WIDTH,
        freq_dim=32,
        ffn_dim=192,
        num_layers=2,
        rope_max_seq_len=32,
        **_HEADS,
    )


def _wan(**second_expert):
    return diffusers.WanPipeline(
        tokenizer=tiny_tokenizer(),
        text_encoder=_t5(transformers.UMT5Config, transformers.UMT5EncoderModel),
        vae=_video_vae(diffusers.AutoencoderKLWan),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=_wan_transformer(),
        **second_expert,
    )


_BUILDERS = {
    "flux": _flux,
    "z-image": _z_image,
    "qwen-image": _qwen_image,
    "wan": _wan,
    "wan-2.2": lambda: _wan(transformer_2=_wan_transformer(), boundary_ratio=0.875),
}

"""The architectures of the sweep: each family's smallest variant, on a small input."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import qat

BATCH, TOKENS, VOCABULARY, CLASSES = 2, 12, 100, 10


class Case(NamedTuple):
    model: nn.Module
    inputs: dict[str, Tensor] | tuple[Any, ...]
    config: qat.Config = qat.Config()
    targets: tuple[Any, ...] = ()  # further arguments, for a model that computes its own loss


def _images(size: int) -> Tensor:
    return torch.randn(BATCH, 3, size, size)


# timm. Those in the second list have the input's size built in.

_TIMM = """
    convmixer_1024_20_ks9_p14 convnext_atto convnextv2_atto cs3darknet_focus_s dla46_c dpn48b
    eca_resnext26ts edgenext_xx_small efficientnet_lite0 efficientvit_b0 ese_vovnet19b_slim_dw
    fasternet_t0 fastvit_t8 fbnetv3_b focalnet_tiny_srf gc_efficientnetv2_rw_t ghostnet_050
    ghostnetv2_100 hgnetv2_b0 hrnet_w18_small inception_next_atto lcnet_035 mambaout_femto mixnet_s
    mobilenetv4_conv_small_035 mobileone_s0 mobilevit_xxs mobilevitv2_050 nf_regnet_b0
    poolformer_s12 pvt_v2_b0 repghostnet_050 repvgg_a0 repvit_m0_9 resnest14d rexnet_100 selecsls42
    sequencer2d_s skresnet18 starnet_s050 tf_efficientnetv2_b0 xcit_nano_12_p16_224
"""
_TIMM_OF_ONE_SIZE = {
    **dict.fromkeys(["cait_xxs24_224", "convit_tiny", "deit_tiny_distilled_patch16_224"], 64),
    **dict.fromkeys(["eva02_tiny_patch14_224"], 56),
    "coat_lite_tiny": 64,
    **dict.fromkeys(["efficientformerv2_s0", "efficientvit_m0", "gmlp_ti16_224"], 64),
    **dict.fromkeys(["levit_128s", "mixer_s32_224", "pit_ti_224", "resmlp_12_224"], 64),
    **dict.fromkeys(["vit_tiny_patch16_224", "maxvit_pico_rw_256", "coatnet_nano_rw_224"], 64),
}


def _timm(name: str, size: int = 64, **options: Any) -> Case:
    import timm

    return Case(timm.create_model(name, num_classes=CLASSES, **options), (_images(size),))


# torchvision, with the side of each one's input

_TORCHVISION = {
    **dict.fromkeys(["densenet121", "efficientnet_b0", "mnasnet0_5", "mobilenet_v2"], 64),
    **dict.fromkeys(["mobilenet_v3_small", "regnet_y_400mf", "resnet18", "squeezenet1_1"], 64),
    **dict.fromkeys(["shufflenet_v2_x0_5", "swin_t", "swin_v2_t", "googlenet"], 64),
    **dict.fromkeys(["lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large"], 64),
}


def _torchvision(name: str, size: int) -> Case:
    from torchvision.models import get_model

    options = {"weights_backbone": None} if name.endswith("_large") else {}
    options |= {"init_weights": False} if name == "googlenet" else {}
    return Case(get_model(name, num_classes=CLASSES, **options), (_images(size),))


def _video() -> Case:
    from torchvision.models import get_model

    return Case(get_model("mc3_18", num_classes=CLASSES), (torch.randn(BATCH, 3, 4, 32, 32),))


def _ssdlite() -> Case:
    from torchvision.models import get_model

    model = get_model("ssdlite320_mobilenet_v3_large", num_classes=3, weights_backbone=None)
    rules = [qat.Rule(name, outside=True) for name in ("transform", "postprocess_detections")]
    targets = [{"boxes": torch.tensor([[40.0, 60, 200, 220]]), "labels": torch.tensor([1])}] * BATCH
    return Case(model, (torch.rand(BATCH, 3, 320, 320),), qat.Config(rules=rules), (targets,))


# Transformers. Each config is this one, as far as the model has these settings.

_SMALL = {
    **dict.fromkeys(["hidden_size", "embedding_size", "d_model", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim"], 64),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "max_position_embeddings"], 64),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv"], 16),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "decoder_start_token_id"], 2),
    "pad_token_id": 1,
    "vocab_size": VOCABULARY,
    "use_cache": False,
    "layerdrop": 0.0,
}


def _text() -> dict[str, Tensor]:
    mask = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 4]])
    tokens = torch.randint(3, VOCABULARY, (BATCH, TOKENS))
    return {"input_ids": tokens, "attention_mask": mask.long()}


def _decoded(inputs: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    return {**inputs(), "decoder_input_ids": _text()["input_ids"]}


def _tensor(name: str, *shape: int) -> Callable[[], dict[str, Tensor]]:
    return lambda: {name: torch.randn(BATCH, *shape)}


_PIXELS, _SAMPLES = _tensor("pixel_values", 3, 64, 64), _tensor("input_values", 4000)
_PATCHES = {"image_size": 64, "patch_size": 16}
_WAVE = {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16, "mask_time_prob": 0.0}
_TINY_RESNET = {"model_type": "resnet", "hidden_sizes": [16, 32], "depths": [1, 1]}
# The head, the inputs, and each model type with any settings of its own.
_TRANSFORMERS: list[tuple[str, Callable[[], dict[str, Tensor]], dict[str, dict[str, Any]]]] = [
    (
        "AutoModelForTokenClassification",
        _text,
        {
            **{name: {} for name in ("albert", "bert", "convbert", "deberta-v2", "distilbert")},
            **{name: {} for name in ("electra", "mpnet", "roberta", "roformer", "squeezebert")},
            "mobilebert": {"intra_bottleneck_size": 16, "true_hidden_size": 16},
            "modernbert": {"cls_token_id": 2, "sep_token_id": 2},
        },
    ),
    (
        "AutoModelForCausalLM",
        _text,
        {
            **{name: {} for name in ("bloom", "falcon", "gemma2", "gpt2", "gpt_neox", "llama")},
            **{name: {} for name in ("mamba", "opt", "phi", "qwen3")},
        },
    ),
    ("AutoModelForSeq2SeqLM", partial(_decoded, _text), {"bart": {}, "marian": {}, "t5": {}}),
    (
        "AutoModelForCTC",
        _SAMPLES,
        dict.fromkeys(["hubert", "wav2vec2", "wav2vec2-conformer", "wavlm"], _WAVE),
    ),
    (
        "AutoModelForSpeechSeq2Seq",
        partial(_decoded, _tensor("input_features", 80, 40)),
        {"whisper": {"max_source_positions": 20}},
    ),
    (
        "AutoModelForAudioClassification",
        _tensor("input_values", 48, 40),
        {"audio-spectrogram-transformer": {"max_length": 48, "num_mel_bins": 40}},
    ),
    (
        "AutoModel",
        _PIXELS,
        dict.fromkeys(["beit", "clip_vision_model", "dinov2", "siglip_vision_model"], _PATCHES),
    ),
    ("AutoModelForSemanticSegmentation", _PIXELS, {"segformer": {}}),
    (
        "AutoModelForObjectDetection",
        _PIXELS,
        {
            "detr": {"backbone_config": _TINY_RESNET, "num_queries": 8},
            "yolos": {"image_size": [96, 96], "num_detection_tokens": 8},
        },
    ),
]


def _transformers(
    name: str, head: str, inputs: Callable[[], dict[str, Tensor]], own: dict[str, Any]
) -> Case:
    import transformers

    usual = transformers.AutoConfig.for_model(name, **own)
    known = {*vars(usual), *usual.attribute_map}
    small = {
        key: value
        for key, value in _SMALL.items()
        if key in known and not isinstance(getattr(usual, key), (list, tuple))
    }
    config = transformers.AutoConfig.for_model(name, **{**small, **own})
    return Case(getattr(transformers, head).from_config(config), inputs())


_YOLO = "yolov5n yolov6n yolov8n yolov8n-seg yolov9t yolov10n yolo11n yolo11n-pose yolo12n yolo26n"


def _yolo(name: str) -> Case:
    from ultralytics import YOLO

    return Case(YOLO(f"{name}.yaml").model, (torch.rand(BATCH, 3, 64, 64),))


def import_library(name: str) -> None:
    """Nothing is downloaded, installed or reported."""
    os.environ.update(HF_HUB_OFFLINE="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    importlib.import_module(f"{name}.modeling_utils" if name == "transformers" else name)


# By "library/name".
ARCHITECTURES: dict[str, Callable[[], Case]] = {
    **{f"timm/{name}": partial(_timm, name) for name in _TIMM.split()},
    **{f"timm/{n}": partial(_timm, n, s, img_size=s) for n, s in _TIMM_OF_ONE_SIZE.items()},
    **{f"torchvision/{n}": partial(_torchvision, n, s) for n, s in _TORCHVISION.items()},
    "torchvision/mc3_18": _video,
    "torchvision/ssdlite320_mobilenet_v3_large": _ssdlite,
    **{
        f"transformers/{name}": partial(_transformers, name, head, inputs, own)
        for head, inputs, models in _TRANSFORMERS
        for name, own in models.items()
    },
    **{f"ultralytics/{name}": partial(_yolo, name) for name in _YOLO.split()},
}

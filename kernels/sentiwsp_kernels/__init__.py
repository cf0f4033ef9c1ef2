"""Fused ops for training encoders: Triton on a GPU, Numba on a CPU, and else PyTorch."""

from ._backend import form_for
from .attention import varlen_attention
from .contrastive import info_nce
from .geglu import geglu
from .gelu import bias_gelu
from .layer_norm import dropout_add_layer_norm
from .mlm import mlm_loss_and_sample
from .modules import InfoNCELoss, MLMLossAndSample, RTDLoss
from .rotary import rotary_angles, rotary_embedding
from .rtd import rtd_loss

__all__ = [
    "InfoNCELoss",
    "MLMLossAndSample",
    "RTDLoss",
    "bias_gelu",
    "dropout_add_layer_norm",
    "form_for",
    "geglu",
    "info_nce",
    "mlm_loss_and_sample",
    "rotary_angles",
    "rotary_embedding",
    "rtd_loss",
    "varlen_attention",
]

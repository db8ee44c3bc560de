"""The built-in click models. Each maps a `Batch` to logits shaped like its label."""

from oarlock.models.base import ClickModel, Inputs
from oarlock.models.dcn import DCN
from oarlock.models.deepfm import DeepFM
from oarlock.models.dense import DenseTransform
from oarlock.models.dnn import DNN
from oarlock.models.fm import FM
from oarlock.models.layers import Hidden
from oarlock.models.lr import LR
from oarlock.models.weights import WeightTransform
from oarlock.models.wide_deep import WideDeep

__all__ = [
    "DCN",
    "DNN",
    "FM",
    "LR",
    "ClickModel",
    "DeepFM",
    "DenseTransform",
    "Hidden",
    "Inputs",
    "WeightTransform",
    "WideDeep",
]

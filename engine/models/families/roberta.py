"""RoBERTa, XLM-R and CamemBERT, which differ only in vocabulary. Their positions start after the padding id."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..heads import ClassifierHead
from ..layers import Dense
from ..shape import Shape
from .bert import WORDS, Bert


class Roberta(Bert):
    architectures = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"}
    prefix = "roberta"
    generator_names = {"dense": "lm_head.dense", "norm": "lm_head.layer_norm", "": "lm_head"}
    classifier_names = {"dense": "classifier.dense", "out": "classifier.out_proj"}
    tied = {"lm_head.decoder.weight": WORDS, "lm_head.decoder.bias": "lm_head.bias"}

    def read_shape(self) -> Shape:
        shape = super().read_shape()
        pad = 1 if shape.pad is None else shape.pad
        return replace(shape, pad=pad, first_position=pad + 1)

    def classifier_head(self, outputs: int) -> ClassifierHead:
        p = self.classifier_dropout
        return ClassifierHead(Dense(self.width, self.width), torch.tanh, outputs, (p, p))

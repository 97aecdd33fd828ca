"""Attention: recognised by its structure, and handed to onnxruntime's own operator."""

from graphopt.passes.attention.rewriting import rewrite_attention
from graphopt.passes.context import Pass

PASS = Pass("attention", "make one operator of each attention block", rewrite_attention)

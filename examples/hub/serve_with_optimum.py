"""Serves an optimised folder through Optimum's own classes, and checks it against the export.

    pip install 'optimum-onnx[onnxruntime]'
    optimum-cli export onnx -m sentence-transformers/all-MiniLM-L6-v2 --library transformers minilm
    graphopt optimize minilm -o minilm.opt
    python serve_with_optimum.py minilm minilm.opt

An encoder-decoder such as google-t5/t5-small works too. This script does not import graphopt.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM
from transformers import AutoConfig, AutoTokenizer

TEXTS = [
    "translate English to German: The library is loaded once, and serves every model.",
    "translate English to French: Good morning.",
]


def answers(folder: Path, library: Path | None = None) -> np.ndarray:
    """The tokens that an encoder-decoder generates, or else an encoder's embeddings."""
    options = onnxruntime.SessionOptions()
    if library is not None:
        options.register_custom_ops_library(str(library.absolute()))
    batch = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    if AutoConfig.from_pretrained(folder).is_encoder_decoder:
        model = ORTModelForSeq2SeqLM.from_pretrained(folder, session_options=options)
        return model.generate(**batch, max_new_tokens=40).numpy()
    model = ORTModelForFeatureExtraction.from_pretrained(folder, session_options=options)
    states, mask = model(**batch).last_hidden_state, batch["attention_mask"][..., None]
    return ((states * mask).sum(1) / mask.sum(1)).numpy()


if __name__ == "__main__":
    export, optimised = map(Path, sys.argv[1:])
    want, got = answers(export), answers(optimised, optimised / "graphopt.so")
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)
    print(f"{want.dtype}{list(want.shape)}: the largest difference is {abs(got - want).max():.1e}")

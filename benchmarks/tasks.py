"""What fewer bits cost on real tasks: ranking pairs of texts, and predicting a text.

python -m benchmarks.tasks DATA --encoder minilm.onnx --decoder smollm2.onnx

DATA holds the Lee corpus (Lee, Pincombe and Welsh, 2005), as gensim's test_data folder does: 50
news texts with people's ratings of how alike each two are, and 300 more texts. The models are
exports of all-MiniLM-L6-v2 and of SmolLM2-135M without a cache. This needs `tokenizers>=1`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.quantization import quantize_dynamic
from tokenizers import Tokenizer

import graphopt

_TEXTS, _TOKENS = 16, 256  # for the perplexity


def lines(path):
    return path.read_text("latin-1").strip().splitlines()


def first_output(session, tokens):
    ids = np.array([tokens])
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return session.run(None, {each.name: known[each.name] for each in session.get_inputs()})[0][0]


def ranks(numbers):
    """Equal numbers share the mean of their ranks."""
    _, kinds, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[kinds]


def rank_correlation(session, data):
    """Spearman's, of the texts' cosines with the ratings."""
    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").compile()
    texts = (tokenizer.encode(text, padding=None).ids for text in lines(data / "lee.cor"))
    vectors = np.array([first_output(session, text).mean(0) for text in texts])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    pairs, ratings = np.triu_indices(len(vectors), 1), np.loadtxt(data / "similarities0-1.txt")
    return np.corrcoef(ranks((vectors @ vectors.T)[pairs]), ranks(ratings[pairs]))[0, 1]


def perplexity(session, data):
    tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").compile()
    losses = []
    for text in lines(data / "lee_background.cor")[:_TEXTS]:
        tokens = tokenizer.encode(text).ids[:_TOKENS]
        logits = first_output(session, tokens)[:-1]
        logits -= logits.max(1, keepdims=True)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), tokens[1:]])
    return np.exp(np.mean(losses))


def sessions(model, precisions, folder):
    yield "float32", ort.InferenceSession(model)
    for precision in precisions:
        result = graphopt.optimize(model, target="cpu", precision=precision, verify=False)
        yield f"graphopt {precision}", graphopt.load(result.save(folder / "ours.onnx")["model"])
    # Seven bits, since its sums of eight would saturate without VNNI.
    quantize_dynamic(model, folder / "ort.onnx", ["MatMul"], per_channel=True, reduce_range=True)
    yield "onnxruntime's dynamic int8", ort.InferenceSession(folder / "ort.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--encoder", type=Path)
    parser.add_argument("--decoder", type=Path)
    parser.add_argument("--precisions", nargs="+", default=["int8"])
    options = parser.parse_args()
    for task, model in ((rank_correlation, options.encoder), (perplexity, options.decoder)):
        with tempfile.TemporaryDirectory() as folder:
            for name, session in sessions(model, options.precisions, Path(folder)) if model else ():
                print(f"{task.__name__:18}{name:28}{task(session, options.data):8.4f}", flush=True)


if __name__ == "__main__":
    main()

"""Text from a downloaded language model, through plain onnxruntime, before and after graphopt.

It needs `pip install huggingface_hub 'tokenizers>=1'`. The checkpoint is written as ONNX with
onnxruntime's own fused operators, as ready-made exports are, so PyTorch is not needed.
"""

import json
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphopt

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why does the moon have phases?"
NEW_TOKENS, MOST_POSITIONS = 32, 2048

DECODER = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (int64[1, new] ids, int64[1, total] mask, {past}) => (float[1, new, ?] logits, {present})
<int64 one = {{1}}, int64[1] along = {{1}}> {{
    size = Shape(mask)
    length = Gather(size, one)
    total = Cast<to = 6>(length)
    count = ReduceSum<keepdims = 0>(mask, along)
    place = Sub(count, one)
    last = Cast<to = 6>(place)
    x0 = Gather(embed_tokens, ids)
    {layers}
    normal = RMS(x{count}, norm)
    head = Transpose(embed_tokens)
    logits = MatMul(normal, head)
}}"""
# Each # is the layer's number.
LAYER = """
    h# = RMS(x#, input_layernorm#)
    q# = MatMul(h#, q_proj#)
    k# = MatMul(h#, k_proj#)
    v# = MatMul(h#, v_proj#)
    mixed#, present_key#, present_value# = com.microsoft.GroupQueryAttention
        <num_heads = {num_attention_heads}, kv_num_heads = {num_key_value_heads}, do_rotary = 1>
        (q#, k#, v#, past_key#, past_value#, last, total, cos, sin)
    attended# = MatMul(mixed#, o_proj#)
    middle# = Add(x#, attended#)
    g# = RMS(middle#, post_attention_layernorm#)
    gate# = MatMul(g#, gate_proj#)
    sigmoid# = Sigmoid(gate#)
    swish# = Mul(gate#, sigmoid#)
    up# = MatMul(g#, up_proj#)
    gated# = Mul(swish#, up#)
    down# = MatMul(gated#, down_proj#)
    x{next} = Add(middle#, down#)"""


def weights_of(checkpoint):
    """A safetensors file is the size of a JSON header, the header, and here bfloat16 numbers."""
    data = np.memmap(checkpoint, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        halves = data[start:][slice(*entry["data_offsets"])].view(np.uint16)
        weight = (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
        *_, kind, _ = words = name.split(".")
        layer = "".join(word for word in words if word.isdigit())
        yield kind + layer, weight.T if kind.endswith("_proj") else weight


def export(path):
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    count = config["num_hidden_layers"]
    depth = config["hidden_size"] // config["num_attention_heads"]

    def caches(tense, length):
        shape = f"float[1, {config['num_key_value_heads']}, {length}, {depth}]"
        return ", ".join(f"{shape} {tense}_{k}{n}" for n in range(count) for k in ("key", "value"))

    layers = "".join(LAYER.replace("#", str(n)).format(next=n + 1, **config) for n in range(count))
    text = DECODER.format(
        past=caches("past", "past"), present=caches("present", "total"), layers=layers, count=count
    )
    norm = f"SimplifiedLayerNormalization<epsilon = {config['rms_norm_eps']:.10f}>"
    model = onnx.parser.parse_model(text.replace("RMS", norm))

    frequencies = config["rope_theta"] ** -(np.arange(0, depth, 2) / depth)
    angles = np.outer(range(MOST_POSITIONS), frequencies)
    tables = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
    weights = weights_of(hf_hub_download(REPOSITORY, "model.safetensors"))
    for name, array in chain(tables.items(), weights):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path, save_as_external_data=True, location="model.data")


def generate(session, prompt):
    """The likeliest token each time, and the tokens a second after the first."""
    names, shape = [each.name for each in session.get_inputs()[2:]], session.get_inputs()[2].shape
    caches = [np.zeros((1, shape[1], 0, shape[3]), np.float32)] * len(names)
    tokens, new, times = list(prompt), prompt, []
    for _ in range(NEW_TOKENS):
        feeds = {"ids": np.array([new], np.int64), "mask": np.ones((1, len(tokens)), np.int64)}
        logits, *caches = session.run(None, feeds | dict(zip(names, caches, strict=True)))
        new = [int(logits[0, -1].argmax())]
        tokens += new
        times.append(time.perf_counter())
    return tokens[len(prompt) :], (NEW_TOKENS - 1) / (times[-1] - times[0])


def main(folder):
    export(folder / "model.onnx")
    # The tokens are the check here. By default, `optimize` runs one of its own.
    result = graphopt.optimize(folder / "model.onnx", target="cpu", verify=False)
    result.save(folder / "model.opt.onnx")

    # From here on, graphopt is not needed.
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    chat = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    with_library = onnxruntime.SessionOptions()
    with_library.register_custom_ops_library(str(folder / "model.opt.so"))
    answers = []
    for name, options in (("model.onnx", None), ("model.opt.onnx", with_library)):
        session = onnxruntime.InferenceSession(folder / name, options, ["CPUExecutionProvider"])
        tokens, speed = generate(session, tokenizer.encode(chat).ids)
        print(f"{name}, {speed:.0f} tokens a second:\n    {tokenizer.decode(tokens)}")
        answers.append(tokens)
    if answers[0] != answers[1]:
        sys.exit("The tokens differ.")
    print(f"All {NEW_TOKENS} tokens agree.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

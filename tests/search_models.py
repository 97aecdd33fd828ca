"""Tiny text generators around onnxruntime's search operators, which inspect their nested graphs."""

import numpy as np
from onnx import numpy_helper

from tests.helpers import parse

WORDS, WIDTH = 13, 4
SETTINGS = """int32[1] longest = {8}, int32[1] shortest = {6}, int32[1] beams = {3},
    int32[1] best = {2}, float[1] penalty = {1}"""
TOKENS = "eos_token_id = 12, pad_token_id = 12"


def _embedded(ids, prefix):
    """`hidden` is [B,S,4], and `head` the same as one attention head."""
    return f"""looked = Gather({prefix}table, {ids}) cube = Constant<value = int64[3] {{0, 0, 4}}>()
        rows = Reshape(looked, cube) bent = Sin(rows) hidden = Add(bent, rows)
        second = Constant<value = int64[1] {{1}}>() head = Unsqueeze(hidden, second)"""


def _scored(cache, axes, prefix):
    return f"""memory = ReduceMean<axes = {axes}, keepdims = 0>({cache})
        spread = Unsqueeze(memory, second) mixed = Add(hidden, spread)
        scores = MatMul(mixed, {prefix}words) logits = Identity(scores)"""


def gpt(prefix):
    return f"""{prefix}graph (int32[B,S] input_ids, int32[B,S] position_ids,
            int32[B,T] attention_mask, float[2,B,1,P,4] past_0)
        => (float[B,S,13] logits, float[2,B,1,T,4] present_0) {{ {_embedded("input_ids", prefix)}
        first = Constant<value = int64[1] {{0}}>() key = Unsqueeze(head, first)
        both = Concat<axis = 0>(key, key) grown = Concat<axis = 3>(past_0, both)
        present_0 = Identity(grown) {_scored("grown", [0, 2, 3], prefix)} }}"""


def t5_encoder(prefix):
    return f"""{prefix}graph (int32[B,E] encoder_input_ids, int32[B,E] encoder_attention_mask,
            int32[B,1] decoder_input_ids)
        => (float[B,1,13] logits, float[B,E,4] encoder_hidden_states,
            float[B,1,1,4] present_key_self_0, float[B,1,1,4] present_value_self_0,
            float[B,1,E,4] present_key_cross_0, float[B,1,E,4] present_value_cross_0) {{
        {_embedded("decoder_input_ids", prefix)}
        encoder_hidden_states = Gather({prefix}table, encoder_input_ids)
        present_key_self_0 = Identity(head) present_value_self_0 = Identity(head)
        present_key_cross_0 = Unsqueeze(encoder_hidden_states, second)
        present_value_cross_0 = Unsqueeze(encoder_hidden_states, second)
        {_scored("present_key_cross_0", [1, 2], prefix)} }}"""


def t5_decoder(prefix):
    return f"""{prefix}graph (int32[B,1] input_ids, int32[B,E] encoder_attention_mask,
            float[B,1,P,4] past_key_self_0, float[B,1,P,4] past_value_self_0,
            float[B,1,E,4] past_key_cross_0, float[B,1,E,4] past_value_cross_0)
        => (float[B,1,13] logits, float[B,1,T,4] present_key_self_0,
            float[B,1,T,4] present_value_self_0) {{ {_embedded("input_ids", prefix)}
        present_key_self_0 = Concat<axis = 2>(past_key_self_0, head)
        present_value_self_0 = Concat<axis = 2>(past_value_self_0, head)
        all = Concat<axis = 2>(present_key_self_0, past_key_cross_0)
        {_scored("all", [1, 2], prefix)} }}"""


BEAMS = "input_ids, longest, shortest, beams, best, penalty, penalty"
SEARCHES = {
    "greedy": ("GreedySearch", "", "input_ids, longest, shortest", {"decoder": gpt}),
    "sampling": ("Sampling", ", top_p = 0.01", "input_ids, longest, shortest", {"decoder": gpt}),
    "beams": ("BeamSearch", "", BEAMS, {"init_decoder": gpt, "decoder": gpt}),
    "encoder and decoder": (
        "BeamSearch",
        ", model_type = 1, decoder_start_token_id = 0",
        BEAMS,
        {"encoder": t5_encoder, "decoder": t5_decoder},
    ),
}


def search(name, shared=False):
    """Each graph has weights of its own, or they all read the main graph's."""
    operator, attributes, operands, graphs = SEARCHES[name]
    texts = "".join(f", {k} = {make('' if shared else f'{k}_')}" for k, make in graphs.items())
    rank = 3 if operator == "BeamSearch" else 2
    model = parse(
        f"""(int32[B,S] input_ids) => (int32[{",".join("?" * rank)}] sequences) <{SETTINGS}> {{
        sequences = com.microsoft.{operator}<{TOKENS}{attributes}{texts}>({operands}) }}""",
        opset=17,
        domains=', "com.microsoft": 1',
    )
    nested = {f"{a.name}_": a.g for a in model.graph.node[0].attribute if a.HasField("g")}
    random = np.random.default_rng(0)
    for prefix, owner in ({"": model.graph} if shared else nested).items():
        for weight, shape in (("table", (WORDS, WIDTH)), ("words", (WIDTH, WORDS))):
            values = random.standard_normal(shape, np.float32)
            owner.initializer.append(numpy_helper.from_array(values, prefix + weight))
    return model

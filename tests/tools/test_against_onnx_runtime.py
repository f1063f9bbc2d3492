"""varlen_attention against ONNX Runtime's GroupQueryAttention, as an outside
check of the options that they share."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from safetensors.numpy import load_file, save_file

HEADS, KV_HEADS, WIDTH, CAPACITY = 6, 2, 32, 24
# ONNX Runtime's attributes, ours, the rotary pairs, and a further input.
OPTIONS = {
    "plain": ({}, "", 0, None),
    "scale": ({"scale": 0.25}, "q_scale=0.25", 0, None),
    "softcap": ({"softcap": 1.5}, "softcap=1.5", 0, None),
    "window": ({"local_window_size": 4}, "sliding_window=4", 0, None),
    "smooth": ({"smooth_softmax": 1}, "smooth_softmax=true", 0, None),
    "sink": ({}, "", 0, "head_sink"),
    "bias": ({}, "", 0, "attn_mask"),
    "half_split": ({"do_rotary": 1}, "", 16, None),
    "partial_rotary": ({"do_rotary": 1}, "", 8, None),
    "interleaved": (
        {"do_rotary": 1, "rotary_interleaved": 1},
        "rotary_mode=interleaved",
        16,
        None,
    ),
}
# New tokens of each request, and the requests' keys with those included.
STEPS = {"prompt": (9, [9, 9]), "decode": (1, [17, 3, 24]), "chunk": (5, [14])}


def make_inputs(new, lengths, pairs, extra):
    random = np.random.default_rng(0)
    batch, tokens = len(lengths), len(lengths) * new
    shapes = {
        "query": (tokens, HEADS * WIDTH),
        "key": (tokens, KV_HEADS * WIDTH),
        "value": (tokens, KV_HEADS * WIDTH),
        "past_key": (batch, KV_HEADS, CAPACITY, WIDTH),
        "past_value": (batch, KV_HEADS, CAPACITY, WIDTH),
    }
    if pairs:
        shapes |= {"rope_cos": (CAPACITY, pairs), "rope_sin": (CAPACITY, pairs)}
    if extra:
        wanted = {"head_sink": (HEADS,), "attn_mask": (HEADS, tokens, max(lengths))}
        shapes[extra] = wanted[extra]
    return {
        name: random.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }


def run_onnx_runtime(inputs, attributes, new, lengths):
    batch = len(lengths)
    feeds = dict(inputs)
    for name in ("query", "key", "value"):
        feeds[name] = inputs[name].reshape(batch, new, -1)
    if "attn_mask" in feeds:
        mask = inputs["attn_mask"].reshape(HEADS, batch, new, -1)
        feeds["attn_mask"] = np.ascontiguousarray(mask.swapaxes(0, 1))
    feeds["last_keys"] = np.array(lengths, np.int32) - 1
    feeds["longest"] = np.array(max(lengths), np.int32)
    order = "query key value past_key past_value last_keys longest rope_cos rope_sin"
    order += " position_ids attn_mask head_sink"
    outputs = ["output", "present_key", "present_value"]
    node = helper.make_node(
        "GroupQueryAttention",
        [name if name in feeds else "" for name in order.split()],
        outputs,
        domain="com.microsoft",
        num_heads=HEADS,
        kv_num_heads=KV_HEADS,
        **attributes,
    )
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in feeds.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    model = helper.make_model(
        helper.make_graph([node], "attention", declared, results),
        opset_imports=[
            helper.make_opsetid("", 21),
            helper.make_opsetid("com.microsoft", 1),
        ],
        ir_version=10,
    )
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def run_graft(graft, inputs, options, new, lengths, arm):
    optional = [name for name in inputs if name != "query"]
    tensors = {
        "query": inputs["query"],
        "cu_seqlens_q": np.arange(len(lengths) + 1, dtype=np.int32) * new,
        "cu_seqlens_k": np.cumsum([0, *lengths], dtype=np.int32),
        **inputs,
    }
    declared = ", ".join(
        f"%{name}: {array.dtype.kind}32{list(array.shape)}"
        for name, array in tensors.items()
    )
    options = ", ".join(
        filter(None, [f"num_heads={HEADS}, kv_num_heads={KV_HEADS}", options])
    )
    model, given, written = (
        graft.folder / name for name in ("op.gir", "in.safetensors", "out.safetensors")
    )
    model.write_text(f"""graph({declared}) {{
      %r = varlen_attention({", ".join("%" + name for name in tensors)})
          {{inputs=[{", ".join(optional)}], options={{{options}}}}}
      return %r as output, %r#1 as key, %r#2 as value
    }}""")
    save_file(tensors, given)
    graft("run", model, "--inputs", given, "--outputs", written, "--arm", arm)
    return load_file(written)


@pytest.mark.parametrize("arm", ["fused", "decomposed"])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("case", OPTIONS)
def test_shared_options_agree(graft, case, step, arm):
    attributes, options, pairs, extra = OPTIONS[case]
    new, lengths = STEPS[step]
    inputs = make_inputs(new, lengths, pairs, extra)
    output, *caches = run_onnx_runtime(inputs, attributes, new, lengths)
    got = run_graft(graft, inputs, options, new, lengths, arm)
    error = np.abs(got["output"] - output.reshape(got["output"].shape)).max()
    assert error <= 2e-5 * max(1, np.abs(output).max())
    for name, cache in zip(("key", "value"), caches, strict=True):
        for request, length in enumerate(lengths):
            live = np.s_[request, :, :length]
            np.testing.assert_allclose(got[name][live], cache[live], atol=2e-6)

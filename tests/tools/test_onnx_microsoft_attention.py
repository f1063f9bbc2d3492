"""ONNX Runtime's attention ops with buffers, beams, rotation and packed batches."""

import numpy as np
import pytest
from against_runtime import assert_close, runtime
from driver import floats, make_model, node
from onnx import TensorProto

BATCH, HEADS, SIZE, ROOM, PAST = 4, 2, 16, 9, 5
WIDTH = HEADS * SIZE
VALUES = dict(zip("qkv", floats(3, BATCH, 1, WIDTH), strict=True))
VALUES["past"] = floats(2, BATCH, HEADS, ROOM, SIZE)
VALUES |= {
    "past_k": VALUES["past"][0],
    "past_v": VALUES["past"][1],
    "short": VALUES["past"][..., :PAST, :],
    "x": floats(BATCH, 3, WIDTH),
    "weights": floats(WIDTH, 3 * WIDTH) / 8,
    "bias": floats(3 * WIDTH),
    "mask": (floats(BATCH, PAST + 1) > -0.5).astype(np.int32),
    "scores": floats(1, HEADS, 1, PAST + 1),
    "length": np.int32([PAST]),
    "width": np.int32([2]),
    "beams": (floats(2, 2, ROOM) > 0).astype(np.int32),
    "lengths": np.int32([3, 1, 2, 3]),
}
DECODER = "DecoderMaskedMultiHeadAttention"
SHARED = {"past_present_share_buffer": 1}


def heads(op, inputs, outputs="y", **attributes):
    return node(
        op, inputs, outputs, domain="com.microsoft", num_heads=HEADS, **attributes
    )


def model_of(nodes, values):
    read = {name for op in nodes for name in op.input}
    inputs = {name: x for name, x in (VALUES | values).items() if name in read}
    model = make_model(nodes, inputs)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = TensorProto.FLOAT
    return model, inputs


def theirs(*nodes, **values):
    model, inputs = model_of(nodes, values)
    return runtime(model).run(None, inputs)


def check(graft, nodes, expected, **values):
    model, inputs = model_of(nodes, values)
    for output in model.graph.output:
        output.ClearField("type")
    for arm in ("decomposed", "fused"):
        arguments = graft.run_arguments(graft.save(model), inputs)
        assert graft.json(*arguments, "--arm", arm)["fused_sites"] == (arm == "fused")
        names = nodes[-1].output[: len(expected)]
        assert_close(graft.outputs(), names, expected, 2e-5)


@pytest.mark.parametrize(
    "op",
    [
        heads(DECODER, "q,past_k,past_v,,,,,,,,bias"),
        heads(
            DECODER, "q,k,v,mask,scores,past_k,past_v,length,,,bias", "y,a,b", **SHARED
        ),
        heads(DECODER, "q,k,v,,,past_k,past_v,length,width,beams", "y,a,b", **SHARED),
        heads(DECODER, "q,past_k,past_v", "y,,,qk", output_qk=1),
        heads("MultiHeadAttention", "q,k,v,bias,,,past_k,past_v,length,beams", "y,a,b"),
    ],
    ids=["cross", "self", "beams", "scores", "multi-head"],
)
def test_decoding(graft, op):
    expected = theirs(op)
    check(graft, [op], expected[:1] if "qk" in op.output else expected)
    if "qk" in op.output:
        assert_close(graft.outputs(), ["qk"], expected[1:])


def test_packed_decoding(graft):
    rest = ",,,past_k,past_v,length"
    expected = theirs(heads(DECODER, "q,k,v" + rest, "y,a,b", **SHARED))
    qkv = np.concatenate([VALUES[name] for name in "qkv"], 2)
    check(graft, [heads(DECODER, "qkv,," + rest, "y,a,b", **SHARED)], expected, qkv=qkv)


@pytest.mark.parametrize(
    "op, x, attributes",
    [
        ("Attention", "x", {"unidirectional": 1}),
        ("DecoderMaskedSelfAttention", "q", {}),
    ],
)
def test_buffer_gives_what_a_growing_cache_does(graft, op, x, attributes):
    y, present = theirs(
        heads("Attention", f"{x},weights,bias,,short", "y,p", **attributes)
    )
    buffer = VALUES["past"].copy()
    buffer[..., : present.shape[3], :] = present
    names = f"{x},weights,bias,,past,,length"
    check(graft, [heads(op, names, "y,p", **SHARED, **attributes)], [y, buffer])


def test_mask_of_every_position(graft):
    whole = (floats(BATCH, 1, ROOM, ROOM) > -0.5).astype(np.int32)
    op = heads("Attention", "x,weights,bias,mask,short", "y,p")
    expected = theirs(op, mask=whole[:, 0, PAST : PAST + 3, : PAST + 3])
    check(graft, [op], expected, mask=whole)


def test_rotation(graft):
    angles = np.arange(ROOM)[:, None] / 10000 ** (np.arange(4) / 4)
    part = {"rotary_embedding_dim": 8}
    expected = theirs(
        node("MatMul", "x,weights", "all"),
        node("Split", "all", "a,b,c", axis=2, num_outputs=3),
        *[heads("RotaryEmbedding", f"{x},first,cos,sin", x * 2, **part) for x in "ab"],
        heads("MultiHeadAttention", "aa,bb,c,,,,past_k,past_v", "y,pk,pv"),
        first=np.int64([PAST]),
        cos=np.float32(np.cos(angles)),
        sin=np.float32(np.sin(angles)),
        past_k=VALUES["short"][0],
        past_v=VALUES["short"][1],
    )
    op = heads("Attention", "x,weights,,,short", do_rotary=1, **part)
    check(graft, [op], expected[:1])


def unpadded(*nodes):
    own = {"domain": "com.microsoft"}
    return [
        node("RemovePadding", "x,lengths", "tokens,offsets,sums,most", **own),
        *nodes,
        node("RestorePadding", "packed,offsets", **own),
    ]


@pytest.mark.parametrize(
    "nodes",
    [
        unpadded(
            heads(
                "PackedAttention", "tokens,weights,bias,offsets,sums,by_pair", "packed"
            )
        ),
        unpadded(
            node("MatMul", "tokens,weights", "all"),
            node("Split", "all", "a,b,c", axis=1, num_outputs=3),
            heads(
                "PackedMultiHeadAttention", "a,b,c,bias,offsets,sums,by_pair", "packed"
            ),
        ),
    ],
    ids=["projecting", "multi-head"],
)
def test_packing_mode(graft, nodes):
    by_pair = floats(BATCH, HEADS, 3, 3)
    (y,) = theirs(
        heads("Attention", "x,weights,bias,lengths,,by_pair"), by_pair=by_pair
    )
    kept = np.arange(3) < VALUES["lengths"][:, None]
    check(graft, nodes, [y * kept[..., None]], by_pair=by_pair)

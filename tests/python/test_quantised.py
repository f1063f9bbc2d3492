"""Quantised checkpoints, and float ones that are quantised as they load."""

import json
import subprocess
import sys

import graft
import numpy as np
import pytest

pytest.importorskip("transformers")

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = [5, 17, 9, 3, 22, 8, 1, 30]
SIZES = dict(hidden_size=128, intermediate_size=256, head_dim=32, initializer_range=0.1)
EXPERTS = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128)
# Schemes of compressed-tensors.
INTEGERS = ["W3A16", "W4A16", "W4A16_ASYM", "W7A16", "W8A16", "W8A8"]
FLOATS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP8A16"]


def last_logits(model, device="cpu", **options):
    decoder = graft.Decoder(model, capacity=16, device=device, **options)
    logits = []
    for part in (TOKENS[:-1], TOKENS[-1:]):
        decoder.feed(part)
        logits.append(np.array(decoder.logits())[0])
    return np.stack(logits)


def their_logits(model):
    return model.float()(torch.tensor([TOKENS])).logits[0, -2:].detach().numpy()


def packed_count(model):
    fusions = graft.explain(model, "cpu")["fusions"]
    kernels = [x["kernel"] for x in fusions if x["phase"] == "decode"]
    return kernels.count("cpu_packed_product"), kernels.count("cpu_expert_product")


def compare(folder, reference, device, counts=(7, 0)):
    model = graft.Model(folder)
    wanted = their_logits(reference)
    np.testing.assert_allclose(last_logits(model, device), wanted, atol=2e-4)
    assert packed_count(model) == counts
    if device == "cpu":
        split = last_logits(model, "auto", devices="2xcpu")
        np.testing.assert_allclose(split, wanted, atol=2e-4)
        ranks = graft.explain(model, devices="2xcpu")["ranks"]
        assert ranks["weight_bytes"] < 0.6 * ranks["whole_weight_bytes"]


def declare(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))


def requantised(folder, make):
    """Puts what `make` gives for a shape in the place of each projection.

    It gives the model of the floats that those tensors stand for.
    """
    path = folder / "model.safetensors"
    floats, stored = load_file(path), load_file(path)
    for key in [key for key in floats if key.endswith("proj.weight")]:
        floats[key], parts = make(*stored.pop(key).shape)
        prefix = key.removesuffix("weight")
        stored |= {prefix + name: x.contiguous() for name, x in parts.items()}
    save_file({key: x.contiguous() for key, x in floats.items()}, path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    reference.load_state_dict(
        {k: x.clone() for k, x in reference.state_dict().items()}, assign=True
    )
    path.unlink()
    save_file(stored, path)
    return reference


def words(codes, bits):
    """Each row as one little-endian stream of bits."""
    stream = codes.numpy()[..., None] >> np.arange(bits) & 1
    packed = np.packbits(stream.reshape(len(codes), -1), -1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def grouped(rows, depth, bits, group, groups):
    """Weights, with their codes [depth, rows], zeros and scales [groups, rows]."""
    codes = torch.randint(2**bits, (depth, rows))
    zeros = torch.randint(1, 2**bits, (depth // group, rows))
    scales = ((torch.rand(zeros.shape) + 1) / 2**bits / 8).half()
    return ((codes - zeros[groups]) * scales[groups].float()).T, codes, zeros, scales


def gptq(bits, group, format, desc_act):
    def make(rows, depth):
        size = depth if group < 0 else group
        groups = (torch.randperm(depth) if desc_act else torch.arange(depth)) // size
        weights, codes, zeros, scales = grouped(rows, depth, bits, size, groups)
        return weights, {
            "qweight": words(codes.T, bits).T,
            "qzeros": words(zeros - int(format == "gptq"), bits),
            "scales": scales,
            "g_idx": groups.int(),
        }

    return make


def awq(rows, depth):
    groups = torch.arange(depth) // 32
    weights, codes, zeros, scales = grouped(rows, depth, 4, 32, groups)
    order = torch.arange(rows).view(-1, 4, 2).transpose(1, 2).flatten()
    parts = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
    return weights, parts | {"scales": scales}


@pytest.mark.parametrize(
    ("bits", "group", "format", "desc_act"),
    [
        (2, 16, "gptq", False),
        (3, 64, "gptq", True),
        (4, 32, "gptq", True),
        (4, 32, "gptq_v2", False),
        (8, -1, "gptq", False),
    ],
)
def test_gptq(make_model, device, bits, group, format, desc_act):
    folder, _ = make_model("llama", **SIZES)
    reference = requantised(folder, gptq(bits, group, format, desc_act))
    declare(folder, quant_method="gptq", group_size=group, checkpoint_format=format)
    compare(folder, reference, device)


@pytest.mark.parametrize(
    ("family", "fields", "counts"),
    [("phi3", {}, (4, 0)), ("qwen3_moe", EXPERTS, (4, 2))],
)
def test_awq(make_model, device, family, fields, counts):
    folder, _ = make_model(family, **SIZES, **fields)
    reference = requantised(folder, awq)
    declare(folder, quant_method="awq", group_size=32, version="GEMM")
    compare(folder, reference, device, counts)


def test_fp8_in_blocks(make_model, device):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def make(rows, depth):
        codes = (torch.randn(rows, depth) * 64).to(torch.float8_e4m3fn)
        scales = (torch.rand(rows // 32, depth // 64) + 1) / 1024
        weights = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return weights, {"weight": codes, "weight_scale_inv": scales}

    folder, _ = make_model("qwen3_moe", **SIZES, **EXPERTS)
    reference = requantised(folder, make)
    declare(folder, quant_method="fp8", weight_block_size=[32, 64])
    compare(folder, reference, device, (4, 2))


def test_mxfp4_experts(make_model, device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, reference = make_model(
        "gpt_oss", **SIZES, num_local_experts=3, num_experts_per_tok=2
    )
    stored = load_file(folder / "model.safetensors")
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, depth, rows = stored.pop(key).shape
        blocks = torch.randint(256, (experts, rows, depth // 32, 16)).byte()
        scales = torch.randint(120, 123, blocks.shape[:-1]).byte()
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        reference.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales)
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors")
    declare(folder, quant_method="mxfp4")
    compare(folder, reference, device, (0, 2))


@pytest.mark.parametrize(
    "scheme",
    [*INTEGERS, *FLOATS],
)
def test_compressed_tensors(make_model, device, scheme):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors import quantization

    folder, model = make_model(
        "llama", **SIZES, num_key_value_heads=4, num_attention_heads=4
    )
    config = quantization.QuantizationConfig(
        config_groups={scheme: ["Linear"]}, ignore=["lm_head"]
    )
    quantization.apply_quantization_config(model, config)
    for key, x in model.named_parameters():
        if key.endswith("_scale"):
            # With these, the package's own products of 16 bits are exact.
            x.data.copy_(
                2.0 ** torch.randint(-7, -4, x.shape) if "global" not in key else 2
            )
        elif key.endswith("_zero_point") and "ASYM" in scheme:
            x.data.copy_(torch.randint(-2, 3, x.shape))
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    model.apply(quantization.disable_quantization)
    compare(folder, model, device)


@pytest.mark.parametrize(
    ("settings", "lost", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "", "quantised with .*bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "", "version .*gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "", "marlin"),
        ({"quant_method": "gptq"}, "", "does not have the .* columns"),
        ({"quant_method": "awq"}, "q_proj.qzeros", "q_proj.*qzeros is missing"),
    ],
)
def test_other_and_damaged_formats_are_refused(make_model, settings, lost, message):
    folder, _ = make_model("llama", **SIZES)
    requantised(folder, awq)
    stored = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    kept = {key: x for key, x in stored.items() if not (lost and key.endswith(lost))}
    save_file(kept, folder / "model.safetensors")
    declare(folder, **settings)
    with pytest.raises(graft.Error, match=message):
        graft.Model(folder)


@pytest.mark.parametrize(
    ("format", "error"),
    [("int8", 0.03), ("fp8", 0.15), ("int4:16", 0.25), ("int4", 0.35)],
)
def test_a_float_model_is_quantised(make_model, device, format, error):
    folder, reference = make_model("llama", **SIZES, tie_word_embeddings=True)
    wanted = their_logits(reference)
    model = graft.Model(folder, quantise=format)
    logits = last_logits(model, device)
    assert error / 10 < (logits - wanted).std() / wanted.std() < error
    np.testing.assert_allclose(
        logits, last_logits(model, device, arm="decomposed"), atol=1e-4
    )
    assert packed_count(model) == (8, 0)


PEAK = """
import re, sys, graft
decoder = graft.Decoder(sys.argv[1], capacity=256, device="cpu", arm=sys.argv[2])
decoder.feed([i % 31 for i in range(200)])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(int(peak) >> 10, *decoder.generate(3)[0])
"""


def test_experts_that_are_copied_take_a_prompt_in_small_parts(make_model):
    sizes = SIZES | dict(intermediate_size=4096, num_local_experts=3)
    folder, _ = make_model("mixtral", **sizes, num_experts_per_tok=2)
    graft.Model(folder)
    fused, copied = (
        subprocess.check_output([sys.executable, "-c", PEAK, folder, arm]).split()
        for arm in ("auto", "decomposed")
    )
    assert fused[1:] == copied[1:]
    # In one part, the first product alone would copy 1,600 MB.
    assert int(fused[0]) < 200 < int(copied[0]) < 800


def test_routers_stay_floats(make_model):
    folder, _ = make_model("qwen3_moe", **SIZES, **EXPERTS | {"num_experts": 16})
    assert packed_count(graft.Model(folder, quantise="int4")) == (5, 2)


@pytest.mark.parametrize("format", ["int3", "int4:48", "int4:", ""])
def test_other_ways_to_quantise_are_refused(tiny_llama, format):
    with pytest.raises(graft.Error, match="are not int4, int8, fp8"):
        graft.Model(tiny_llama, quantise=format)

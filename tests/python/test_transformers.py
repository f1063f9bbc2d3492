"""attn_implementation="graft", against the models' own eager attention."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import graft.torch  # noqa: E402

SIZES = dict(vocab_size=32, hidden_size=32, intermediate_size=32, head_dim=16)
SIZES |= dict(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
SIZES |= dict(initializer_range=0.3, pad_token_id=0, bos_token_id=1, eos_token_id=None)
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}
ENCODERS = {
    "bert": {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
    "modernbert": {"local_attention": 4, "head_dim": 8},
    "t5": {"d_kv": 16, "d_ff": 32, "dropout_rate": 0, "decoder_start_token_id": 1},
}


def pair(kind, fields, device, make=transformers.AutoModel):
    models = []
    for implementation in ("graft", "eager"):
        config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
        transformers.set_seed(1)
        models.append(
            make.from_config(config, attn_implementation=implementation).to(device)
        )
    return models


def padded(device, left):
    ids = torch.randint(2, 32, (2, 11), generator=torch.manual_seed(0)).to(device)
    mask = torch.ones_like(ids)
    mask[1, slice(4) if left else slice(7, None)] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.fixture
def kernels_only(monkeypatch):
    monkeypatch.setattr(graft.torch._transformers, "decomposed", None)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_decoders_generate_the_same(device, kernels_only, kind, cache):
    models = pair(kind, DECODERS[kind], device, transformers.AutoModelForCausalLM)
    batch = padded(device, left=True)
    options = dict(max_new_tokens=4, do_sample=False, disable_compile=True)
    options |= dict(output_logits=True, return_dict_in_generate=True)
    for inputs in (batch, {name: x[:1] for name, x in batch.items()}):
        got, want = (
            model.eval()
            .generate(**inputs, **options, cache_implementation=cache)
            .logits
            for model in models
        )
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [*DECODERS, *ENCODERS])
def test_padded_batches_train_the_same(device, kind, request):
    # Their sinks and position bias need gradients, which no kernel gives.
    if kind not in ("gpt_oss", "t5"):
        request.getfixturevalue("kernels_only")
    inputs = padded(device, left=False)
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    results = []
    for model in pair(kind, (DECODERS | ENCODERS)[kind], device):
        kept = model.train()(**inputs).last_hidden_state[inputs["attention_mask"] == 1]
        kept.sin().mean().backward()
        results.append((kept, [x.grad for x in model.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_position_bias_takes_a_kernel_in_inference(device, kernels_only):
    inputs = padded(device, left=False)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    with torch.no_grad():
        got, want = (m.eval()(**inputs)[0] for m in pair("t5", ENCODERS["t5"], device))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)

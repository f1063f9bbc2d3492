"""Models that are made from PyTorch modules."""

import math

import graft
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(16, 48)

    def forward(self, x, scale=0.25):
        q, k, v = self.project(x).chunk(3, -1)
        weights = (q @ k.mT * scale).softmax(-1)
        return weights @ v


def written(x):
    x = x.clone()
    x[0, 1:3] = 1
    x.transpose(0, 2)[1] *= 2
    x[:, ::2] += x[:, 1:2]
    x[x > 1] = -2
    x[:, torch.tensor([3, 0])] = x[:, :2] * 3
    x.view(-1)[5:9].zero_()
    return x.index_copy(1, torch.tensor([2]), x[:, :1])


def put(x):
    x, rows, columns = x.clone(), torch.tensor([[1], [0]]), torch.tensor([-1, 2, 0])
    x[rows, columns] = x[0, :3] * 2
    x[rows, :, columns] += 1
    x[:, rows, columns] = x[:, :2, :3] - 5
    x[:, x[0, :, 0] > 0] = 7
    x.split([2, 3], 1)[1].mul_(2)
    x.unbind(2)[4].neg_()
    return x.index_put((rows * 0, columns * 0), x[0, 0], accumulate=True)


def rotated(x):
    pairs = torch.view_as_complex(x.view(2, 5, 3, 2))
    turns = torch.polar(x[..., :3].abs(), x[..., 3:]) * 0.5
    turns = turns.transpose(0, 1)[1:, None, 0][torch.tensor([0, 3, 1, 2, 2])]
    scaled = torch.complex(x, x[0]) * x[1] * (2 - 1j)
    return [torch.view_as_real(pairs * turns[:, 0]).flatten(2), scaled.imag]


def with_nan(x):
    return (x * 2).floor().masked_fill(x > 1, math.nan)


def whole(x):
    return (x * 9).long()


WEIGHTS = torch.linspace(-1, 1, 6 * 5 * 9).sin().view(6, 5, 3, 3)
OPS = {
    "unary": lambda x: (
        [
            f(x * 0.3)
            for f in (
                torch.exp2,
                torch.erf,
                torch.sign,
                torch.trunc,
                torch.atan,
                torch.ceil,
                torch.isinf,
            )
        ]
        + [f(x.abs()) for f in (torch.rsqrt, torch.log1p, torch.log2, torch.reciprocal)]
    ),
    "activations": lambda x: [
        functional.gelu(x),
        functional.gelu(x, approximate="tanh"),
        functional.elu(x, 0.5),
        *(
            f(x)
            for f in (
                functional.silu,
                functional.selu,
                functional.softplus,
                functional.hardswish,
                functional.leaky_relu,
                functional.glu,
            )
        ),
    ],
    "binary": lambda x: [
        2 - x,
        x.add(x, alpha=3),
        x**3,
        2**x,
        x.abs() ** 0.7,
        x % 0.7,
        x // -0.7,
        x.clamp(-0.5, 0.2),
        x.clamp(max=x[0]),
        x.fmod(0.7),
    ],
    "integers": lambda x: [
        whole(x) // 4,
        whole(x) % -4,
        whole(x) / 4,
        whole(x) > 2.5,
        ~whole(x) & 6,
        whole(x).div(4, rounding_mode="trunc"),
        (x > 0) + (x > 1),
        (x > 0) < (x > 1),
        whole(x) * x,
        (whole(x) / 2).round(),
        x.round(),
        whole(x) << 3 >> whole(x) % 5,
    ],
    "reductions": lambda x: [
        x.sum(),
        x.mean((0, 2)),
        x.var(1),
        *x.max(1),
        *x.min(-1, True),
        x.argmin(),
        (x > 1).any(0),
        (x > -2).all(),
        x.cumsum(1),
        x.logsumexp(1),
        x.log_softmax(0),
        *x.topk(2, 1, False),
        x.norm(dim=1),
        (x > 0).sum(1),
    ],
    "norms": lambda x: [
        functional.layer_norm(x, (5, 6)),
        functional.group_norm(x, 5),
        functional.rms_norm(x, (6,), eps=1e-5),
        functional.normalize(x),
        functional.batch_norm(x, WEIGHTS[0, :, 0, 0], WEIGHTS[1, :, 0, 0].abs()),
    ],
    "layout": lambda x: [
        x.flip(0, 2),
        x.roll(2, 1),
        x.repeat(2, 1, 1, 3),
        x[:, -3:, 1::2],
        x[-1],
        x[:, 7:],
        *x.split([2, 3], 1),
        *x.unbind(0),
        torch.stack([x, x], 2),
        functional.pad(x, (1, -2, 0, 3), value=4),
        x.tril(1),
        x.triu(-1),
        x.unfold(1, 3, 2),
        x.unfold(-1, 2, 2),
    ],
    "indices": lambda x: [
        x[:, whole(x)[0, 0] % 5 - 2],
        x[torch.tensor([1, -1]), :, torch.tensor([[0], [3]])],
        x.gather(1, whole(x)[:, :2, :3] % 5),
        x.scatter_add(2, whole(x) % 6, x),
        x.index_select(2, torch.arange(5, 0, -2)),
        functional.embedding(whole(x) % 5, x[0]),
    ],
    "scatters": lambda x: [
        put(x),
        functional.one_hot(whole(x) % 4, 4),
        x.index_add(1, torch.tensor([4, 0, 4]), x[:, :3], alpha=2),
        x.scatter(1, whole(x)[:1, :1, :3] % 5, 3.0),
        *(
            x.scatter_reduce(2, whole(x) % 6, x.cos(), kind, include_self=own)
            for kind, own in (("amax", False), ("sum", False), ("prod", True))
        ),
    ],
    "orders": lambda x: [
        *(whole(x) // 6).sort(dim=1, stable=True),
        with_nan(x).argsort(stable=True),
        with_nan(x).argsort(dim=1, descending=True, stable=True),
        x.cummax(1).values,
        whole(x).cummin(-1).values,
        torch.searchsorted(whole(x).sort().values, whole(x)[..., :4], right=True),
        torch.bucketize(whole(x), torch.tensor([-3, 0, 0, 5]), out_int32=True),
    ],
    "complex": rotated,
    "writes": written,
    "products": lambda x: [
        torch.einsum("abc,dbe->ce", x, x),
        x @ x[0, 0],
        torch.baddbmm(x[..., :5], x, x.mT, beta=0.5, alpha=2),
    ],
    "convolutions": lambda x: [
        functional.conv1d(x, WEIGHTS[..., 0], WEIGHTS[:, 0, 0, 0], stride=2, padding=1),
        functional.conv1d(x, WEIGHTS[:5, :1, 0], groups=5, dilation=2),
        functional.conv2d(
            x.view(1, 5, 4, 3).repeat(2, 1, 2, 2),
            WEIGHTS,
            stride=(3, 1),
            padding=(0, 2),
        ),
    ],
    "attention": lambda x: [
        functional.scaled_dot_product_attention(x[:, :3], x, x, is_causal=True),
        functional.scaled_dot_product_attention(x, x, x, x[0, :, :5] > 0.8),
        functional.scaled_dot_product_attention(
            x.view(1, 4, 5, 3),
            x[None, ..., :3],
            x[None],
            x[0, :, :5],
            scale=0.3,
            enable_gqa=True,
        ),
    ],
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", OPS)
def test_ops_give_pytorchs_results(name, device):
    x = torch.randn(2, 5, 6)
    session = graft.Session(graft.Model(Function(OPS[name]), x), device=device)
    got = list(session.run({"x": x}).values())
    torch.testing.assert_close(got, tree_leaves(OPS[name](x)), atol=2e-5, rtol=2e-5)


SMALL = dict(
    hidden_size=32,
    num_attention_heads=2,
    num_hidden_layers=1,
    intermediate_size=48,
    initializer_range=0.2,
)


def bert(transformers, attention):
    config = transformers.BertConfig(
        vocab_size=64, attn_implementation=attention, **SMALL
    )

    def inputs(batch, n):
        mask = torch.arange(n) < n - torch.arange(batch)[:, None]
        return {
            "input_ids": torch.randint(64, (batch, n)),
            "attention_mask": mask.long(),
        }

    return transformers.BertModel(config), inputs, {0: "batch", 1: "n"}


def vit(transformers, attention):
    config = transformers.ViTConfig(
        image_size=12, patch_size=4, attn_implementation=attention, **SMALL
    )
    return (
        transformers.ViTModel(config),
        lambda batch, _: {"pixel_values": torch.randn(batch, 3, 12, 12)},
        {0: "batch"},
    )


def whisper(transformers, attention):
    config = transformers.WhisperConfig(
        d_model=32,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=48,
        num_mel_bins=8,
        max_source_positions=7,
        init_std=0.2,
        attn_implementation=attention,
    )
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return (
        encoder,
        lambda batch, _: {"input_features": torch.randn(batch, 8, 14)},
        {0: "batch"},
    )


@pytest.mark.parametrize(
    "make, attention",
    [(bert, "eager"), (bert, "sdpa"), (vit, "sdpa"), (whisper, "eager")],
)
@torch.no_grad()
def test_a_session_runs_a_whole_encoder_at_other_sizes(make, attention, device):
    module, inputs, axes = make(pytest.importorskip("transformers"), attention)
    module, example = (
        module.eval().to(device),
        {k: x.to(device) for k, x in inputs(2, 7).items()},
    )
    model = graft.Model(module, example, axes=dict.fromkeys(example, axes))
    assert [site["fused"] for site in graft.explain(model, "cuda:sm_90")["sites"]] == [
        True
    ]
    session = graft.Session(model, device=device)
    for sizes in (1, 4), (3, 11):
        given = {name: x.to(device) for name, x in inputs(*sizes).items()}
        with torch.backends.cudnn.flags(allow_tf32=False):
            want = dict(module(**given))
        torch.testing.assert_close(session.run(given), want, atol=1e-4, rtol=1e-4)


def test_explain_and_verify_take_a_module_and_name_its_lines():
    layer, x = Layer(), torch.randn(2, 5, 16)
    line = f"test_modules.py:{Layer.forward.__code__.co_firstlineno + 2}"
    (site,) = graft.explain(layer, (x,), "cuda:sm_90")["sites"]
    assert site["fused"] and site["node"].startswith(line)
    assert graft.explain(layer, "cuda:sm_90", inputs={"x": x})["sites"] == [site]
    assert graft.verify(layer, (x, 0.5), device="cpu")["passed"]


def test_weights_on_the_meta_device_become_inputs():
    with torch.device("meta"):
        model = graft.Model(Layer(), torch.empty(2, 5, 16), axes={"x": {1: "n"}})
    layer, x = Layer(), torch.randn(2, 9, 16)
    got = graft.Session(model, device="cpu").run({"x": x, **layer.state_dict()})
    torch.testing.assert_close(got["output"], layer(x))


def test_a_model_does_not_change_with_its_module():
    layer, x = Layer(), torch.randn(2, 5, 16)
    model, want = graft.Model(layer, x), layer(x).detach()
    layer.project.weight.data.fill_(math.nan)
    torch.testing.assert_close(
        graft.Session(model, device="cpu").run({"x": x})["output"], want
    )


def test_code_that_depends_on_a_size_holds_only_for_its_sizes():
    x, axes = torch.randn(2, 6), {"x": {1: "n"}}
    model = graft.Model(
        Function(lambda x: x * 2 if x.shape[1] < 8 else x), x, axes=axes
    )
    with pytest.raises(graft.Error, match="n must be in 1..7"):
        graft.Session(model, device="cpu").run({"x": torch.randn(2, 8)})
    for doubles in (lambda n: n % 4 != 0, lambda n: n != 9):
        module = Function(
            lambda x, doubles=doubles: x * 2 if doubles(x.shape[1]) else x
        )
        with pytest.raises(graft.Error, match="depends on whether"):
            graft.Model(module, x, axes=axes)


def test_what_cannot_be_translated_is_named():
    x = torch.randn(4, 6)
    with pytest.raises(graft.Error, match="lgamma"):
        graft.Session(graft.Model(Function(torch.lgamma), x), device="cpu")
    with pytest.raises(graft.Error, match="changes its own .*running_mean"):
        graft.Model(torch.nn.BatchNorm1d(6), x)
    with pytest.raises(graft.Error, match="needs example inputs"):
        graft.Model(Layer())
    with pytest.raises(graft.Error, match="no input 'y'; there are x"):
        graft.Model(Layer(), x, axes={"y": {0: "n"}})
    with pytest.raises(graft.Error, match="do not fit Layer"):
        graft.Model(Layer(), {"y": x})

"""The drop-in for PyTorch's scaled_dot_product_attention."""

import pytest

torch = pytest.importorskip("torch")

from graft.torch import scaled_dot_product_attention  # noqa: E402

THEIRS = torch.nn.functional.scaled_dot_product_attention
# The query's shape, the keys', the mask's, and further arguments.
CALLS = {
    "plain": ((2, 4, 9, 16), (2, 4, 13, 16), None, {"scale": 0.4}),
    "fewer queries": ((2, 4, 5, 16), (2, 4, 13, 16), None, {"is_causal": True}),
    "more queries": ((1, 2, 13, 16), (1, 2, 5, 16), None, {"is_causal": True}),
    "grouped": ((2, 6, 9, 16), (2, 2, 9, 16), (2, 1, 1, 9), {"enable_gqa": True}),
    "no batch": ((9, 16), (13, 16), (9, 13), {}),
    "one axis": ((3, 9, 16), (3, 13, 16), (3, 9, 13), {}),
    "shared keys": ((2, 3, 2, 9, 16), (3, 1, 13, 16), (2, 1, 2, 9, 13), {}),
}


@pytest.fixture
def kernels_only(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("the call went to PyTorch")

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", refuse)


def with_gradients(attend, tensors, mask, options, dtype):
    tensors = [x.detach().to(dtype).requires_grad_() for x in tensors]
    if mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    output = attend(*tensors, mask, **options)
    return [
        x.double() for x in (output, *torch.autograd.grad(output.sin().sum(), tensors))
    ]


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_answers_and_gradients_are_pytorchs(device, kernels_only, name, additive):
    query, key, mask, options = CALLS[name]
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device=device) for shape in (query, key, key)]
    if mask is not None:
        mask = torch.rand(mask, device=device) > 0.4
        mask.view(-1, mask.size(-1))[0] = False
        if additive:
            mask = torch.randn(mask.shape, device=device).masked_fill(~mask, -torch.inf)
    torch.testing.assert_close(
        with_gradients(
            scaled_dot_product_attention, tensors, mask, options, torch.float32
        ),
        with_gradients(THEIRS, tensors, mask, options, torch.float64),
        rtol=1e-4,
        atol=1e-4,
    )


def test_what_no_kernel_takes_goes_to_pytorch():
    q = torch.randn(1, 2, 5, 8)
    bias = torch.randn(5, 5, requires_grad=True)
    scaled_dot_product_attention(q, q, q, bias).sin().sum().backward()
    assert bias.grad.abs().sum() > 0
    assert scaled_dot_product_attention(q, q, q, dropout_p=1.0).abs().sum() == 0
    assert scaled_dot_product_attention(*[q.double()] * 3).dtype == torch.float64
    with pytest.raises(RuntimeError):
        scaled_dot_product_attention(q, q[..., :4], q)


def test_it_compiles_as_one_graph_under_autocast(kernels_only):
    q = torch.randn(2, 2, 7, 16)
    mask = torch.randn(7, 7)
    compiled = torch.compile(
        scaled_dot_product_attention, backend="eager", fullgraph=True
    )
    with torch.autocast("cpu", torch.bfloat16):
        got, want = compiled(q, q, q, mask), THEIRS(q, q, q, mask)
    torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)

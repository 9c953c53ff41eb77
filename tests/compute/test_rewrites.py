import itertools

import pytest
import torch

from distrl.compute.cpu import rewrites


def test_tanh_is_right_to_float32_precision():
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([0, 1e-20, 1e30, -torch.inf, torch.nan])])
    torch.testing.assert_close(rewrites.tanh(x), x.tanh(), rtol=1e-6, atol=0, equal_nan=True)


def test_the_sigmoid_in_place_is_torchs():
    x = torch.linspace(-30, 30, 10_001)
    changed = x.clone()
    assert rewrites.sigmoid_in_place(changed) is changed
    torch.testing.assert_close(changed, x.sigmoid(), rtol=0, atol=3e-7)


@pytest.mark.parametrize(
    ("rows", "terms", "columns"), list(itertools.product([1, 20], [1, 6, 20], [1, 6, 20]))
)
@pytest.mark.parametrize("is_amd", [False, True])
def test_products_equal_torchs_in_either_layout(rows, terms, columns, is_amd, monkeypatch):
    monkeypatch.setattr(rewrites, "is_amd", lambda: is_amd)
    torch.manual_seed(0)
    bias = torch.randn(columns)
    for a in (torch.randn(rows, terms), torch.randn(terms, rows).t()):
        for b in (torch.randn(terms, columns), torch.randn(columns, terms).t()):
            assert rewrites.mm(a, b).is_contiguous()
            torch.testing.assert_close(
                rewrites.addmm(bias, a, b, 2, 3), torch.addmm(bias, a, b, beta=2, alpha=3)
            )

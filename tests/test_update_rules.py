import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gcnn_lm.training.update_rules import Muon, RowAdagrad


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_moves_each_matrix_as_torchs_does(shape):
    ours = [torch.zeros(shape, requires_grad=True) for _ in range(2)]
    theirs = [torch.zeros(shape, requires_grad=True) for _ in range(2)]
    rules = (
        Muon([{"params": ours, "lr": 0.1, "weight_decay": 2}], momentum=0.8),
        torch.optim.Muon(theirs, lr=0.1, weight_decay=2, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        for scale, our, their in zip([1, 1000], ours, theirs, strict=True):
            our.grad = their.grad = scale * torch.randn(shape)
        for rule in rules:
            rule.step()
    for our, their in zip(ours, theirs, strict=True):
        assert (our - their).norm() < 0.05 * their.norm()  # torch's runs in bf16


@given(
    steps=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=8), min_size=1, max_size=4), sparse=st.booleans()
)
def test_row_adagrad_follows_its_formula_with_either_kind_of_gradient(steps, sparse):
    table = torch.zeros(7, 3, dtype=torch.float64, requires_grad=True)
    rule, expected, squares = RowAdagrad([{"params": [table], "lr": 0.3}]), torch.zeros_like(table), [0.0] * 7
    for rows in steps:
        signals = torch.randn(len(rows), 3, dtype=torch.float64)
        table.grad = None
        torch.nn.functional.embedding(torch.tensor(rows), table, sparse=sparse).backward(signals)
        rule.step()
        for row in set(rows):
            gradient = signals[torch.tensor(rows) == row].sum(0)
            squares[row] += gradient.square().mean()
            expected[row] -= 0.3 * gradient / squares[row].sqrt()
    assert_close(table.detach(), expected)

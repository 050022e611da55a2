"""Whatever parameters an ordinary torch module has, it trains as it would with `torch.optim`."""

from copy import deepcopy

import pytest
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

from a2c import UsageError
from a2c.optim.optimizers import Adam, FlatParameters, RmsProp
from a2c.optim.soap import Soap
from tests.parts import step_at

OURS = {
    "rmsprop": lambda flat: RmsProp(flat, 0.99, 1e-5, like_tf=False),
    "rmsprop-tf": lambda flat: RmsProp(flat, 0.99, 1e-5, like_tf=True),
    "adam": lambda flat: Adam(flat, 1e-5),
    "soap": lambda flat: Soap(flat, 1e-5),
}
THEIRS = {"rmsprop": torch.optim.RMSprop, "rmsprop-tf": RMSpropTFLike, "adam": torch.optim.Adam}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.transposed = nn.Parameter(torch.randn(4, 3).T)
        self.strided = nn.Parameter(torch.randn(3, 8)[:, ::2])
        self.channels_last = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.five_dimensions = nn.Parameter(torch.randn(2, 3, 1, 2, 2))
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.first, self.tied = nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.never_used, self.sometimes_used = nn.Linear(3, 3), nn.Linear(3, 3)
        self.double()

    def forward(self, step):
        images = torch.randn(4, 2, 2, 2, generator=torch.Generator().manual_seed(step)).double()
        hidden = self.tied(self.frozen(self.first(self.channels_last(images).flatten(1))).tanh())
        if step % 3 == 1:
            hidden = self.sometimes_used(hidden)
        hidden = (hidden @ (self.transposed * self.strided)).sin() * self.scalar + self.empty.sum()
        return (hidden[:, :2] * self.five_dimensions.flatten(1).cos().sum(1)).square().mean()


def start(name):
    """Every parameter is given twice, as when an objective holds a part of the model."""
    model = Awkward()
    named = [*model.named_parameters(), *model.named_parameters("objectives")]
    return model, OURS[name](FlatParameters(named))


def take_steps(model, optimizer, steps):
    for step in steps:
        optimizer.parameters.backward(model(step))
        optimizer.parameters.clip_grad_norm(0.5)
        step_at(optimizer, 0.01)


@pytest.mark.parametrize("with_private_ops", [True, False])
@pytest.mark.parametrize("name", THEIRS)
def test_steps_equal_those_of_torch(name, with_private_ops, monkeypatch):
    if not with_private_ops:
        monkeypatch.setattr("a2c.runtime.cpu.fused_adam", None)
    (model, ours), expected = start(name), Awkward()
    theirs = THEIRS[name](expected.parameters(), lr=0.01, eps=1e-5)
    for step in range(12):
        for each in (model, expected):
            each.first.requires_grad_(not 4 <= step < 7)
        take_steps(model, ours, [step])
        theirs.zero_grad()
        expected(step).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        theirs.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_soap_moves_each_parameter_as_if_it_were_alone_and_a_matrix():
    model, soap = start("soap")
    flat = soap.parameters
    weights, grads = flat.matrices(flat.values), flat.matrices(flat.grads)
    alone = {
        name: OURS["soap"](FlatParameters([(name, nn.Parameter(matrix.clone()))]))
        for name, matrix in weights.items()
    }
    for step in range(25):
        take_steps(model, soap, [step])
        for name in alone.keys() - flat.unused:
            alone[name].parameters.grads.copy_(grads[name].flatten())
            step_at(alone[name], 0.01)
    for name, matrix in weights.items():
        torch.testing.assert_close(matrix.flatten(), alone[name].parameters.values)
    first, last = Awkward().state_dict(), model.state_dict()
    still = {name.split(".")[0] for name in first if torch.equal(first[name], last[name])}
    assert still == {"empty", "frozen", "never_used"}


@pytest.mark.parametrize("name", OURS)
def test_a_resume_is_exact(name):
    (model, optimizer), (resumed, its_optimizer) = start(name), start(name)
    take_steps(model, optimizer, range(5))
    resumed.load_state_dict(model.state_dict())
    its_optimizer.load_state_dict(deepcopy(optimizer.state_dict()))
    take_steps(model, optimizer, range(5, 9))
    take_steps(resumed, its_optimizer, range(5, 9))
    assert torch.equal(optimizer.parameters.values, its_optimizer.parameters.values)


@pytest.mark.parametrize("name", OURS)
def test_parameters_are_aligned_off_the_cpu_and_the_state_moves_either_way(name, monkeypatch):
    model, packed = start(name)
    take_steps(model, packed, range(3))
    with monkeypatch.context() as off_the_cpu:
        off_the_cpu.setattr(torch.Tensor, "is_cpu", False)
        moved, padded = start(name)
        moved.load_state_dict(model.state_dict())
        padded.load_state_dict(deepcopy(packed.state_dict()))
        take_steps(moved, padded, range(3, 6))
    take_steps(model, packed, range(3, 6))
    assert all(each.data_ptr() % 16 == 0 for each in padded.parameters.by_name.values())
    assert any(each.data_ptr() % 16 for each in packed.parameters.by_name.values())
    torch.testing.assert_close(moved.state_dict(), model.state_dict())
    torch.testing.assert_close(padded.state_dict(), packed.state_dict())


@pytest.mark.parametrize(
    ("make_odd", "message"),
    [
        (lambda other: nn.Linear(2, 2).half(), "1.weight must be torch.float32"),
        (lambda other: nn.Linear(2, 2).double(), "1.weight must be torch.float32"),
        (lambda other: nn.ParameterList([other.weight.detach().T]), "1.0 must .* share no memory"),
    ],
)
def test_a_parameter_that_cannot_be_trained_is_refused_by_name(make_odd, message):
    layer = nn.Linear(2, 2)
    with pytest.raises(UsageError, match=message):
        FlatParameters(nn.Sequential(layer, make_odd(layer)).named_parameters())


def test_sparse_gradients_and_replaced_data_still_train():
    table = nn.Embedding(3, 2, sparse=True)
    optimizer = OURS["adam"](FlatParameters(table.named_parameters()))
    table.weight.data = torch.ones(3, 2)
    optimizer.parameters.backward(table(torch.tensor([1])).sum())
    step_at(optimizer, 0.25)
    assert table.weight[:, 0].tolist() == pytest.approx([1, 0.75, 1], abs=1e-4)


def test_unfreezing_a_parameter_that_was_left_out_warns_once(capsys):
    model, optimizer = start("adam")
    model.frozen.bias.requires_grad_(True)
    take_steps(model, optimizer, range(3))
    assert capsys.readouterr().err.count("frozen.bias will not be trained") == 1

import copy

import pytest
import torch

import unilab
from support import assert_same_training, checkpoint, tiny_run
from unilab.learning.adam import Adam
from unilab.learning.soap import MAX_WIDTH, Soap

SOAP = {"optimizer": "soap"}


def descend(optimizer, loss):
    optimizer._take(torch.autograd.grad(loss, optimizer.parameters))
    with torch.no_grad():
        optimizer._step(lambda gradients: None)


@pytest.mark.parametrize("width", [5, MAX_WIDTH + 1])
def test_until_its_bases_turn_it_is_torchs_adam(width):
    torch.manual_seed(0)
    ours, inputs = torch.nn.Linear(width, 3), torch.randn(20, width)
    theirs = copy.deepcopy(ours)
    soap, adam = Soap({"actor": ours}, 1e-4), torch.optim.Adam(theirs.parameters(), 1e-4, (0.9, 0.99))
    for step in range(6):  # shrinking gradients, for which Adam's steps stay below its rate
        descend(soap, ours(inputs).sum() * 0.5**step)
        adam.zero_grad()
        (theirs(inputs).sum() * 0.5**step).backward()
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)


def test_it_nears_the_least_squares_solution_on_correlated_inputs_where_adam_stalls():
    torch.manual_seed(0)
    mixing = torch.logspace(0, -2, 12)[:, None] * torch.linalg.qr(torch.randn(12, 12)).Q
    solution, errors = torch.randn(4, 12), {}
    for kind in (Adam, Soap):
        layer = torch.nn.Linear(12, 4, bias=False)
        optimizer = kind({"actor": layer}, 0.03)
        for _ in range(80):
            for inputs in torch.randn(10, 32, 12) @ mixing:
                descend(optimizer, (layer(inputs) - inputs @ solution.T).square().mean())
            optimizer._after_iteration()
        errors[kind] = float((layer.weight.detach() - solution).norm() / solution.norm())
    assert errors[Soap] < errors[Adam] / 3, errors


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_the_critic_can_have_a_rate_of_its_own(optimizer):
    """The first step of either moves a weight by its rate."""
    rates = {"learning_rate": 1e-3, "critic_learning_rate": 0.02, "desired_kl": None}
    run = tiny_run(algo={"optimizer": optimizer, "epochs": 1, "minibatches": 1, **rates}, iterations=1)
    for role, rate in {"actor": 1e-3, "critic": 0.02}.items():
        before, after = (
            checkpoint(run.dir, i)["learner"][f"{role}_state_dict"]["network.mlp.0.weight"] for i in (0, 1)
        )
        assert (after - before).abs().max() == pytest.approx(rate, rel=1e-3)


@pytest.mark.parametrize(("desired_kl", "factor"), [(1e-12, 0.7), (10, 1.2)])
def test_the_rate_adapts_once_in_an_iteration(desired_kl, factor):
    run = tiny_run(algo=SOAP | {"learning_rate": 3e-3, "desired_kl": desired_kl})
    assert checkpoint(run.dir, 2)["learner"]["optimizer_state_dict"]["learning_rate"] == pytest.approx(3e-3 * factor**2)


def test_a_resume_is_exact_and_keeps_the_optimizer():
    whole, part = (tiny_run(algo=SOAP, iterations=n, run_dir=f"run{n}") for n in (4, 2))
    with pytest.raises(unilab.ConfigError, match=r"algo\.optimizer=soap, which a resume cannot change to adam"):
        unilab.train(resume=part.dir, algo={"optimizer": "adam"}, iterations=4)
    unilab.train(resume=part.dir, iterations=4)
    assert_same_training(checkpoint(part.dir, 4), checkpoint(whole.dir, 4))


def test_a_fixed_rate_for_no_network_is_refused():
    with pytest.raises(unilab.ConfigError, match="Did you mean 'critic'"):
        Soap({"critic": torch.nn.Linear(2, 2)}, fixed_rates={"critc": 0.1})

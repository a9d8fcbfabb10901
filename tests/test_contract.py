import numpy as np
import pytest
import torch

import mftorch
from mftorch import check_learner
from mftorch.learners.catalogue import LEARNERS, built_in

pytestmark = pytest.mark.usefixtures("quick_tuning")


def small(kind):
    """Options that make a fit quick."""
    if issubclass(kind, mftorch.MCRL):
        return {"discrete": True} | ({"low_returns": 2} if kind is mftorch.MFMCRL else {})
    if issubclass(kind, mftorch.PaperFQI):
        return {"q": mftorch.Trees(trees=5, min_leaf=2), "iterations": 4}
    return {"q": mftorch.Auto(steps=10, width=8), "iterations": 12} | {
        name: value for name, value in (("low_steps", 500), ("fill", 0)) if hasattr(kind.Settings, name)
    }


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_keeps_the_contract(name):
    kind = built_in(LEARNERS, name)
    check_learner(kind, **small(kind))


@pytest.mark.parametrize("kind", [mftorch.FQI, mftorch.IWFQI, mftorch.MC, mftorch.MFMC])
def test_the_contract_holds_among_discrete_states(kind):
    check_learner(kind, discrete=True, **small(kind))


def test_the_contract_holds_with_continuous_actions(quick_critics):
    check_learner(mftorch.MFMC, continuous=True, **small(mftorch.MFMC) | {"low_steps": 300})


class Forgetful(mftorch.FQI):
    fits = 0

    def update(self, rng):
        self.fits += 1
        return super().update(rng)

    def targets(self, rewards, discounts, next_values):
        return super().targets(rewards - self.fits / 100, discounts, next_values)


class Unseeded(mftorch.FQI):
    def update(self, rng):
        return super().update(np.random.default_rng())


class Global(mftorch.FQI):
    def explore(self, values):
        return (values + torch.rand(values.shape)).softmax(1)


class Lawless(mftorch.FQI):
    def explore(self, values):
        return torch.ones_like(values) / values.shape[1]


class Contrary(mftorch.FQI):
    def targets(self, rewards, discounts, next_values):
        return -4 - rewards


class Spendthrift(mftorch.FQI):
    def update(self, rng):
        self.task.high.env.step(1)
        return super().update(rng)


class Nosy(mftorch.FQI):
    def update(self, rng):
        return super().update(rng if type(self).targets is Nosy.targets else rng.spawn(1)[0])


class Squaring(mftorch.Auto):
    @property
    def own_loss(self):
        return super().own_loss and None


@pytest.mark.parametrize(
    ("kind", "promise"),
    [
        (Forgetful, "state_dict"),
        (Unseeded, "same seed"),
        (Nosy, "only call their parents"),
        (Global, "not a global one"),
        (Lawless, "illegal action"),
        (Contrary, "solve a corridor"),
        (Spendthrift, "exactly the high-fidelity steps"),
    ],
)
def test_a_broken_promise_is_named(kind, promise):
    with pytest.raises(AssertionError, match=promise):
        check_learner(kind, **small(kind))


def test_a_last_layer_that_ignores_the_loss_is_named():
    with pytest.raises(AssertionError, match="loss decide the fit"):
        check_learner(mftorch.FQI, **small(mftorch.FQI) | {"q": Squaring(steps=10, width=8)})

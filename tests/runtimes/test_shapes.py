"""What a method hands to a silo has its shape checked, whatever the learner."""

import pytest
import torch

from fedbench.columns import Column
from fedbench.core import Budget, Teacher
from fedbench.learners.linear import Linear
from fedbench.learners.mlp import Mlp
from fedbench.learners.rows import TableRows
from fedbench.runtimes.link import Setup, surveyed
from fedbench.runtimes.site import Site, SiteSilo
from fedbench.strategies.fedavg import FedAvg
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random

ROWS, RANDOM = 40, Random(torch.tensor(0), (1,))
LEARNERS = {"logistic": Linear(3), "mlp": Mlp(tuple(map(Column, "abc")), penalty=1.0)}
MISSHAPEN = {
    "a scalar": lambda right: right.sum(),
    "a float": lambda right: 0.5,
    "nothing": lambda right: None,
    "one value": lambda right: right[:1],
    "too few": lambda right: right[1:],
    "too many": lambda right: torch.cat([right, right]),
    "a column": lambda right: right[:, None],
    "a row": lambda right: right[None],
    "a list": lambda right: right.tolist(),
    "an array": lambda right: right.numpy(),
}
misshapen = pytest.mark.parametrize("spoil", MISSHAPEN.values(), ids=MISSHAPEN)


def silo_of(learner, rows=None, private=None, **budget):
    table = RANDOM.normal(ROWS, 3)
    rows = rows or TableRows(table, torch.arange(ROWS, dtype=torch.int32), (table[:, 0] > 0).byte())
    site = Site("a", rows, private or FedAvg(), learner, Budget(rounds=2, steps=2, rate=0.1, **budget), RANDOM)
    survey = surveyed(learner, site.strategy, lambda *earlier: learner.survey(rows, *earlier))
    silo = SiteSilo(site, Setup(len(rows), survey), private)
    return silo, silo.model.initial_weights(RANDOM)


@misshapen
@pytest.mark.parametrize("learner", LEARNERS)
def test_adjust_must_return_the_gradients_shape(learner, spoil):
    silo, weights = silo_of(LEARNERS[learner])
    with pytest.raises(FedbenchError, match=rf"adjust must return .* shape, \({len(weights)},\), not"):
        silo.train(weights, lambda current, gradient: spoil(gradient))


def test_so_it_must_with_epsilon():
    pytest.importorskip("opacus")
    silo, weights = silo_of(LEARNERS["logistic"], private=FedAvg(epsilon=3))
    with pytest.raises(FedbenchError, match=r"adjust must return .* not shape \(\)"):
        silo.train(weights, lambda current, gradient: gradient.mean())


def test_so_it_must_for_a_segmentation_network():
    pytest.importorskip("nnunetv2")
    from tests.imaging.shrinking import shrunk, training_rows

    benchmark = shrunk(30)
    silo, weights = silo_of(benchmark.learner_for(), training_rows(benchmark, "RUMC"))
    with pytest.raises(FedbenchError, match=r"adjust must return .* not float"):
        silo.train(weights, lambda current, gradient: 0.0)


@pytest.mark.parametrize("learner", LEARNERS)
def test_an_adjust_of_the_right_shape_is_followed(learner):
    silo, weights = silo_of(LEARNERS[learner])
    assert torch.equal(silo.train(weights, lambda current, gradient: 0 * gradient), weights)


@misshapen
@pytest.mark.parametrize("learner", LEARNERS)
def test_weights_must_have_the_models_shape(learner, spoil):
    silo, weights = silo_of(LEARNERS[learner])
    takers = [silo.train, silo.loss, silo.alone().train]
    if learner == "logistic":
        takers += [silo.derivatives, lambda mean: silo.solve(mean, torch.eye(len(weights)))]
    for take in takers:
        with pytest.raises(FedbenchError, match="shape"):
            take(spoil(weights))


@pytest.mark.parametrize("precision", [None, 2.0, torch.tensor(2.0), torch.ones(4), torch.eye(3)], ids=str)
def test_a_priors_precision_must_be_a_matrix(precision):
    silo, weights = silo_of(LEARNERS["logistic"])
    with pytest.raises(FedbenchError, match=r"precision of shape \(4, 4\)"):
        silo.solve(weights, precision)


@misshapen
@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_teacher_needs_one_logit_for_each_row(spoil, batch_size):
    silo, weights = silo_of(LEARNERS["mlp"], batch_size=batch_size)
    with pytest.raises(FedbenchError, match=rf"one logit for each row .* \({ROWS},\)"):
        silo.alone().train(weights, teacher=Teacher(spoil(torch.zeros(ROWS)), torch.tensor(1.0), ("a",)))


def test_a_teacher_of_some_rows_has_their_logits_and_one_weight():
    silo, weights = silo_of(LEARNERS["mlp"])
    some, logits = silo.rows.take(torch.arange(10, 30)), RANDOM.normal(ROWS)
    with pytest.raises(FedbenchError, match=r"\(20,\), not shape \(40,\)"):
        silo.alone().train(weights, some, Teacher(logits, torch.tensor(1.0), ("a",)))
    with pytest.raises(FedbenchError, match="weight must be one number"):
        silo.alone().train(weights, some, Teacher(logits[10:30], torch.ones(20, 1), ("a",)))
    taught = silo.alone().train(weights, some, Teacher(logits[10:30], torch.tensor(1.0), ("a",)))
    assert not torch.equal(taught, silo.alone().train(weights, some))

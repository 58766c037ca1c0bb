"""A hospital's half of a federation, which is the same on every runtime."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from fedbench.channels import MASKED, channel_of
from fedbench.core import (
    Adjust,
    Budget,
    ConvexModel,
    GradientStrategy,
    Learner,
    Loss,
    Model,
    Predictor,
    Rows,
    Strategy,
    Teacher,
    Training,
    privacy_of,
)
from fedbench.learners.rows import TableRows
from fedbench.runtimes import masking, shapes
from fedbench.runtimes.link import (
    FINISH,
    KEYS,
    SURVEY,
    VALIDATE,
    Reply,
    Request,
    Setup,
    initial_weights,
    is_methods,
    part_of,
    surveyed,
)
from fedbench.runtimes.privacy import noise_for
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random


@dataclass
class Memory:
    """All that a site carries from one request to the next. A runtime that saves it can restart the site."""

    state: dict[str, Tensor] = field(default_factory=dict)
    model: dict[str, Tensor] = field(default_factory=dict)
    rounds: int = 0
    trainings: int = 0

    def copy(self) -> "Memory":
        return replace(self, state=_copies(self.state), model=_copies(self.model))

    def saveable(self) -> "Memory":
        if strays := [key for key, value in self.state.items() if not isinstance(value, Tensor)]:
            raise FedbenchError(f"silo.state may hold only tensors, so that it can be saved. Not tensors: {strays}.")
        return self


@dataclass
class Site:
    """One member of one federation."""

    name: str
    rows: Rows
    strategy: Strategy
    learner: Learner
    budget: Budget
    random: Random
    memory: Memory = field(default_factory=Memory)
    unmasked: Reply | None = field(default=None, repr=False)
    """The last masked reply as it was before, for the site's own log."""

    def handle(self, request: Request) -> Reply:
        if request.step == KEYS:
            return masking.begin(self.memory.model)
        if is_methods(request.step) and (home := self._settled()):
            request = replace(request, tensors=tuple(tensor.to(home) for tensor in request.tensors))
        reply = self._step(request)
        if self.budget.channel == MASKED:
            self.unmasked = reply
            return masking.send(reply, request, self.name, len(self.rows), self.memory.model, self.random.repeat)
        channel = channel_of(self.budget.channel) if is_methods(request.step) else None
        return channel.send(reply, request.tensors, self.memory.model, request.step) if channel else reply

    def _settled(self) -> torch.device | None:
        """Brings its memory, which may have come from disk, to the learner's device."""
        if home := self.learner.home:
            for kept in (self.memory.state, self.memory.model):
                kept.update({key: value.to(home) for key, value in kept.items() if isinstance(value, Tensor)})
        return home

    def _step(self, request: Request) -> Reply:
        if request.step == SURVEY:
            return self.learner.survey(self.rows, *request.tensors)
        silo = SiteSilo(self, request.setup, privacy_of(self.strategy), request.round)
        # Copies give a step what it would get over a network: it can change neither the server's tensors nor replies.
        reply = getattr(self.strategy, request.step)(silo, *map(_copy, request.tensors))
        self.memory.rounds += 1
        if isinstance(reply, Tensor):
            return _copy(reply)
        if isinstance(reply, tuple) and all(isinstance(part, Tensor) for part in reply):
            return tuple(map(_copy, reply))
        raise FedbenchError(
            f"{request.step} at silo {self.name!r} returned {type(reply).__name__}. "
            "A step must return a tensor, or a tuple of tensors."
        )

    def personalized(self, setup: Setup, weights: Tensor) -> Tensor | Predictor:
        """Return this member's own model. It stays here, so it needs no noise."""
        silo = SiteSilo(self, setup, None, self.budget.rounds if self.budget.participation < 1 else None)
        personal = self.strategy.personalize(silo, _copy(weights).to(self._settled()))
        if isinstance(personal, Tensor) or callable(personal):
            return personal
        raise FedbenchError(f"personalize must return weights or a function of rows, not {type(personal).__name__}.")

    def predictor(self, setup: Setup, weights: Tensor) -> Predictor:
        if isinstance(personal := self.personalized(setup, weights), Tensor):
            return global_predictor(self.strategy, setup.model(self.learner, self.strategy), personal)
        return personal

    def scored_model(self, request: Request, member: bool = True) -> Predictor:
        """What this silo scores in one of the `SCORING` steps. One that is no `member` gets the global model."""
        setup, (weights,) = request.setup, request.tensors
        if not member or request.step == VALIDATE:
            return global_predictor(self.strategy, setup.model(self.learner, self.strategy), weights)
        if request.step == FINISH:
            return self.predictor(setup, weights)
        so_far = replace(self.budget, rounds=request.round or self.budget.rounds)
        return replace(self, budget=so_far, memory=self.memory.copy()).predictor(setup, weights)

    def own_survey(self, rows: Rows) -> Tensor | None:
        """Return the survey of a federation of this site alone."""
        return surveyed(self.learner, self.strategy, lambda *earlier: self.learner.survey(rows, *earlier))

    def count_training(self) -> None:
        self.memory.trainings += 1
        require_an_end(self.memory.trainings, self.budget, f"trained at silo {self.name!r}")

    def noised(self, private: GradientStrategy, weights: Tensor, training: Training) -> Training:
        """A simulation's DP-SGD: the noise follows from the seed, and this one federation spends all of epsilon."""
        noise = noise_for(private, sample_rate(self.budget, len(self.rows)), self.budget.rounds * training.steps)
        return replace(training, noise=noise)


def require_an_end(count: int, budget: Budget, did: str) -> None:
    """Going over the budget keeps a method off the boards. Going this far over it is taken for an endless loop."""
    if count > 1000 + 50 * budget.rounds:
        raise FedbenchError(
            f"The method has {did} {count:,} times, where the budget has {budget.rounds} rounds, so it was stopped. "
            "Loop over range(fed.rounds), or allow more with --set rounds=N."
        )


def _require(learner: Learner, need: str, lack: str) -> None:
    if need not in learner.offers:
        raise FedbenchError(f'This model {lack}. Declare needs = frozenset({{"{need}"}}) in the strategy.')


def _optimizer_of(budget: Budget) -> str | None:
    """Return the optimizer to ask a model for. Its own may know no weight decay."""
    return budget.optimizer or ("adam" if budget.weight_decay else None)


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: _copy(value) if isinstance(value, Tensor) else copy.deepcopy(value) for key, value in tensors.items()}


def _copy(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def global_predictor(strategy: Strategy, model: Model, weights: Tensor) -> Predictor:
    return lambda rows: strategy.predict(model, weights, rows)


def sample_rate(budget: Budget, size: int) -> float:
    return min(budget.batch_size or size, size) / size


def steps_of(budget: Budget, size: int) -> int:
    return budget.epochs * math.ceil(size / (budget.batch_size or size)) if budget.epochs else budget.steps


class SiteSilo:
    """Implements `Silo` for one request."""

    def __init__(self, site: Site, setup: Setup, private: GradientStrategy | None, round: int | None = None) -> None:
        self.name, self.size, self.budget, self.state = site.name, len(site.rows), site.budget, site.memory.state
        self.model, self.offers = setup.model(site.learner, site.strategy), site.learner.offers
        self.random = site.random.about("silo", site.name, site.memory.rounds)
        self.steps = steps_of(self.budget, self.size)
        self._site, self._private = site, private
        self._skipped = max((round or 0) - site.memory.rounds, 0)

    @property
    def rows(self) -> Rows:
        if self._private:
            raise FedbenchError("With epsilon set, a step may learn from patients only through silo.train.")
        return self._site.rows.alone() if isinstance(self._site.rows, TableRows) else self._site.rows

    @property
    def _readable(self) -> Rows:
        """The rows for the model's own use, in the shared table."""
        return self.rows if self._private else self._site.rows

    @property
    def initial_weights(self) -> Tensor:
        return initial_weights(self.model, self._site.random)

    def part(self, *names: str) -> Tensor:
        return part_of(self._site.learner, self.model, names)

    def train(
        self,
        weights: Tensor,
        adjust: Adjust | None = None,
        *,
        loss: Loss | None = None,
        optimizer: str | None = None,
        name: str = "",
        rows: Rows | None = None,
    ) -> Tensor:
        site, memory, optimizer = self._site, self._site.memory, optimizer or _optimizer_of(self.budget)
        shapes.flat(weights, "silo.train")
        if loss or optimizer:
            _require(site.learner, "network", "takes no loss and no optimizer")
        prefix = f"<{name}> "
        named = {key.removeprefix(prefix): kept for key, kept in memory.model.items() if key.startswith(prefix)}
        round, pace = (
            memory.rounds + self._skipped,
            site.strategy.pace if isinstance(site.strategy, GradientStrategy) else 1.0,
        )
        training = Training(
            steps=self.steps,
            batch_size=self.budget.batch_size,
            rate=self.budget.rate_in(round) * pace,
            round=round,
            rounds=self.budget.rounds,
            random=self.random.about("training", memory.trainings),
            memory=named if name else memory.model,
            adjust=None if adjust is None else shapes.checked_adjust(adjust),
            skipped=self._skipped,
            loss=loss,
            optimizer=optimizer,
            weight_decay=self.budget.weight_decay,
        )
        if self._private:
            if memory.trainings >= (rounds := self.budget.rounds):
                raise FedbenchError(f"With epsilon set, a silo may train {rounds} times: once for each round.")
            training = site.noised(self._private, weights, training)
        site.count_training()
        trained = self.model.train(weights, site.rows if rows is None else rows, training)
        memory.model.update({prefix + key: kept for key, kept in named.items()})
        return trained

    def loss(self, weights: Tensor) -> Tensor:
        return self.model.loss(shapes.flat(weights, "silo.loss"), self._readable)

    def derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._convex().derivatives(shapes.flat(weights, "silo.derivatives"), self._readable)

    def solve(self, mean: Tensor | None = None, precision: Tensor | None = None) -> Tensor:
        shapes.check_prior(mean, precision)
        return self._convex().solve(self._readable, mean, precision)

    def alone(self) -> "SiteAlone":
        return SiteAlone(self._site, self._readable)

    def _convex(self) -> ConvexModel:
        _require(self._site.learner, "convex", "has no exact fit")
        return cast(ConvexModel, self.model)


class SiteAlone:
    """Implements `Alone`. Its keys are those of a federation of this site only, and its rounds count as the site's."""

    def __init__(self, site: Site, rows: Rows) -> None:
        self.survey = site.own_survey(rows)
        self.model = site.learner.model(site.strategy, self.survey, len(rows))
        self.initial_weights = initial_weights(self.model, site.random)
        self._site, self._rows, self._memory = site, rows, Memory()

    def train(self, weights: Tensor, rows: Rows | None = None, teacher: Teacher | None = None) -> Tensor:
        site, budget, round = self._site, self._site.budget, self._memory.rounds
        rows = self._rows if rows is None else rows
        shapes.flat(weights, "The train of silo.alone()")
        if teacher is not None:
            _require(site.learner, "embedding", "takes no teacher")
            shapes.check_teacher(teacher, len(rows))
        training = Training(
            steps=steps_of(budget, len(self._rows)),
            batch_size=budget.batch_size,
            rate=budget.rate_in(round),
            round=round,
            rounds=budget.rounds,
            random=site.random.about("silo", site.name, round, "training", round),
            memory=self._memory.model,
            teacher=teacher,
            optimizer=_optimizer_of(budget),
            weight_decay=budget.weight_decay,
        )
        self._memory.rounds += 1
        site.count_training()
        return self.model.train(weights, rows, training)

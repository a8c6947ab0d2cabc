"""Make a training run independent of the number of processes."""

from samerun.invariant.context import at
from samerun.invariant.loader import Loader
from samerun.invariant.noise import Dropout, attention, dropout, rand, randint, randn
from samerun.invariant.recipe import Plan, plan
from samerun.invariant.replicas import mean
from samerun.invariant.step import Step
from samerun.invariant.streams import seed

__all__ = [
    "Dropout",
    "Loader",
    "Plan",
    "Step",
    "at",
    "attention",
    "dropout",
    "mean",
    "plan",
    "rand",
    "randint",
    "randn",
    "seed",
]

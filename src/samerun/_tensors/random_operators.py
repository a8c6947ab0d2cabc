"""The one table of the functions that draw random numbers, in torch, numpy and `random`."""

from typing import Literal, NamedTuple

Kind = Literal["dropout", "noise", "choice", "permutation"]


class Family(NamedTuple):
    kind: Kind
    # Where the functions are wrapped. The others have no keyed form, or draw through one that is wrapped.
    owner: str | None
    names: str
    # It draws for the activation that it is given, and not for a size.
    is_layer: bool = False


_PLAIN_DROPOUT = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_RECURRENT = "lstm gru rnn_tanh rnn_relu"
_TORCH = (
    Family("dropout", "torch.nn.functional:", f"{_PLAIN_DROPOUT} scaled_dot_product_attention", is_layer=True),
    Family("dropout", "torch._VF:", _RECURRENT, is_layer=True),
    Family(
        "dropout",
        None,
        "dropout_ alpha_dropout_ feature_dropout feature_dropout_ feature_alpha_dropout_ native_dropout "
        "multi_head_attention_forward",
        is_layer=True,
    ),
    Family(
        "noise",
        "torch:",
        "rand randn rand_like randn_like normal bernoulli poisson multinomial binomial _standard_gamma "
        "_sample_dirichlet",
    ),
    Family(
        "noise",
        "torch:Tensor.",
        "uniform_ normal_ bernoulli_ bernoulli multinomial exponential_ cauchy_ log_normal_ geometric_",
    ),
    Family(
        "noise",
        None,
        "rrelu rrelu_ gumbel_softmax fractional_max_pool2d fractional_max_pool2d_with_indices fractional_max_pool3d "
        "fractional_max_pool3d_with_indices",
        is_layer=True,
    ),
    Family("noise", None, "kaiming_uniform_ pca_lowrank svd_lowrank"),
    Family("choice", "torch:", "randint randint_like"),
    Family("choice", "torch:Tensor.", "random_"),
    Family("permutation", "torch:", "randperm"),
)
_NUMPY: dict[Kind, str] = {
    "noise": "rand randn random random_sample uniform normal standard_normal beta binomial poisson exponential gamma "
    "laplace lognormal dirichlet multinomial multivariate_normal gumbel logistic geometric triangular",
    "choice": "randint integers choice",
    "permutation": "permutation permuted shuffle",
}
_PYTHON: dict[Kind, str] = {
    "noise": "random uniform gauss normalvariate betavariate expovariate gammavariate triangular",
    "choice": "randint randrange choice choices",
    "permutation": "shuffle sample",
}

# By target, as `intercept` takes it: the function's name and kind.
WRAPPED = {f.owner + name: (name, f.kind) for f in _TORCH if f.owner for name in f.names.split()}
NUMPY = {name: kind for kind, names in _NUMPY.items() for name in names.split()}
# Only numpy's newer generators have these two.
NUMPY_FUNCTIONS = tuple(name for name in NUMPY if name not in ("integers", "permuted"))
PYTHON = {name: kind for kind, names in _PYTHON.items() for name in names.split()}

# Names of torch's functions, as a function mode sees them: what they call in turn is hidden from it.
ALL = frozenset(name for family in _TORCH for name in family.names.split())
LAYERS = frozenset(name for family in _TORCH if family.is_layer for name in family.names.split())
PLAIN_DROPOUT = frozenset(_PLAIN_DROPOUT.split())
RECURRENT = frozenset(_RECURRENT.split())
NOISE = frozenset(name for name, kind in WRAPPED.values() if kind in ("noise", "choice"))
# They never read the values of the tensor that they are given.
OVERWRITING = frozenset(name for name in NOISE if name.endswith("_"))
SHAPED_LIKE = frozenset(name for name in NOISE if name.endswith("_like"))

"""Change one number, flag or call of a script. Every line keeps its number, and seeds are left alone."""

import ast
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

# Numbers outnumber all else in a script, so the kind is drawn first.
_KIND_WEIGHTS = {"number": 6, "flag": 1, "swap": 2, "removal": 2}
_SIBLINGS = (
    ("relu", "gelu", "silu", "elu", "softplus"),
    ("ReLU", "GELU", "SiLU", "ELU", "Mish", "Tanh", "LeakyReLU"),
    ("tanh", "sigmoid"),
    ("softmax", "log_softmax"),
    ("Adam", "AdamW", "NAdam", "RAdam"),
    ("RMSprop", "Adagrad"),
    ("LayerNorm", "RMSNorm"),
    ("AvgPool2d", "MaxPool2d"),
    ("Dropout", "AlphaDropout"),
    ("GRU", "LSTM", "RNN"),
    ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    ("clip_grad_norm_", "clip_grad_value_"),
    ("mean", "sum"),
    ("min", "max"),
    ("amin", "amax"),
    ("argmin", "argmax"),
    ("any", "all"),
    ("sin", "cos"),
    ("abs", "square"),
    ("sqrt", "exp", "log1p"),
    ("zeros", "ones"),
    ("rand", "randn"),
    ("rand_like", "randn_like"),
    ("xavier_uniform_", "xavier_normal_"),
    ("mul_", "div_"),
    ("add_", "sub_"),
    ("train", "eval"),
)
_SIBLINGS_OF = {name: [other for other in family if other != name] for family in _SIBLINGS for name in family}
_TAKE_A_SEED = {"default_rng", "Random", "RandomState", "set_epoch"}
# Without one of these there is no run, or no result, to compare.
_NEVER_REMOVED = {"__init__", "add_argument", "destroy_process_group", "init_process_group", "main", "save"}


@dataclass(frozen=True)
class Mutation:
    """`old` becomes `new` between two offsets into the source's UTF-8 bytes."""

    kind: str
    line: int
    start: int
    end: int
    old: str
    new: str

    def __str__(self) -> str:
        old = " ".join(self.old.split())
        return f"remove {old}" if self.kind == "removal" else f"{old} -> {self.new}"

    def applied(self, source: str) -> str:
        return self._replaced(source, self.new + "\n" * self.old.count("\n"))

    def guarded(self, source: str) -> str:
        """The source with a change that only several processes see. See `can_be_guarded`."""
        changed = "None" if self.kind == "removal" else self.new
        return self._replaced(source, f"({changed} if world > 1 else {self.old})")

    def can_be_guarded(self, source: str) -> bool:
        """Whether the script has set its global `world` above this line."""
        assignments = (node for node in ast.parse(source).body if isinstance(node, ast.Assign))
        above = (target for node in assignments if node.end_lineno < self.line for target in node.targets)
        return any(_last_name(node) == "world" for target in above for node in ast.walk(target))

    def _replaced(self, source: str, text: str) -> str:
        encoded = source.encode()
        return (encoded[: self.start] + text.encode() + encoded[self.end :]).decode()


def mutations(source: str, seed: int | str) -> Iterator[Mutation]:
    """One change for each place that has any, in an order that `seed` decides."""
    chance = random.Random(seed)
    encoded = source.encode()
    line_starts = [0, *itertools.accumulate(map(len, encoded.splitlines(keepends=True)))]
    by_kind: dict[str, list[Mutation]] = {}
    for kind, node, replacements in _places(ast.parse(source)):
        start = line_starts[node.lineno - 1] + node.col_offset
        end = line_starts[node.end_lineno - 1] + node.end_col_offset
        mutation = Mutation(kind, node.lineno, start, end, encoded[start:end].decode(), chance.choice(replacements))
        by_kind.setdefault(kind, []).append(mutation)
    while kinds := [kind for kind in _KIND_WEIGHTS if by_kind.get(kind)]:
        left = by_kind[chance.choices(kinds, [_KIND_WEIGHTS[kind] for kind in kinds])[0]]
        yield left.pop(chance.randrange(len(left)))


def _places(node: ast.AST) -> Iterator[tuple[str, ast.AST, list[str]]]:
    # Before Python 3.12, the positions inside an f-string cannot be trusted.
    if isinstance(node, ast.JoinedStr):
        return
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield "flag", node, [repr(not node.value)]
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield "number", node, _other_numbers(node.value)
    elif isinstance(node, ast.Call) and (siblings := _siblings(node.func)):
        yield "swap", node.func, siblings
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        name = _last_name(node.value.func)
        if name not in _NEVER_REMOVED and not _names_a_seed(name):
            yield "removal", node, ["pass"]
    seeds = _seeds_in(node)
    for child in ast.iter_child_nodes(node):
        if child not in seeds:
            yield from _places(child)


def _other_numbers(number: float) -> list[str]:
    if isinstance(number, int):
        others = {number + 1, number - 1, number * 2, number // 2}
    elif number == 0:
        others = {0.01, 0.1}
    else:
        others = {float(f"{number * factor:.3g}") for factor in (0.1, 0.5, 0.8, 1.25, 2, 10)}
        if 0 < number < 1:
            # It may be a probability or a decay, which would only raise an error.
            others = {other for other in others if other < 1}
    return [repr(other) for other in sorted(others) if other != number and other >= 0]


def _siblings(function: ast.expr) -> list[str]:
    if isinstance(function, ast.Name):
        # Any other bare name's sibling may not have been imported.
        return _SIBLINGS_OF[function.id] if function.id in ("min", "max", "any", "all") else []
    if isinstance(function, ast.Attribute) and function.lineno == function.end_lineno:
        return [ast.unparse(ast.Attribute(function.value, name)) for name in _SIBLINGS_OF.get(function.attr, [])]
    return []


def _seeds_in(node: ast.AST) -> list[ast.AST]:
    """The children of `node` that are, or compute, a seed."""
    if isinstance(node, ast.Call):
        name = _last_name(node.func)
        if _names_a_seed(name) or name in _TAKE_A_SEED:
            return [*node.args, *node.keywords]
        # A broadcast's source only decides whose draws are kept.
        return [keyword for keyword in node.keywords if _names_a_seed(keyword.arg) or keyword.arg == "src"]
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        named = any(_names_a_seed(_last_name(part)) for target in targets for part in ast.walk(target))
        return [node.value] if named else []
    if isinstance(node, ast.arguments):
        positional = zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)
        pairs = [*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]
        return [default for argument, default in pairs if _names_a_seed(argument.arg)]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return [value for key, value in pairs if isinstance(key, ast.Constant) and _names_a_seed(str(key.value))]
    return []


def _names_a_seed(name: str | None) -> bool:
    return "seed" in (name or "").lower()


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)

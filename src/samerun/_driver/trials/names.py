"""How the names of metrics and columns are compared, and what some of them mean."""

import functools
import re
from collections.abc import Iterable, Sequence

_LOWER = "loss error err perplexity ppl wer cer mse rmse mae mape nll bpb bpc fid regret"
_HIGHER = (
    "accuracy acc f1 auc auroc ap map precision recall bleu rouge rougel reward return iou miou dice psnr ssim "
    "r2 mcc pearson spearman correlation ndcg mrr em"
)
LOWER_IS_BETTER, HIGHER_IS_BETTER = frozenset(_LOWER.split()), frozenset(_HIGHER.split())
SPLITS = ("train", "training", "val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing")

_POSITIONS = {
    "step": "step|steps|global step|iter|iteration|it|update|updates|trainer global step",
    "epoch": "epoch|epochs",
    "samples": "samples|samples seen|seen samples|consumed samples|examples|examples seen|samples processed",
}
_POSITION_OF = {name: kind for kind, names in _POSITIONS.items() for name in names.split("|")}


@functools.lru_cache(maxsize=8192)
def words(name: str) -> tuple[str, ...]:
    """`val/Top1_acc` and `Val top1 acc (%)` have the same words."""
    return tuple(re.findall(r"[^\W_]+", name.casefold()))


def ends_with(name: str, wanted: str) -> bool:
    return words(name)[-len(words(wanted)) :] == words(wanted)


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """The names that are `wanted`, or else those that end with it, as `eval_f1` ends with `f1`."""
    distinct = list(dict.fromkeys(names))
    exact = [name for name in distinct if words(name) == words(wanted)]
    return exact or [name for name in distinct if ends_with(name, wanted)]


@functools.lru_cache(maxsize=8192)
def position_kind(name: str) -> str | None:
    """Whether a name says how far the run has come, and in what: "step", "epoch" or "samples"."""
    return _POSITION_OF.get(" ".join(words(name)).removeprefix("train "))


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"`{name}`" for name in names[:most]) + more

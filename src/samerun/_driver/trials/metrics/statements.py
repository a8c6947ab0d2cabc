"""The grammar of a printed `name: number`, and what one means that holds several names or numbers."""

import functools
import math
import re

from samerun._driver.trials.names import HIGHER_IS_BETTER, LOWER_IS_BETTER, SPLITS, position_kind, words

# All of these match text in lower case.
_DIGITS = r"[-+]?(?:\d+(?:,\d+)*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_NUMBER = rf"{_DIGITS}|[-+]?(?:nan|inf(?:inity)?)\b"
_WHOLE = r"(?!\w|[-:.]\d)"
_WORD = r"[^\W\d][\w@.-]{0,60}"
_PROGRESS = r"(?:global[ _])?(?:step|epoch|iter|iteration|update|batch|batche|sample|example|token|episode)s?"
# The commonest statements, which `_GENERAL` reads alike but more slowly.
_PLAIN = r"""
    (?:/[a-z]\w{0,60}){0,6}(?P<end>)(?:["']?[:=][ ]?|[ ])(?P<plain>-?\d+\.\d+(?:/-?\d+\.\d+){0,6})
    (?=[\n}\]]|(?:,[ ]?|[ ]\|[ ]|[ ])(?!nan|inf)["']?[a-z])
"""
_GENERAL = rf"""
    (?![\w@])
    (?:(?:[ ]?[,/|&][ ]?|[ ]and[ ]){_WORD}(?:[ ]{_WORD}){{0,2}}?){{0,6}}?(?P<named>)
    (?:[ ]?\((?P<unit>%|[a-z][\w -]{{0,15}})\)|[)\]](?=[ ]?[:=]))?
    (?:[ ](?:at|after|on|in|for|@)[ ](?:\d[\d,.]{{0,15}}k?[ ]{_PROGRESS}|{_PROGRESS}[ ]\#?\d[\d,./]{{0,15}}(?!\d)))?
    (?:(?:["']?[ \t]*(?:[:=|│┃]|->)|[ ](?:is|was)\b)[ \t]*|(?P<bare>[ ](?:of|at)[ ]|[ \t]+))
    (?P<opening>(?:tensor\(|array\(|np\.\w{{1,12}}\(|["']|\[[ ]*|(?<=[:=][ ])\(){{1,6}})?
    (?:
        (?=(?P<number>{_NUMBER}))(?P=number)  # The whole number or none of it.
        (?:(?P<scaled>[kmb]\b)|{_WHOLE})
        (?P<percent>[ ]?%)?
        (?P<further>(?:
            (?:[ ]?(?:/|->|→)[ ]?(?:{_NUMBER}){_WHOLE}
            # A number before a word that names no number itself goes with that word, as in "12.5 it/s".
            | [ \t,;|│┃]{{1,40}}(?:{_NUMBER}){_WHOLE}(?!%?[ ][^\W\d][\w/]*(?![\w/]|[ :=]+[-+]?\d))
            )(?:[ ]?%)?
        ){{1,20}})?
      | (?(bare)(?!))(?:none|null|n/a)\b
    )
"""
_AFTER_NAME = f"(?:{_PLAIN}|{_GENERAL})"
# The words before a place, read in the reversed text. A name starts with a letter.
NAMES_BACKWARDS = re.compile(r"(?:[\w@/.-]{0,200}[^\W\d](?![\w@/.-])(?:[ ]?[,/|&][ ]?|[ ])?){1,10}")

_ONE_NUMBER = re.compile(_NUMBER)
_PERCENTAGE = re.compile(rf"({_DIGITS}) ?%")
_LISTED_NUMBER = re.compile(r"(?<![\w:.])(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf)\b)")
_LIST = re.compile(r"[^\]\n]{0,2000}\]?")
_TUPLE = re.compile(r"[^)\n]{0,2000}\)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:e[-+]?\d+)?")
_GROUPED_OTHERWISE = re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3},\d+|(?: \d{3})+(?:[.,]\d+)?)")
_THEN_THE_VALUE = re.compile(r"(?:[ -][a-z]{1,20}){0,4}(?:[ ]?[:=]|[ ]is|[ ]was)[ ]{0,9}[-+]?\.?\d")
_THEN_PROGRESS = re.compile(rf"[ ]{_PROGRESS}\b")
_BETWEEN_NAMES = re.compile(r" ?[,|&] ?| / ?|/ | and ")
_NOT_IN_NAME = re.compile(r".*(?<!\S)(?:nan|inf) ", re.IGNORECASE)
FRACTION_OR_SEVERAL = "has numbers that could be a fraction or several values"
_LONGEST_NAME = 4
_MEASURES = HIGHER_IS_BETTER | LOWER_IS_BETTER | {"p", "r", "f", "lr", "top", "top1", "top5", "acc1", "acc5", "prec"}


class Unclear(Exception):
    """What a statement could mean, as the end of a sentence."""


class EitherMark(float):
    """1,234, read as a thousand. In another country it is about one."""


class DecimalComma(float):
    """0,845."""


def statement_pattern(wanted: str | None) -> re.Pattern[str]:
    """From the end of a name to the end of its numbers. It starts with a literal, which makes a search fast."""
    if wanted is None:
        return re.compile(r"\w" + _AFTER_NAME, re.VERBOSE)
    parts = re.findall(r"[^\W_]+", wanted.lower())
    first = max((index for index, part in enumerate(parts) if not part.isdecimal()), default=0)
    return re.compile(r"[-_@/.]{1,2}".join(parts[first:]) + _AFTER_NAME, re.VERBOSE)


@functools.lru_cache(maxsize=4096)
def own_name(names: str, split: str = "") -> str:
    """The name that a single number after `names` has. In "val loss 0.4 acc 0.8", `acc` belongs to that split."""
    *before, last = _NOT_IN_NAME.sub("", _BETWEEN_NAMES.split(names)[-1]).lstrip(" /").split(" ")
    if position_kind(last) and not position_kind(" ".join([*before, last])):
        return last
    name = " ".join([*before[1 - _LONGEST_NAME :], last])
    return f"{split} {name}" if split and not _has_split(name) and not position_kind(name) else name


def readings(statement: re.Match[str], names: str, split: str, wanted: str | None) -> list[tuple[str, float]]:
    """Each name with its value."""
    name, first, further = own_name(names, split), statement["number"], statement["further"] or ""
    if first is None:
        return [(name, math.nan)]
    if statement["scaled"]:
        raise Unclear(f"has a number that is rounded to a multiple, `{statement['scaled']}`")
    is_list = "[" in (opening := statement["opening"] or "") or opening.startswith("(")
    if is_list:
        inside = (_LIST if "[" in opening else _TUPLE).match(statement.string, statement.start("number"))
        assert inside is not None
        numbers = _LISTED_NUMBER.findall(inside[0])
        if len(numbers) == 1 and inside[0].endswith(("]", ")")):
            return [(name, float(numbers[0]))]
    else:
        numbers = [first, *_ONE_NUMBER.findall(further.replace("->", " "))] if further else [first]
    if len(numbers) > 1 and (paired := paired_names(names, split, len(numbers))):
        return list(zip(paired, map(_value, numbers), strict=True))
    if position_kind(name):
        return [(name, float(_value(numbers[0])))]
    if is_list:
        raise Unclear("has a list, which could be a history or one number for each class")
    if "->" in further or "→" in further:
        return [(name, _value(numbers[-1]))]
    if further.lstrip().startswith("/"):
        return [(name, _share(name, numbers, wanted))]
    if further and (("." in first) == ("." in numbers[1]) or _GROUPED_OTHERWISE.fullmatch(first + further)):
        raise Unclear("has several numbers after one name")
    return [] if _says_when(statement) else [(name, _value(first))]


def candidate_names(names: str, split: str) -> list[str]:
    """The names that an unclear statement may give a value to."""
    return [own_name(names, split), *(own_name(part, split) for part in _parts(names)[:-1] if _is_measure(part))]


def is_percent(statement: re.Match[str], value: float) -> bool:
    """In "loss/acc: 0.3/84%", only the second is."""
    if not statement["further"]:
        return bool(statement["percent"])
    numbers = statement.string[statement.start("number") : statement.end()]
    return "%" in numbers and any(_value(text) == value for text in _PERCENTAGE.findall(numbers))


def _says_when(statement: re.Match[str]) -> bool:
    """With no colon before it, a number may be part of the name, as in "recall at 10: 0.5"."""
    link, text, end = statement["bare"], statement.string, statement.end()
    if link is None or statement["percent"] or ("." in statement["number"] and link != " at "):
        return False
    if _THEN_THE_VALUE.match(text, end):
        raise Unclear("has two numbers that could be the value")
    return bool(link.strip() and _THEN_PROGRESS.match(text, end))


def _share(name: str, numbers: list[str], wanted: str | None) -> float:
    """9876/10000. But under `wins/losses`, 3/5 may be two counts."""
    part, whole = _value(numbers[0]), numbers[1].replace(",", "")
    *folders, _ = name.split("/")
    is_one_name = all(map(_has_split, folders)) or wanted is None or words(wanted) == words(name)
    if not (is_one_name and whole.isdecimal() and 0 <= part <= float(whole) > 0):
        raise Unclear(FRACTION_OR_SEVERAL)
    return part / float(whole)


def _value(text: str) -> float:
    if "," not in text:
        return float(text)
    if _GROUPED.fullmatch(text):
        return (float if "." in text or text.count(",") > 1 else EitherMark)(text.replace(",", ""))
    if _DECIMAL_COMMA.fullmatch(text):
        return DecimalComma(text.replace(",", "."))
    raise Unclear("has several numbers after one name")


@functools.lru_cache(maxsize=4096)
def paired_names(names: str, split: str, count: int) -> tuple[str, ...]:
    """One name for each of `count` numbers, where they plainly go together: `loss/acc`, or `train/val loss`."""
    parts = _parts(names)[-count:]
    if len(parts) < count or not all(map(words, parts)):
        return ()
    ends = [words(parts[0])[-1], *(words(part)[0] for part in parts[1:])]
    if set(ends) <= set(SPLITS) and (shared := " ".join(words(parts[-1])[1:])):
        return tuple(f"{end} {shared}" for end in ends)
    if not all(_is_measure(part) or position_kind(part) for part in parts):
        return ()
    split = next((word for word in words(parts[0]) if word in SPLITS), split)
    return tuple(own_name(part, split) for part in parts)


def _parts(names: str) -> list[str]:
    return [part for piece in _BETWEEN_NAMES.split(names) for part in piece.split("/")]


def _is_measure(name: str) -> bool:
    return not _MEASURES.isdisjoint(words(name))


def _has_split(name: str) -> bool:
    return any(word in SPLITS for word in words(name))

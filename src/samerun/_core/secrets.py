"""Hide passwords, keys and tokens in a command line, a line of source or a log."""

import enum
import functools
import os
import re
import shlex
import string
from collections.abc import Iterable, Iterator

MARK = "***"

Span = tuple[int, int]


def hide(text: str) -> str:
    """`text` with `***` for each secret, including those of this process's environment. Takes linear time."""
    return Secrets().hide(text)


class Secrets:
    """Hides what looks like a secret, and also, wherever they are echoed, those of `commands` and the environment."""

    def __init__(self, commands: Iterable[str] = ()) -> None:
        values = {value for variable in os.environ.items() for value in _in_variable(*variable)}
        values.update(value for command in commands for value in _values(command))
        self._known = [value for value in values if len(value) >= _SHORTEST_ECHO]

    def hide(self, text: str, *, is_source: bool = False) -> str:
        return masked(text, self.spans(text, is_source=is_source))

    def spans(self, text: str, *, is_source: bool = False) -> list[Span]:
        """In source, a long random literal counts without a name, which may stand on another line."""
        spans = list(_spans(text))
        for value in self._known:
            if value in text:
                spans += [match.span() for match in re.finditer(re.escape(value), text)]
        if is_source:
            spans += [match.span(2) for match in _LONG_LITERAL.finditer(text) if _is_random(match[2])]
        return spans


def masked(text: str, spans: Iterable[Span], start: int = 0, end: int | None = None) -> str:
    """`text[start:end]` with a mark in place of each span. The slice in which a span begins gets its mark."""
    end = len(text) if end is None else end
    pieces, position, covered = [], start, -1
    for first, last in sorted(spans):
        if start <= first < end and first > covered:
            pieces += [text[position:first], MARK]
        covered = max(covered, last)
        if first < end:
            position = max(position, last)
    return "".join([*pieces, text[position:end]])


# A shorter value is too likely to stand elsewhere as an ordinary word or number.
_SHORTEST_ECHO = 6

# In each pattern, the one group that matches is the secret.
_SHAPES = re.compile(
    r"""
    (?<![A-Za-z0-9])(
        (?:hf|api_org|gh[pousr]|npm|r8|gsk|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,}
      | (?:github_pat_|wandb_v1_|glpat-|pypi-AgE|xox[abeprs]-|ya29\.|AIza|KGAT_)[\w-]{16,}
      | sk-(?:(?:ant|proj|or|svcacct)-|(?=[A-Za-z0-9]{20}))[\w-]{16,}
      | (?:AKIA|ASIA)[A-Z0-9]{16}
      | dapi[0-9a-f]{32}
      | eyJ[\w=-]{16,}(?:\.[\w=-]+){0,4}
    )
    | -----BEGIN[A-Z ]{0,20}PRIVATE\ KEY-----((?s:.+?))(?=-----END|\Z)
    | ://[^\s:/@]{0,200}:(?!\d{1,5}[/?\#])(\S{1,200})@(?=[\w\[])
    | ://([\w%.~-]{16,200})(?::[\w-]{0,20})?@
    | (?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)
    | \bBearer\ (?=[\w.~+/=-]{0,20}[\d_A-Z])([\w.~+/=-]{8,})
    | \b(?:wandb|swanlab)\ login\ (?:--[a-z]{1,20}\ ){0,3}([A-Za-z0-9][\w-]{15,})
    | \blogin\(\s{0,8}["']([^"'\s]{8,})
    | (?<!\S)(?:-u|--user)[ =]["']?[\w.@-]{1,100}:(?!\d{1,6}\b)([^\s"']+)
    """,
    re.VERBOSE | re.ASCII,
)
# Every shape has one of these, at most `_LONGEST_LEAD` characters from its start. They are much quicker to look for.
_SHAPE_HINT = re.compile(
    r"_(?=[\w-]{16})|-(?=u)|-(?<=[a-z]-)(?=[\w-]{16})|://|\.com/|AIza|AKIA|ASIA|BEGIN|Bearer|dapi|eyJ|login|ya29"
)
_LONGEST_LEAD = 12
_LONG_LITERAL = re.compile(r"""(["'])([A-Za-z0-9+_=-]{32,})\1""")

_NAME_HINT = re.compile(rb"key|token|pass|pw|secret|cred|auth|cookie|sig|pat")
_NAME = re.compile(r"[\w.-]+", re.ASCII)
_IN_NAMES = frozenset(string.ascii_letters + string.digits + "_.-")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SEPARATOR = re.compile(
    r"""
      (?P<listed>["'],\ {0,8}(?:type=str,\ )?(?:default=)?(?=["'][^-]))     # ["--token", "x"], getenv("TOKEN", "x")
    | (?P<tight>=(?![=\s]))
    | (?:\\?["']\]?)?(?::\ ?[\w\[\]|\ ]{1,24}?)?[ \t]{0,40}=(?!=)[ \t]{0,8}   # env["TOKEN"] = x, token: str = x
    | (?:\\?["'])?[ \t]{0,40}:(?!:)[ \t]{0,40}
    | (?P<space>(?:[ \t]|\\\n){1,40}(?!--|-[A-Za-z]\b))
    """,
    re.VERBOSE,
)
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) ")
_OPENING = re.compile(r"""(?:[bfr]|\\)?("{3}|'{3}|["'])""")
# What follows an opening quote. A shell spells a single quote within single quotes as '"'"' or '\''.
_QUOTED = {
    "'": re.compile(r"""(?:'"'"'|'\\''|\\'(?![\s,)]|"'"|\Z)|[^'\n])*"""),
    '"': re.compile(r'(?:\\"(?![,}])|\\[^"\n]|[^"\\\n])*'),
}
_BARE = re.compile(r"(?:\\ |\S)*")
_IN_QUERY = re.compile(r"[^\s&]*")
_CLOSERS = ",;)]}\"'`"
# Values that only stand for a secret, or say that there is none.
_STAND_IN = re.compile(
    r"(?i:none|null|true|false|lambda|str|yes|no)|\W*|\$\w+|\$[({].*|<[\w |/-]*>|\{[\w.]*\}?"
    r"|(?:args|cfg|config|self|opts?|settings)\.[a-z_.]+"
)
_EXPRESSION = re.compile(r"[A-Za-z_.]+[(\[]")
_SMALL_NUMBER = re.compile(r"-?\d{1,5}(?:\.\d+)?(?:e-?\d+)?[a-z%/]{0,2}")
_RUN = re.compile(r"[A-Za-z0-9]{12,}")
# No more of a value is read to judge it, so that a line of many names takes linear time.
_JUDGED_LENGTH = 200

_PASSWORD = re.compile(r"\w*(?:password|passwd|passphrase|secret|apikey|accesskey|authkey)|credentials?|authorization")
_NAMES_A_PLACE = re.compile(r"file|path|dir|name|env|var|type|length|len|url")
_SERVICE = re.compile(r"api|access|private|account|auth|license|subscription|encryption|signing|master|app|wandb|hf")
_OF_A_MODEL = re.compile(
    r"pad|eos|bos|eot|unk|mask|sep|cls|class|special|start|end|stop|next|per|first|last|new|placeholder|image|blank"
    r"|sort|metric|label|text|input|output|target|data|cache|group|index|monitor|loss|state|dict|model|prompt|reward"
    r"|self|attn|attention|query|rng|prng|random|missing|primary|forward|backward|second|single|one|two|multi"
)


class _Odds(enum.IntEnum):
    """That a name holds a secret."""

    NONE = 0
    LOW = 1
    EVEN = 2
    HIGH = 3
    SURE = 4


@functools.lru_cache(maxsize=1024)
def _odds(name: str) -> _Odds:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or _NAMES_A_PLACE.fullmatch(words[-1]) or name == "PWD":
        return _Odds.NONE
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if _PASSWORD.fullmatch(last) or last in ("pwd", "pw") or {"password", "secret"}.intersection(words):
        return _Odds.SURE
    if last.endswith("token") or last in ("key", "pass", "pat", "auth", "cookie", "creds"):
        if _OF_A_MODEL.fullmatch(before):
            return _Odds.LOW
        return _Odds.HIGH if last.endswith("token") or _SERVICE.fullmatch(before) else _Odds.EVEN
    return _Odds.LOW if {"token", "key", "keys", "auth", "sig", "signature"}.intersection(words) else _Odds.NONE


def _spans(text: str) -> Iterator[Span]:
    yield from _shaped_secrets(text)
    # One byte for each character, so that positions hold.
    lowered, position = text.encode("ascii", "replace").lower(), 0
    while hint := _NAME_HINT.search(lowered, position):
        start = hint.start()
        while start > position and text[start - 1] in _IN_NAMES:
            start -= 1
        name = _NAME.match(text, start)
        assert name is not None
        position = name.end()
        if span := _named_secret(text, name):
            yield span
            position = span[1]


def _shaped_secrets(text: str) -> Iterator[Span]:
    position = 0
    while hint := _SHAPE_HINT.search(text, position):
        starts = range(max(position, hint.start() - _LONGEST_LEAD), hint.start() + 1)
        match = next(filter(None, (_SHAPES.match(text, start) for start in starts)), None)
        position = match.end() if match else hint.start() + 1
        if match:
            yield match.span(match.lastindex or 0)


def _named_secret(text: str, name: re.Match[str]) -> Span | None:
    odds, is_option = _odds(name[0][-_JUDGED_LENGTH:]), name[0].startswith("-")
    separator = _SEPARATOR.match(text, name.end()) if odds else None
    if separator is None or (separator["space"] and not is_option):
        return None
    if separator["listed"] and not (is_option or name[0].isupper()):
        return None
    start, before = separator.end(), text[name.start() - 1 : name.start()]
    if opening := _OPENING.match(text, start):
        start, extent = opening.end(), _QUOTED[opening[1][0]]
    elif before in _QUOTED and text[name.end()] in "=:":
        extent = _QUOTED[before]
    else:
        extent = _IN_QUERY if before in ("?", "&") else _BARE
    if scheme := _SCHEME.match(text, start):
        start = scheme.end()

    def read(limit: int) -> str:
        match = extent.match(text, start, limit)
        return match[0] if match else ""

    is_bare = extent in (_BARE, _IN_QUERY)
    whole = read(start + _JUDGED_LENGTH)
    value = whole.rstrip(_CLOSERS) if is_bare else whole
    if _STAND_IN.fullmatch(value) or (is_bare and not is_option and _EXPRESSION.match(value)):
        return None
    # As a command line has it, and not as an argument of a call.
    is_typed = is_option or (separator["tight"] and before != "(" and not text.endswith(", ", 0, name.start()))
    if odds == _Odds.EVEN and (is_typed or (opening and not name[0].isalpha())):
        odds = _Odds.HIGH
    if (odds == _Odds.HIGH and _SMALL_NUMBER.fullmatch(value)) or (odds < _Odds.HIGH and not _is_random(value)):
        return None
    whole = read(len(text))
    return start, start + len(whole.rstrip(_CLOSERS) if is_bare else whole)


def _is_random(value: str) -> bool:
    return any(not run.isalpha() or len(run) >= 32 for run in _RUN.findall(value))


def _values(command: str) -> Iterator[str]:
    """The secrets of a shell command, as the program gets them."""
    for start, end in _spans(command):
        yield command[start:end].replace("'\"'\"'", "'")


@functools.lru_cache(maxsize=1024)
def _in_variable(name: str, value: str) -> tuple[str, ...]:
    if os.path.exists(value):  # noqa: PTH110 (pathlib raises on a value that is too long for a path)
        return ()
    return tuple(_values(f"{name}={shlex.quote(value)}"))

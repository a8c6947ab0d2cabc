"""The line where a variable or an attribute first gets its value, read from the bytecode."""

import dis
import functools
from pathlib import Path
from types import CodeType, FunctionType

from samerun._agent.user_code import Frame, Stack, is_users_file


def of_variable(codes: tuple[CodeType, ...], name: str) -> Stack:
    return next((stack for code in codes if (stack := _stores(code).get(name))), ())


def of_attribute(kind: type, name: str) -> Stack:
    methods = [method for base in kind.__mro__ for method in vars(base).values() if type(method) is FunctionType]
    methods.sort(key=lambda method: method.__name__ != "__init__")
    own = (method.__code__ for method in methods if is_users_file(method.__code__.co_filename, method.__module__ or ""))
    return of_variable(tuple(own), f".{name}")


@functools.lru_cache(maxsize=256)
def _stores(code: CodeType) -> dict[str, Stack]:
    """Attributes are listed with a dot before their names."""
    file, line = str(Path(code.co_filename).absolute()), code.co_firstlineno
    starts = dict(dis.findlinestarts(code))
    found: dict[str, Stack] = {}
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname.startswith("STORE_"):
            # From Python 3.13 on, one instruction may store two variables, or store one and load another.
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            for name in names[: instruction.opname.count("STORE_")]:
                key = f".{name}" if instruction.opname == "STORE_ATTR" else name
                found.setdefault(key, (Frame(file, line, code.co_name),))
    return found

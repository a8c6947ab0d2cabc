"""Make Python run the patched copies.

The sandbox shows a copy to whatever opens the file through Python. That leaves two ways round it: the interpreter
reads the main script in C, and an import may take its code from `__pycache__`, or leave the patched code there.
"""

import sys
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from samerun._agent.hooks.intercept import Call, Layer, intercept


def install(replaced: Iterable[str]) -> None:
    files = set(map(Path, replaced))
    names = {file.name for file in files}

    def get_code(call: Call, loader: SourceFileLoader, module: str) -> Any:
        path = Path(loader.path)
        if (path.name in names or path.is_symlink()) and path.resolve() in files:
            return _compiled(loader.path)
        return call(loader, module)

    def run_main(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "cpython.run_file" and Path(script := arguments[0]).resolve() in files:
            main = vars(sys.modules["__main__"])
            main.update(__file__=script, __cached__=None, __loader__=SourceFileLoader("__main__", script))
            exec(_compiled(script), main)
            # Or else the interpreter would go on to run the original.
            raise SystemExit(0)

    intercept("importlib.machinery:SourceFileLoader.get_code", Layer.SANDBOX, get_code)
    sys.addaudithook(run_main)


def _compiled(file: str) -> CodeType:
    return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)

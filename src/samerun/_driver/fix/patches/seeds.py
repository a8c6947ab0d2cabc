"""Edits for `shared-noise`: give each rank a seed of its own."""

import ast

from samerun._core.findings import Finding
from samerun._driver.fix.patches import names
from samerun._driver.fix.patches.source import Source
from samerun._driver.fix.patches.syntax import (
    Project,
    Proposals,
    assigned,
    calls,
    keyword,
    loops_around,
    name_of,
    operand,
)

_GENERATORS = ("default_rng", "RandomState", "Random")


def shared_noise(finding: Finding, project: Project) -> Proposals:
    assert finding.location
    source, statement = project.at(finding.location)
    line = finding.location.line
    seeding = [call for call in calls(statement) if call.lineno <= line <= (call.end_lineno or 0) and _seeds(call)]
    for other in project.sources():
        yield from _in_trainer(other)
        yield from _in_lightning(other)
    for call in seeding[:1]:
        is_accelerates = name_of(call) == "set_seed" and _imports(source, "accelerate", "set_seed")
        if is_accelerates and keyword(call, "device_specific") is None:
            yield (source.add_keyword(call, "device_specific=True"),)
        # A later seed leaves the data, the split and the weights as they were, so it is the safer edit.
        if not loops_around(source, call) and _is_torchs(call):
            for other in project.sources():
                yield from _before_training(other)
        seed = call.args[0] if call.args else keyword(call, "seed")
        if seed is not None and not isinstance(seed, ast.Starred):
            rank, processes = names.rank(source, statement), names.processes(source, statement)
            by_rank = f"{operand(source, seed)} * {processes.code} + {rank.code}"
            yield (source.replace(seed, by_rank), *rank.edits, *processes.edits)


def _seeds(call: ast.Call) -> bool:
    return "seed" in name_of(call) or name_of(call) in _GENERATORS


def _is_torchs(call: ast.Call) -> bool:
    if name_of(call) == "manual_seed":
        return ast.unparse(call.func) in ("manual_seed", "torch.manual_seed", "torch.random.manual_seed")
    return name_of(call) not in ("seed", *_GENERATORS)


def _imports(source: Source, package: str, name: str) -> bool:
    return any(
        (node.module or "").partition(".")[0] == package and any(alias.name == name for alias in node.names)
        for node in ast.walk(source.tree)
        if isinstance(node, ast.ImportFrom)
    )


def _own_seed(torch: str, rank: str) -> str:
    """Drawn from the shared stream, so that it follows the script's seed, and is new each time that it runs."""
    return f"{torch}.manual_seed({torch}.randint(2**31, ()).item() + {rank})"


def _before_training(source: Source) -> Proposals:
    for loops in [loops for call in calls(source.tree, "backward") if (loops := loops_around(source, call))][:1]:
        loop = loops[-1]
        torch, dist = names.module(source, "torch", loop), names.module(source, "torch.distributed", loop)
        lines = [
            "# From here on, each rank draws its own noise.",
            f"if {dist.code}.is_initialized() and {dist.code}.get_world_size() > 1:",
            "\t" + _own_seed(torch.code, f"{dist.code}.get_rank()"),
        ]
        yield (source.before(loop, lines), *torch.edits, *dist.edits)


def _in_trainer(source: Source) -> Proposals:
    """Trainer seeds again when it is built, so the seed has to come from a callback."""
    for statement in ast.walk(source.tree):
        if not isinstance(statement, ast.Assign) or not name_of(statement.value).endswith("Trainer"):
            continue
        for trainer in assigned(statement)[:1] if "transformers" in source.text and not _modules(source) else ():
            torch, library = names.module(source, "torch", statement), names.module(source, "transformers", statement)
            lines = [
                "",
                f"class SeedByRank({library.code}.TrainerCallback):",
                "\tdef on_train_begin(self, args, state, control, **kwargs):",
                "\t\tif args.world_size > 1:",
                f"\t\t\t{torch.code}.manual_seed(args.seed * args.world_size + args.process_index)",
                "",
                f"{trainer}.add_callback(SeedByRank())",
            ]
            yield (source.after(statement, lines), *torch.edits, *library.edits)


def _in_lightning(source: Source) -> Proposals:
    for methods in _modules(source):
        step = methods["training_step"]
        torch = names.module(source, "torch", step)
        lines = ["if self.trainer.world_size > 1:", "\t" + _own_seed(torch.code, "self.global_rank")]
        if hook := methods.get("on_train_start"):
            yield (source.after(hook.body[-1], lines), *torch.edits)
        else:
            method = ["def on_train_start(self):", *(f"\t{line}" for line in lines), ""]
            yield (source.before(step, method), *torch.edits)


def _modules(source: Source) -> list[dict[str, ast.FunctionDef]]:
    """The methods of each LightningModule."""
    classes = [node for node in ast.walk(source.tree) if isinstance(node, ast.ClassDef)]
    own = [node for node in classes if any(name_of(base) == "LightningModule" for base in node.bases)]
    methods = [{item.name: item for item in node.body if isinstance(item, ast.FunctionDef)} for node in own]
    return [found for found in methods if "training_step" in found]

"""Results for the report tests. Their locations are in SCRIPT, which the `script` fixture writes."""

import math
import random
from dataclasses import replace

from samerun._core.findings import (
    PARTS,
    Check,
    Coverage,
    Finding,
    FirstStep,
    Library,
    Location,
    Related,
    Result,
    SetupDifference,
    Side,
)

SCRIPT = """\
import torch

torch.manual_seed(0)
schedule = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=100, num_training_steps=len(loader) * epochs)
for epoch in range(3):
    for x, y in loader:
        größe = "損失"; hidden = dropout(x)
        loss = criterion(model(hidden), y).mean()
"""

REFERENCE = Side("python train.py --batch-size 32", 1, 345, 11_004, "cpu", "finished")
CANDIDATE = Side("python train.py --batch-size 8", 4, 345, 11_040, "cpu", "stopped")


EXTENTS = {
    "data": "48 samples through both pipelines; 3 passes",
    "parameters": "6 tensors",
    "noise": "2 draws in each of 3 steps",
    "step": "3 steps over 6 tensors; largest error 2e-07 against a tolerance of 4e-05",
    "optimizer": "`AdamW`, 2 groups",
    "schedule": "345 steps",
    "length": "345 steps",
    "evaluation": "2 reported values",
}


def table(*rows):
    """`rows`, and no difference in any other part."""
    given = {row.part: row for row in (Coverage("state", "absent", "no buffers or other tensors"), *rows)}
    return tuple(given.get(part) or Coverage(part, "equal", EXTENTS[part]) for part in PARTS)


def at(file, text):
    """The location of `text` in SCRIPT, in bytes as the interpreter counts columns."""
    number, line = next((number, line) for number, line in enumerate(SCRIPT.split("\n"), 1) if text in line)
    start = line.encode().index(text.encode())
    return Location(str(file), number, start, start + len(text.encode()))


def different(file):
    findings = (
        Finding(
            "shared-noise",
            "all 4 ranks draw the same dropout masks for different samples",
            "give each rank its own noise, or run it with `samerun run --fix`",
            at(file, "dropout(x)"),
            label="the same mask on every rank",
            evidence={"reference": "32 masks in a step", "candidate": "8 masks in a step, each used 4 times"},
            related=(Related(at(file, "torch.manual_seed(0)"), "every rank sets this seed"),),
        ),
        Finding(
            "warmup-share",
            "warm-up covers 29% of the run here and 7% on the reference, so the learning rate peaks much later",
            "warm-up is 100 of 345 steps here and 100 of 1,377 on the reference; use `num_warmup_steps=25`",
            at(file, "num_warmup_steps=100"),
            severity="warning",
            label="counts steps, and a step now holds four times as many samples",
        ),
        Finding(
            "repeated-order",
            "every epoch visits the samples in the same order",
            "call `sampler.set_epoch(epoch)` before this loop",
            Location(str(file), 6),
            severity="note",
            accepted=True,
            evidence={"orders seen": "1 in 3 epochs", "epochs": 3},
        ),
        Finding(
            "uneven-steps",
            "rank 3 waits for ever",
            "give every rank as many batches",
            Location("/cluster/project/loop.py", 120, 4, 9),
            label="waits here",
            evidence={"rank 3": 'Traceback:\n  File "loop.py", line 120\n    loss.backward()'},
        ),
    )
    checks = (
        *(Check(finding.code, "failed") for finding in findings),
        *(Check(name, "passed") for name in ("unsynced-init", "duplicate-samples", "missing-samples")),
        Check("partial-evaluation", "skipped", "the script never evaluated"),
        Check("split-mismatch", "skipped", "the script never evaluated"),
        Check("schedule-pace", "skipped", "the run was too short", blocks_proof=True),
        Check("replay", "passed", "3 steps over 6 parameters; largest error 2e-07 against a tolerance of 4e-05"),
    )
    coverage = table(
        Coverage("data", "different", EXTENTS["data"], codes=("repeated-order",)),
        Coverage("noise", "different", EXTENTS["noise"], codes=("shared-noise",)),
        Coverage("schedule", "different", codes=("warmup-share",)),
        Coverage("length", "different", codes=("uneven-steps",), masked=True),
        Coverage("optimizer", "unverified", EXTENTS["optimizer"], "rank 3 hung before its last step"),
        Coverage("evaluation", "unverified", reason="rank 3 hung before its last step"),
    )
    steps = FirstStep(1, 1.098612, 2.197225, 0.5, 1.0), FirstStep(2, 1.0421, None, 1.25e-5, math.nan)
    notices = ("The script asks for cuda, so a stand-in ran it on the CPU.",)
    setups = (
        SetupDifference("commit", "commit", "0123456789ab", "0123456789ab with changes"),
        SetupDifference("package", "accelerate", "1.7.0", "1.6.0"),
        SetupDifference("package", "peft", None, "0.17.0"),
        SetupDifference("setting", "TrainingArguments.optim", "adamw_torch", "adafactor"),
    )
    result = Result(findings, checks, REFERENCE, CANDIDATE, notices, coverage=coverage, first_steps=steps)
    return replace(result, setup_differences=setups)


def same():
    checks = (Check("shared-noise", "passed"), Check("replay", "passed", "3 steps over 6 parameters"))
    steps = (FirstStep(1, 1.098612, 1.098612, 0.5, 0.5),)
    return Result((), checks, REFERENCE, CANDIDATE, proof={"steps": 3}, coverage=table(), first_steps=steps)


def unproven():
    checks = (
        Check("replay", "skipped", "a record holds no weights"),
        Check("repeated-order", "skipped", "needs two epochs", blocks_proof=True),
        Check("record", "skipped", "the candidate has no file for rank 3 of 4", blocks_proof=True),
    )
    coverage = tuple(Coverage(part, reason="there is no reference to compare with") for part in PARTS)
    return Result((), checks, None, replace(CANDIDATE, ending="cut off"), coverage=coverage)


def saying(text, file):
    """A result with `text` in every place that a user's text can reach."""
    location = Location(str(file), 1)
    evidence = {
        text: text,
        "layers": [{"name": text, "error": 1e-2, "floor": 1e-7, "tolerance": 1e-5}],
        "curves": [{"title": text, "x": text, "series": {text: [[0, 1], [1, 2]]}}],
    }
    finding = Finding("step-mismatch", text, text, location, "error", text, evidence, (Related(location, text),))
    side = replace(CANDIDATE, command=text, device=text)
    coverage = table(
        Coverage("data", "unverified", reason=text), Coverage("step", "different", text, text, (finding.code,))
    )
    finding = replace(finding, library=Library(text, text, location, text))
    checks, setups = (Check("record", "skipped", text),), (SetupDifference("setting", text, text, text),)
    return Result((finding,), checks, side, side, (text,), coverage=coverage, setup_differences=setups)


def pictures(ranks=4, seed=0):
    """Evidence of each kind that the page draws."""
    generator = random.Random(seed)
    mask = [float(generator.random() < 0.5) for _ in range(64)]
    order = generator.sample(range(48), 48)
    ids = [generator.randrange(256 * ranks) for _ in range(256 * ranks)]
    errors = [2e-7, 4e-7, 3e-2, 8e-2, 0.0, 1e-7]
    return {
        "draws": {"ranks": list(range(ranks)), "rows": [mask] * ranks},
        "samples_by_rank": {
            "ranks": list(range(ranks)),
            "rows": [ids[rank::ranks] for rank in range(ranks)],
            "total": 256 * ranks,
        },
        "orders": {"reference": [generator.sample(order, 48) for _ in range(3)], "candidate": [order] * 3},
        "curves": [
            {
                "title": "learning rate",
                "x": "samples",
                "series": {
                    name: [[x, 2e-5 * min(x / peak, (11_000 - x) / (11_000 - peak))] for x in range(0, 11_000, 32)]
                    for name, peak in (("reference", 800), ("candidate", 3200))
                },
            },
            {
                "title": "gradient norm",
                "x": "samples",
                "series": {
                    name: [[x, scale * math.exp(-x / 9000) + generator.random() / 4] for x in range(0, 11_000, 32)]
                    for name, scale in (("reference", 1), ("candidate", 4))
                },
            },
        ],
        "layers": [
            {"name": f"encoder.layer.{index}.attention.weight", "error": error, "floor": 3e-7, "tolerance": 1e-5}
            for index, error in enumerate(errors)
        ],
    }

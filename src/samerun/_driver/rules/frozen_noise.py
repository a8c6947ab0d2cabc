"""A draw that should change from step to step returns the same numbers.

Why it matters: one mask or one noise pattern is no noise at all, and the model learns it.
Usual cause: a seed that is set inside the loop, often for validation, and a generator that is not restored after it.
`torch.random.fork_rng` does not restore XLA's.
Not reported: fixed noise for validation or progress pictures, which is drawn without gradients.
Blind spot: a cycle that does not come round within the first 48 batches.
"""

from samerun._core.findings import Finding
from samerun._driver.evidence.draw_sites import NoiseSite, counterpart, is_per_sample, noise_sites
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, related

ORDER = 39
PART = "noise"
NEEDS = (_needs.NOISE,)
EXPLAINS = ("shared-noise",)
_FEWEST_DRAWS = 6
_SHORTEST_PERIOD = 3


def _distinct(site: NoiseSite) -> int:
    return len({draw.state for draw in site.draws})


def _is_frozen(site: NoiseSite) -> bool:
    steps = len({draw.step for draw in site.draws})
    return steps >= _FEWEST_DRAWS and _distinct(site) <= 2 * len(site.draws) // steps


def _period(site: NoiseSite) -> int | None:
    """After how many steps the draws come again. Two optimizers that take turns may share one draw on purpose."""
    last: dict[int, int] = {}
    gaps = []
    for draw in site.draws:
        if not draw.keyed and draw.step - last.get(draw.state, draw.step) >= _SHORTEST_PERIOD:
            gaps.append(draw.step - last[draw.state])
        last[draw.state] = draw.step
    return min(gaps) if len(gaps) >= _FEWEST_DRAWS else None


def frozen_sites(runs: Runs) -> list[NoiseSite]:
    found = []
    for site in noise_sites(runs.candidate.first).values():
        theirs = counterpart(site, runs.reference)
        per_sample = is_per_sample(site, theirs, runs.candidate.width)
        is_frozen = _is_frozen(site) and (per_sample or (theirs and not _is_frozen(theirs)))
        if site.first.with_gradients and (is_frozen or (per_sample and not _is_frozen(site) and _period(site))):
            found.append(site)
    return found


def check(runs: Runs) -> Outcomes:
    stream = runs.candidate.first
    for site in frozen_sites(runs)[:1]:
        theirs, period = counterpart(site, runs.reference), None if _is_frozen(site) else _period(site)
        evidence = {"candidate": f"{_distinct(site)} different draws in {len(site.draws)} batches"}
        if theirs is not None:
            evidence["reference"] = f"{_distinct(theirs)} different draws in {len(theirs.draws)} batches" + (
                ": the same fault" * bool(_is_frozen(theirs) or _period(theirs))
            )
        location = stream.location(site.first.site)
        yield Finding(
            "frozen-noise",
            f"this draw gives the same numbers {f'every {period:,} steps' if period else 'at every step'}",
            location=location,
            label="repeats itself",
            evidence=evidence,
            related=related((stream.location(site.draws[-1].seed_site), "seeded again here"), besides=location),
            fix="restore the device's generator after seeding it: `torch.random.fork_rng` misses XLA's, so add "
            "`xm.fork_rng()`"
            if runs.candidate.device == "xla"
            else "seed once, before the loop; give fixed noise a `torch.Generator` of its own",
        )

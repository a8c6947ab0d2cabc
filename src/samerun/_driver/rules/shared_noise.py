"""Ranks draw the same per-sample random numbers for different samples.

Why it matters: a global batch then holds one rank's worth of dropout masks, latent noise or negatives, repeated,
so the noise averages out less than on one process.
Usual cause: one seed on every rank, as `set_seed`, `seed_everything` and `Trainer` give.
Not reported: one draw that ranks must share, such as an image size, a layer to drop, a permutation that is then
sharded, or initial weights; noise for the whole global batch of which each rank takes a slice.
"""

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.evidence.draw_sites import NoiseSite, counterpart, is_per_sample, noise_sites
from samerun._driver.evidence.epochs import first_of, paired_loaders
from samerun._driver.evidence.overlap import find_overlap
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import SEED_EACH_PROCESS, Outcomes, advice, related
from samerun._driver.text import count

ORDER = 40
PART = "noise"
NEEDS = (
    _needs.SEVERAL_RANKS,
    _needs.NOISE,
)


def check(runs: Runs) -> Outcomes:
    if shared := _shared(runs):
        yield _finding(runs.candidate, shared)


def shared_sites(runs: Runs) -> list[NoiseSite]:
    return [sites[0] for sites in _shared(runs)]


def _shared(runs: Runs) -> list[list[NoiseSite]]:
    """For each line, the first rank's draws and those of the ranks that share them."""
    run = runs.candidate
    if len(run.replicas) < 2:
        return []
    overlaps = [find_overlap(own[0], first_of(theirs)) for own, theirs in paired_loaders(run, runs.reference)]
    if overlaps and all(overlap and overlap.identical_batches for overlap in overlaps):
        return []
    lead, *others = map(noise_sites, run.replicas)
    shared: list[list[NoiseSite]] = []
    for key, site in lead.items():
        if not (_is_training_noise(site) and is_per_sample(site, counterpart(site, runs.reference), run.width)):
            continue
        if partners := [other[key] for other in others if key in other and _share_a_stream(site, other[key])]:
            shared.append([site, *partners])
    return shared


def _is_training_noise(site: NoiseSite) -> bool:
    draw = site.first
    # With no loader, one integer for each row is how the rows are chosen, and equal choices show as equal samples.
    chooses_rows = draw.kind == "choice" and len(draw.shape) <= 1 and site.stream.training[0].source is None
    varies = len({later.state for later in site.draws}) > 1
    every_step = len(site.draws) >= 0.4 * min(site.stream.status.backwards, schema.MOST_WINDOWS)
    return not chooses_rows and (draw.with_gradients or (varies and every_step))


def _equal_draws(one: NoiseSite, other: NoiseSite) -> list[schema.Draws]:
    states = {draw.window: draw.state for draw in other.draws}
    return [draw for draw in one.draws if states.get(draw.window) == draw.state]


def _share_a_stream(one: NoiseSite, other: NoiseSite) -> bool:
    """Ranks whose batches are padded to other lengths read the same stream, at positions that drift apart."""
    if len(_equal_draws(one, other)) > len(one.draws) / 2:
        return True
    last, theirs = one.draws[-1], other.draws[-1]
    if last.seed is None or last.seed != theirs.seed:
        return False
    common = min(last.offset, theirs.offset) - max(one.draws[0].offset, other.draws[0].offset)
    return common > 0.5 * (last.offset - one.draws[0].offset)


def _finding(run: Run, shared: list[list[NoiseSite]]) -> Finding:
    stream = run.first
    site, partner, *_ = sites = max(shared, key=lambda sites: len(_equal_draws(*sites[:2])))
    what = "dropout masks" if all(sites[0].first.kind == "dropout" for sites in shared) else "random numbers"
    equal = _equal_draws(site, partner)
    # A seed for each rank may be overwritten later by one for all.
    seed_site = next((draw for draw in equal if draw.window >= site.first.window), site.first).seed_site
    location = stream.location(seed_site, site.first.site)
    pair = f"ranks {site.stream.rank} and {partner.stream.rank}"
    is_shifted = len(equal) <= len(site.draws) / 2
    shifted = "have one seed, and read its numbers at shifted places, since their batches differ in shape"
    alike = f"draw from one state in {len(equal)} of {len(site.draws)} batches"
    evidence: dict[str, object] = {
        "candidate": f"{pair} {shifted if is_shifted else alike}",
        "reach": f"{len(sites)} of {len(run.replicas)} ranks, at {count(len({s[0].line for s in shared}), 'line')}",
    }
    if all(previews := [found.first.preview for found in sites]):
        rows = [[int(digit, 16) / 15 for digit in preview] for preview in previews]
        evidence["draws"] = {"ranks": [found.stream.rank for found in sites], "rows": rows}
    own_generator = stream.location(seed_site) is None
    return Finding(
        "shared-noise",
        f"ranks draw {f'their {what} from one sequence' if is_shifted else f'the same {what}'} for different samples",
        location=location,
        label="draws the same numbers on every rank" if own_generator else "gives every rank the same seed",
        evidence=evidence,
        related=related(*((stream.location(s[0].first.site), "drawn here") for s in shared[:2]), besides=location),
        fix="seed this generator with another number on each rank"
        if own_generator
        else advice(
            run,
            "once the data order and any split have a generator of their own, seed by rank: "
            "`torch.manual_seed(seed * world_size + rank)`",
            accelerate=f"{SEED_EACH_PROCESS}; it keeps the shuffle in step by itself",
            trainer="keep one `seed` for the data order, and call `torch.manual_seed(args.seed * args.world_size + "
            "args.process_index)` in a callback's `on_train_begin`",
            lightning="call `torch.manual_seed(seed * self.trainer.world_size + self.global_rank)` in "
            "`on_train_start`; Lightning undoes a seed that is set before `fit`",
        )
        + ". `samerun check --fix` tries a cure that needs no edit",
    )

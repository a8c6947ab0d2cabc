"""How each rank's run ended."""

from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream
from samerun._driver.text import count


def whereabouts(stream: Stream) -> str:
    """What a rank was doing last, as a predicate."""
    end, status = stream.end, stream.status
    after = f"after {count(status.steps, 'step')}"
    if end is not None and end.how != "crashed":
        return f"{'finished' if end.how == 'finished' else 'was stopped'} {after}"
    if end is not None and not (end.communicating and status.inside):
        return f"raised {end.error}{_at(stream, end.site)} {after}"
    if status.inside:
        return f"was waiting in {status.inside}{_at(stream, status.site)} {after}"
    return f"was last seen past{_at(stream, status.site).removeprefix(' at') or ' its start'} {after}"


def has_queued_in_vain(stream: Stream, run: Run) -> bool:
    """Whether a rank that never ended had begun a collective or a backward pass which another rank never joined.

    NCCL's calls return at once, as do those with `async_op`. The rank then waits wherever it next needs the result.
    """
    if stream.end is not None or stream.status.inside or not stream.status.collectives:
        return False
    # A rank that was killed may just have been a little ahead, unless the other one had nothing left to do.
    others = [other for other in run.replicas if run.hung or (other.end and other.end.how == "finished")]
    return any(own > theirs for other in others for own, theirs in zip(_begun(stream), _begun(other), strict=True))


def _begun(stream: Stream) -> tuple[int, int]:
    return stream.status.backwards + (stream.status.inside == "backward"), stream.status.collectives


def _at(stream: Stream, site: int) -> str:
    location = stream.location(site)
    return f" at {location.file.rpartition('/')[2]}:{location.line}" if location else ""


def first_failure(run: Run) -> Stream | None:
    """The rank to blame: one with an error of its own, else one that vanished, else the first to lose its peers."""
    crashed = sorted(
        (s for s in run.all_streams if s.end and s.end.how == "crashed"), key=lambda s: (s.end and s.end.time) or 0
    )
    own = [stream for stream in crashed if stream.end and not stream.end.communicating]
    vanished = sorted((stream for stream in run.streams if stream.end is None), key=lambda s: bool(s.status.inside))
    # A launcher's own process fails last, with a summary of what its workers raised.
    workers_first = sorted(own, key=lambda stream: stream not in run.streams)
    if workers_first and (workers_first[0] in run.streams or not (vanished or len(crashed) > len(own))):
        return workers_first[0]
    return next(iter([*vanished, *crashed]), None)

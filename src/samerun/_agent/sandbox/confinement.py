"""Put this process under the strongest protection that the machine offers, the same for all processes of a run."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path

from samerun._agent.sandbox import temporary, tools
from samerun._agent.sandbox.outgoing import clients
from samerun._core.jobs import Sandbox
from samerun._core.overlay import Layout, Level, Plan

CHOICE = "SAMERUN_SANDBOX"
MARK = "SAMERUN_CONFINED"
_SYSTEM = ("/dev", "/proc", "/sys")
_MEMORY = Path("/dev/shm")
# What libraries keep there, often by the thousand.
_SHARED_MEMORY = ("nccl-", "psm_", "sem.", "torch_")


class Unconfined(Exception):
    """The process must not go on."""


def confine(job: Sandbox, env: MutableMapping[str, str]) -> Plan:
    """A process that inherited its confinement keeps it. `env` gets what its children need."""
    layout = Layout(job.overlay)
    plan = layout.read_plan()
    if plan is None or not _is_confined(layout, plan, env):
        layout.temporary.mkdir(parents=True, exist_ok=True)
        with _alone(layout):
            if plan := layout.read_plan():
                _follow(layout, plan, job)
            else:
                layout.write_plan(plan := _begin(layout, job, env))
        env.pop(MARK, None)
    # Also for a process that has started itself again with the environment that it was first given.
    if env.get(MARK) != str(layout.folder):
        env.update({**plan.variables, MARK: str(layout.folder)})
    return plan


def levels(env: Mapping[str, str]) -> list[Level]:
    """Those to try, strongest first."""
    offered = {"linux": [Level.NAMESPACE, Level.LANDLOCK], "darwin": [Level.MACOS]}.get(sys.platform, [])
    by_name = {level.value: level for level in (*offered, Level.PYTHON)}
    if not (name := env.get(CHOICE)):
        return list(by_name.values())
    if name not in by_name:
        raise Unconfined(f"{CHOICE} is {name!r}, but must be one of {', '.join(by_name)}.")
    return [by_name[name]]


def _is_confined(layout: Layout, plan: Plan, env: Mapping[str, str]) -> bool:
    if plan.level is Level.NAMESPACE:
        return layout.inside.exists()
    # The mark alone is not enough: srun hands the environment to processes that are not its children.
    return plan.level is Level.PYTHON or (env.get(MARK) == str(layout.folder) and _refuses_writes())


def _refuses_writes() -> bool:
    probe = Path(f"/tmp/samerun-{os.urandom(6).hex()}")
    try:
        probe.mkdir()
    except OSError:
        return True
    probe.rmdir()
    return False


@contextlib.contextmanager
def _alone(layout: Layout) -> Iterator[None]:
    with (layout.folder / "lock").open("a") as lock:
        # A file system that has no locks holds no kernel overlay either, and only that needs one.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _begin(layout: Layout, job: Sandbox, env: Mapping[str, str]) -> Plan:
    project, scratch = Path.cwd(), temporary.make_short_path(layout)
    given = [Path(folder).resolve() for folder in job.passthrough]
    caches = [cache for cache in tools.caches(env) if not project.is_relative_to(cache)]
    direct = [*_SYSTEM, *map(str, [layout.folder, *given, *caches])]
    # People copy their data sets there.
    in_memory = [str(path) for path in _MEMORY.glob("*") if not path.name.startswith(_SHARED_MEMORY)]
    for level in levels(env):
        try:
            plan = Plan(level, direct, str(project), in_memory, [], {}, env.get("TMPDIR"))
            plan = _enter(layout, plan, job, env)
        except OSError as error:
            failure = f"{CHOICE} is {level.value!r}, which this machine does not offer ({error.strerror})."
        else:
            writable = [*plan.direct, *plan.mounted]
            variables = tools.variables(env, writable, scratch / layout.for_programs.name)
            return plan._replace(variables=variables | clients.gated(layout.gates, env))
    raise Unconfined(failure)


def _follow(layout: Layout, plan: Plan, job: Sandbox) -> None:
    try:
        if plan.level is Level.NAMESPACE:
            from samerun._agent.sandbox.kernel import namespace

            if namespace.join(layout):
                _guard_automounts(plan)
                return
        lost = set(plan.mounted).difference(_enter(layout, plan, job, os.environ).mounted)
        # Another program may have removed a folder of its own meanwhile.
        if any(Path(folder).exists() for folder in lost):
            raise Unconfined("The overlays of this run's earlier processes could not be mounted again.")
    except OSError as error:
        raise Unconfined(f"Cannot join the sandbox of this run's other processes: {error.strerror}.") from error


def _enter(layout: Layout, plan: Plan, job: Sandbox, env: Mapping[str, str]) -> Plan:
    """Returns the plan with what the kernel has made of it."""
    if plan.level is Level.PYTHON:
        return plan
    from samerun._agent.sandbox.kernel import landlock, mounts, namespace, seatbelt

    if plan.level is not Level.NAMESPACE:
        (landlock if plan.level is Level.LANDLOCK else seatbelt).restrict(plan.direct)
        return plan
    likely = (plan.project, env.get("HOME") or "/", env.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp", *plan.in_memory)
    wanted = [Path(folder).resolve() for folder in (*plan.mounted, *likely) if os.access(f"{folder}/", os.X_OK)]
    templates = {Path(path).resolve(): Path(copy).resolve() for path, copy in job.templates.items()}
    mounted = namespace.create(layout, lambda: mounts.arrange(layout, wanted, list(map(Path, plan.direct)), templates))
    return _guard_automounts(plan._replace(mounted=mounted))


def _guard_automounts(plan: Plan) -> Plan:
    """A folder that is automounted during the run arrives writable."""
    from samerun._agent.sandbox.kernel import landlock, mounts

    if not mounts.has_automounts(mounts.mounts()):
        return plan
    try:
        landlock.restrict([*plan.direct, *plan.mounted])
    except OSError:
        return plan._replace(has_open_automounts=True)
    return plan

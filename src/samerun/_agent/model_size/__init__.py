"""Builds a library's models small under `--shrink`, and stops a run whose models will not fit the machine."""

from samerun._agent.model_size import building, for_diffusers, for_timm, for_transformers, memory
from samerun._core.jobs import ModelSize


def install(job: ModelSize) -> None:
    building.job = job
    if job.memory:
        memory.install()
    for library in (for_transformers, for_diffusers, for_timm):
        library.install()

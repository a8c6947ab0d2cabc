"""Choose the parts of the stand-in that this machine needs."""

import torch

from samerun._agent.emulation.gpu import (
    amp,
    batchnorm,
    cuda_api,
    dataparallel,
    distributed,
    for_frameworks,
    generators,
    legacy,
    requests,
    shared_gpus,
    switch,
    tracking,
)


def install() -> None:
    # Counting does not start CUDA, so the script can still fork, or choose its visible devices.
    switch.present = torch.cuda.device_count()
    on_cpu = (tracking, generators, legacy, cuda_api, amp, for_frameworks)
    for part in (requests, distributed, batchnorm, dataparallel, *((shared_gpus,) if switch.present else on_cpu)):
        part.install()
    requests.keep_recognisable()

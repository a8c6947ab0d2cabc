"""A script that is written with `samerun.invariant` has nothing to find, and nothing to cure."""

import pytest
from verdicts import assert_same

SCRIPT = """
    import random
    import torch, torch.distributed as dist
    from torch import nn
    from samerun import invariant

    class Points(torch.utils.data.Dataset):
        rows = torch.randn(100, 6, generator=torch.Generator().manual_seed(0))
        def __len__(self):
            return len(self.rows)
        def __getitem__(self, index):
            return self.rows[index] + 0.1 * torch.randn(6), self.rows[index]

    dist.init_process_group("gloo")
    invariant.seed(0)
    net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), invariant.Dropout(0.2), nn.Linear(12, 6))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in invariant.Loader(Points(), 16, epochs=3, accumulation=2):
        for x, y in step.accumulate(model):
            noisy = x + random.random() * invariant.randn(x.shape)
            step.mean((model(noisy) - y).square().mean(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("fix", [False, True])
def test_no_finding(check_script, fix):
    result = check_script(SCRIPT, fix=fix)
    assert_same(result)
    assert not any(notice.startswith("Remedy") for notice in result.notices)

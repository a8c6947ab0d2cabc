"""Correct scripts stay correct under the cure, and it says what it leaves alone."""

from pathlib import Path

from verdicts import alarms, assert_clean

GENERATED = Path(__file__).with_name("correct_scripts.py").read_text()

UNKNOWN = """
    import json, random
    import numpy as np, torch, torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    rows = torch.randn(32, 6, generator=torch.Generator().manual_seed(0))
    seen = {"sizes": [], "layers": [], "masks": [], "noise": [], "order": []}

    def collate(samples):
        seen["sizes"].append([random.choice(range(1000)) for _ in range(2)])
        masks = torch.rand(len(samples), 6)
        return torch.stack(samples), masks

    model = nn.parallel.DistributedDataParallel(nn.Linear(6, 6))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(rows, 8 // world, sampler=DistributedSampler(rows, shuffle=False), collate_fn=collate)
    for epoch in range(2):
        for x, masks in loader:
            noise = np.random.normal(size=(len(x), 6)).astype("float32")
            seen["layers"].append(torch.rand(4).tolist())
            seen["masks"].append(masks.tolist()), seen["noise"].append(noise.tolist())
            optimizer.zero_grad()
            (model(x * masks + torch.from_numpy(noise)) - x).square().mean().backward()
            optimizer.step()
    print("RESULT", json.dumps({**seen, "weights": model.module.weight.flatten().tolist()}), flush=True)
    dist.barrier()
    dist.destroy_process_group()
"""

COMPILED = """
    import json, torch, torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    torch.manual_seed(1)
    rows, graphs = torch.randn(48, 6), []
    net = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.5), nn.Linear(16, 6))
    compiled = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    model = nn.parallel.DistributedDataParallel(compiled)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    noises = []
    for x in DataLoader(rows, 8 // dist.get_world_size(), sampler=DistributedSampler(rows)):
        noises.append(torch.randn_like(x))
        optimizer.zero_grad()
        (model(x + noises[-1]) - x).square().mean().backward()
        optimizer.step()
    print("RESULT", json.dumps({"graphs": len(graphs), "noise": noises[0].tolist()}), flush=True)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_generated_correct_scripts_keep_their_invariants(train):
    assert train(GENERATED, "3", "48", cured=False)[0] == [[], []]
    assert train(GENERATED, "3", "48")[0] == [[], []]


def test_what_a_run_cannot_show_waits_for_a_check(check_script, train, tmp_path):
    cured, said = train(UNKNOWN)
    assert cured == train(UNKNOWN, cured=False)[0]
    for draw in ("`choice` at train.py:14", "`rand` at train.py:15", "`normal` at train.py:23"):
        assert f"{draw} is left alone" in said

    result = check_script(UNKNOWN, fix=True, replay=False, keep=tmp_path / "kept")
    assert_clean(result)
    assert "removed shared-noise, shared-augmentation" in result.notices[0]
    (first, second), _ = train(UNKNOWN, like=tmp_path / "kept")
    assert (first["sizes"], first["layers"]) == (second["sizes"], second["layers"])
    assert all(
        one != other for name in ("masks", "noise") for one, other in zip(first[name], second[name], strict=True)
    )


def test_compiled_code_stays_compiled_and_a_check_promises_no_cure_for_it(check_script, train):
    (first, second), said = train(COMPILED)
    assert first["graphs"] == 1
    assert first["noise"] != second["noise"]
    assert "no remedy reaches a draw inside `torch.compile`" in said
    result = check_script(COMPILED, fix=True, replay=False)
    assert alarms(result) == ["shared-noise"]
    assert "dropout masks" in result.findings[0].message

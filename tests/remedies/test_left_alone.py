"""What ranks must share stays shared, what cannot be keyed still differs, and what may be meant is not touched."""

DRAWS = """
    import json, random
    import numpy as np, torch, torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    seen = {}
    def note(name, value):
        seen.setdefault(name, []).append(value.tolist() if hasattr(value, "tolist") else value)

    class Synthetic(Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            return torch.randn(3, generator=torch.Generator().manual_seed(index)), index

    class Cropped(Dataset):
        def __len__(self):
            return 4
        def __getitem__(self, index):
            return crops.random()

    def collate(samples):
        rows = torch.stack([row for row, _ in samples])
        return rows, [index for _, index in samples], random.random(), torch.rand(rows.shape)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.recurrent = nn.Linear(3, 4), nn.GRU(4, 8, 2, dropout=0.5, batch_first=True)
        def forward(self, x):
            note("layer to drop", torch.rand([]))
            with torch.random.fork_rng():
                note("rewound", nn.functional.dropout(torch.ones(len(x), 32)))
            note("dropout", nn.functional.dropout(torch.ones(len(x), 32)))
            note("recurrent", self.recurrent(torch.ones(len(x), 2, 4))[0])
            return self.recurrent(self.layer(x)[:, None])[0]

    model = nn.parallel.DistributedDataParallel(Net())
    own = nn.Parameter(torch.full((5,), float(rank)))
    head = nn.ParameterList([own])
    optimizer = torch.optim.SGD([*model.parameters(), own], 0.0)
    loader = DataLoader(Synthetic(), 4, sampler=DistributedSampler(Synthetic()), collate_fn=collate)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        note("order", list(loader.sampler))
        for x, indices, size, masks in loader:
            note("size in collate", size), note("masks in collate", masks)
            note("samples", [[index, row] for index, row in zip(indices, x.tolist())])
            note("size", random.choice(range(1000)))
            note("permutation", torch.randperm(4))
            note("global noise", torch.randn(2 * len(x), 3))
            note("numpy", np.random.normal(size=(len(x), 2)))
            note("gamma", torch.distributions.Gamma(torch.ones(len(x)), 1.0).sample())
            (model(x).sum() + own.square().sum()).backward()
            note("gradient noise", torch.randn_like(model.module.layer.weight.grad))
            optimizer.step()
        crops = random.Random(5)
        with torch.no_grad():
            note("validation", torch.cat(list(DataLoader(Cropped(), 2))))
    for (x,) in DataLoader(torch.utils.data.TensorDataset(torch.randn(8, 3) + rank), 4):
        note("own data set", torch.randn(len(x), 3))
        model(x).sum().backward()
        optimizer.step()
    note("own weights", own)
    print("RESULT", json.dumps(seen), flush=True)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_only_the_draws_for_samples_change(train):
    (first, second), said = train(DRAWS)
    (plain, _), _ = train(DRAWS, cured=False)
    for name in ("layer to drop", "size", "size in collate", "permutation", "global noise", "gradient noise"):
        assert first[name] == second[name], name
        assert first[name][0] != first[name][2], name
    for name in ("dropout", "recurrent", "numpy", "gamma", "masks in collate", "own data set"):
        assert all(one != other for one, other in zip(first[name], second[name], strict=True)), name
        assert first[name][0] != first[name][1], name
    assert first["rewound"] == first["dropout"]
    for name in ("order", "samples", "validation"):
        assert first[name] == plain[name], name
    assert (first["own weights"], second["own weights"]) == ([[0.0] * 5], [[1.0] * 5])
    assert "`gru` at train.py" in said
    assert "cannot be keyed by sample" in said
    assert "unsynced" not in said
    assert "repeated-order" not in said

"""Generates correct training runs, each with something that must hold, and reports those where it does not.

Arguments: a seed, and how many runs. Sizes are drawn so that a draw's length is often the batch's by chance.
"""

import copy
import gc
import json
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler

GENERATORS = {
    "RandomState": lambda seed: np.random.RandomState(seed),
    "default_rng": lambda seed: np.random.default_rng(seed),
    "Random": lambda seed: random.Random(seed),
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
SHARED_DRAWS = {
    "uniform_": lambda n: torch.empty(n).uniform_(),
    "rand": lambda n: torch.rand(n),
    "dropout": lambda n: F.dropout(torch.ones(n)),
    "a dropout module": lambda n: nn.Dropout()(torch.ones(n)),
    "bernoulli": lambda n: torch.full((n,), 0.5).bernoulli(),
    "randint": lambda n: torch.randint(2, (n,)).float(),
    "numpy": lambda n: torch.tensor(np.random.rand(n), dtype=torch.float32),
    "python": lambda n: torch.tensor([random.random() for _ in range(n)]),
    "a distribution": lambda n: torch.distributions.Uniform(0.0, 1.0).sample((n,)),
}


def uniform(generator):
    return float(torch.rand((), generator=generator) if isinstance(generator, torch.Generator) else generator.random())


def ranks_agree(values):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, values)
    return all(other == values for other in everyones)


class Made(Dataset):
    def __init__(self, rows, make, **attributes):
        self.rows, self.make = rows, make
        vars(self).update(attributes)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.make(self, self.rows[index])


class Run:
    def __init__(self, choices):
        self.choices, self.said = choices, []
        self.batch = self.pick([1, 2, 4, 6])
        self.width = self.pick([self.batch, self.batch, 5])
        self.rows = torch.randn(6 * self.batch, self.width)
        self.seen = []

    def pick(self, options):
        choice = self.choices.choice(list(options))
        self.said.append(choice)
        return options[choice] if isinstance(options, dict) else choice

    def loader(self, data, **options):
        return DataLoader(data, self.batch, sampler=DistributedSampler(data), **options)

    def fit(self, loss, *loaders, reshuffle=True, before_epoch=None, after_backward=None):
        loaders = loaders or [self.loader(self.rows)]
        net = nn.Sequential(nn.Linear(self.width, self.width), nn.Dropout(0.1))
        model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.01)
        for epoch in range(2):
            for loader in loaders if reshuffle else ():
                loader.sampler.set_epoch(epoch)
            if before_epoch:
                before_epoch()
            for batches in zip(*loaders, strict=True):
                optimizer.zero_grad()
                loss(model, *batches).square().mean().backward()
                if after_backward:
                    after_backward(net)
                optimizer.step()
        return net


def paired_generators(run):
    make, seed = run.pick(GENERATORS), run.pick([0, dist.get_rank()])
    where, workers = run.pick(["one data set", "two loaders", "the collate function"]), run.pick([0, 0, 1])

    def loss(model, *batches):
        image, mask = batches if len(batches) == 2 else batches[0]
        run.seen.append(torch.equal(image, mask))
        return model(image)

    def scaled(data, row):
        return row * uniform(data.first)

    if where == "two loaders":
        run.fit(loss, *(run.loader(Made(run.rows, scaled, first=make(seed)), num_workers=workers) for _ in range(2)))
        return all(run.seen)
    is_late = where == "the collate function"
    pair = lambda data, row: (scaled(data, row), row if is_late else row * uniform(data.second))  # noqa: E731
    data = Made(run.rows, pair, first=make(seed), second=make(seed))

    def collate(pairs):
        images, masks = zip(*pairs, strict=True)
        return torch.stack(images), torch.stack([mask * uniform(data.second) if is_late else mask for mask in masks])

    run.fit(loss, run.loader(data, collate_fn=collate, num_workers=workers))
    return all(run.seen)


def paired_draws_in_the_loop(run):
    how = run.pick(["two generators", "a seed", "a saved state"])
    first, second = (torch.Generator().manual_seed(3) if how == "two generators" else None for _ in range(2))

    def loss(model, x):
        seed, state = len(run.seen), torch.get_rng_state()
        if how == "a seed":
            torch.manual_seed(seed)
        image = x * torch.rand(len(x), 1, generator=first) + torch.randn(x.shape, generator=first)
        if how != "two generators":
            torch.manual_seed(seed) if how == "a seed" else torch.set_rng_state(state)
        mask = x * torch.rand(len(x), 1, generator=second) + torch.randn(x.shape, generator=second)
        run.seen.append(torch.equal(image, mask))
        return model(image)

    run.fit(loss)
    return all(run.seen)


def an_epoch_that_is_replayed(run):
    """As where a teacher's outputs are kept by position."""
    augmentation = run.pick({"none": lambda _, row: row, "torch": lambda _, row: row * torch.rand(())})
    noise = run.pick({"none": lambda x: x, "randn_like": lambda x: x + torch.randn_like(x), "dropout": F.dropout})

    def loss(model, x):
        run.seen.append(noise(x).tolist())
        return model(x)

    loader = run.loader(Made(run.rows, augmentation))
    run.fit(loss, loader, reshuffle=False, before_epoch=lambda: torch.manual_seed(5))
    return run.seen[:3] == run.seen[3:]


def layer_drop(run):
    draw, use = run.pick(SHARED_DRAWS), run.pick(["a list", "a condition", "a factor", "a factor, and a list later"])

    def loss(model, x):
        kept, hidden = draw(run.batch * run.layers), model(x)
        for keep in kept.tolist() if use == "a list" else kept:
            hidden = hidden + keep * hidden.tanh() if "factor" in use else hidden.tanh() if keep > 0.5 else hidden
        run.seen.append(kept.tolist() if "later" in use else kept)
        return hidden

    run.layers = run.pick([1, 1, 2])
    run.fit(loss)
    return ranks_agree([list(map(float, kept)) for kept in run.seen])


def one_mask_for_all_rows(run):
    draw = run.pick(SHARED_DRAWS)

    def loss(model, x):
        run.seen.append(draw(run.width))
        return model(x) * run.seen[-1]

    run.fit(loss)
    return ranks_agree([mask.tolist() for mask in run.seen])


def noise_for_weights(run):
    where = run.pick(["forward", "dropped weights", "gradients", "weights"])

    def loss(model, x):
        weight = model.module[0].weight
        if where == "forward":
            run.seen.append(torch.randn_like(weight * 2))
            return model(x) + x @ (weight + run.seen[-1])
        run.seen.append(F.dropout(weight * 2) if where == "dropped weights" else weight.clone())
        return model(x) + F.linear(x, run.seen[-1])

    def after_backward(net):
        for tensor in net.parameters() if where in ("gradients", "weights") else ():
            (tensor.grad if where == "gradients" else tensor.data).add_(0.01 * torch.randn(tensor.shape))

    net = run.fit(loss, after_backward=after_backward)
    return ranks_agree([tensor.tolist() for tensor in (*run.seen, *net.parameters())])


def a_generator_that_ranks_share(run):
    generator = torch.Generator().manual_seed(11)

    def loss(model, x):
        run.seen.append(torch.randn(x.shape, generator=generator))
        return model(x + run.seen[-1])

    run.fit(loss)
    return ranks_agree([noise.tolist() for noise in run.seen])


def sizes_for_a_batch(run):
    draw, count = run.pick(SHARED_DRAWS), run.pick([2, run.batch])
    where = run.pick(["the collate function", "every batch's first sample"])

    def collate(rows):
        return torch.stack([row for row, _ in rows]), draw(count) if "collate" in where else rows[-1][1]

    def make(data, row):
        if "sample" in where and not data.made % run.batch:
            data.size = draw(count)
        data.made += 1
        return row, data.size

    def loss(model, batch):
        run.seen.append(batch[1].tolist())
        return model(batch[0])

    run.fit(loss, run.loader(Made(run.rows, make, made=0, size=None), collate_fn=collate))
    return ranks_agree(run.seen)


def recomputed_activations(run):
    """The gradient is that of the forward pass that was made."""
    drawn_outside, reentrant = run.pick([True, False]), run.pick([True, False])

    def block(hidden, scale):
        scale = torch.rand(len(hidden), 1) if scale is None else scale
        return F.dropout(hidden * scale + hidden * torch.rand(())) * torch.randn(hidden.shape)

    def loss(model, x):
        probe = (x + 5).detach().requires_grad_()
        made = checkpoint(block, probe, torch.rand(len(x), 1) if drawn_outside else None, use_reentrant=reentrant)
        probe.register_hook(lambda gradient: run.seen.append(torch.allclose(gradient * probe, made, atol=1e-5)))
        run.extra = made.sum()
        return (model(x).square().mean() + run.extra + 1e4).sqrt()

    run.fit(loss)
    return len(run.seen) == 6 and all(run.seen)


def labels_that_were_read(run):
    """Numbers that have left their tensor cannot be changed with it."""
    read = run.pick({"tolist": lambda t: t.tolist(), "numpy": lambda t: t.numpy().tolist(), "a copy": copy.deepcopy})

    def loss(model, x):
        turns = torch.randint(1, 100, (len(x),))
        labels, turned = read(turns), x * turns[:, None]
        run.seen.append(torch.equal(turned, x * torch.as_tensor(labels)[:, None]))
        return model(turned / 100)

    run.fit(loss)
    return all(run.seen)


def transformed_code(run):
    """A traced function draws anew in each call."""
    how, traced = run.pick(["vmap", "a trace", "a thread"]), []

    def noisy(x):
        return x + torch.randn_like(x)

    def loss(model, x):
        if how == "a trace":
            traced[:] = traced or [torch.jit.trace(noisy, x, check_trace=False)]
            run.seen.append(traced[0](x) - x)
        elif how == "vmap":
            run.seen.append(torch.vmap(noisy, randomness="different")(x) - x)
        else:
            with ThreadPoolExecutor(1) as pool:
                run.seen.append(pool.submit(noisy, x).result() - x)
        return model(x + run.seen[-1])

    run.fit(loss)
    return not any(torch.allclose(run.seen[0], later, atol=1e-4) for later in run.seen[1:])


def folds_are_freed(run):
    data = [Made(run.rows, lambda _, row: row + torch.rand(())) for _ in range(3)]
    kept = [weakref.ref(run.fit(lambda model, x: model(x), run.loader(fold))) for fold in data]
    folds, data = list(map(weakref.ref, data)), None
    gc.collect()
    return max(sum(held() is not None for held in group) for group in (kept, folds)) <= 1


KINDS = (
    paired_generators, paired_draws_in_the_loop, an_epoch_that_is_replayed, layer_drop, one_mask_for_all_rows,
    noise_for_weights, a_generator_that_ranks_share, sizes_for_a_batch, recomputed_activations, labels_that_were_read,
    transformed_code, folds_are_freed,
)  # fmt: skip


def as_another_script(function):
    """A place in the code is judged once, so each run needs places of its own."""
    code = function.__code__

    def renamed(code):
        inner = tuple(renamed(one) if isinstance(one, type(code)) else one for one in code.co_consts)
        return code.replace(co_name=f"{code.co_name}_{random.SystemRandom().getrandbits(40)}", co_consts=inner)

    return type(function)(renamed(code), globals())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    choices, broken = random.Random(int(sys.argv[1])), []
    for number in range(int(sys.argv[2])):
        random.seed(number), np.random.seed(number), torch.manual_seed(number)
        kind, run = KINDS[number % len(KINDS)], Run(choices)
        if not as_another_script(kind)(run):
            broken.append([kind.__name__, *run.said])
    print("RESULT", json.dumps(broken), flush=True)
    dist.barrier()
    dist.destroy_process_group()

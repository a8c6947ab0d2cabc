import textwrap

import pytest
from programs import PARTS, lines
from verdicts import assert_clean, assert_names

STREAM = """
class Rows(IterableDataset):
    def __iter__(self):
        return itertools.islice(zip(X, Y), {start}, None, {stride})
dataset = Rows()
"""
PLAIN_LOADER = {"loader": "loader = DataLoader(dataset, batch)", "epoch": "pass"}
SHUFFLED_LOADER = {"loader": "loader = DataLoader(dataset, batch, shuffle=True)", "epoch": "pass"}
EVALUATE = """
model.eval()
held = TensorDataset(held_x, held_y)
totals = torch.zeros(2)
with torch.no_grad():
    for x, y in DataLoader(held, 8, sampler={sampler}):
        totals += torch.tensor([(net(x).argmax(1) == y).sum(), len(y)])
{reduce}
model.train()
"""
BY_STRIDE = "range(rank, len(held), world)"
PADDED = "DistributedSampler(held, shuffle=False)"


def without_a_loader(order):
    loop = "for x, y in ((X[rows], Y[rows]) for rows in order[rank::world].split(batch)):"
    return {"loader": "", "epoch": f"order = {order}", "loop": loop}


def test_a_loader_without_a_distributed_sampler_duplicates_samples(observe):
    assert_names(observe(**SHUFFLED_LOADER), "duplicate-samples", "DataLoader")


def test_a_stream_that_ignores_the_rank_duplicates_samples(observe):
    finding = assert_names(
        observe(dataset=STREAM.format(start=0, stride=1), **PLAIN_LOADER), "duplicate-samples", "DataLoader"
    )
    assert "islice" in finding.fix


@pytest.mark.parametrize(
    "parts",
    [
        {"dataset": STREAM.format(start="rank", stride="world"), **PLAIN_LOADER},
        {"dataset": "dataset = TensorDataset(X[:233].sign(), Y[:233])"},
        {
            "loader": "loader = DataLoader(dataset, batch, sampler=RandomSampler(dataset, True, 240 // world))",
            "epoch": "pass",
        },
        {
            "dataset": "dataset = TensorDataset(X[:235], Y[:235])",
            "loader": "sampler = DistributedSampler(dataset, drop_last=True)\n"
            "loader = DataLoader(dataset, batch, sampler=sampler, drop_last=world > 1)",
        },
        {"dataset": "dataset = TensorDataset(X.chunk(world)[rank], Y.chunk(world)[rank])", **SHUFFLED_LOADER},
        without_a_loader("torch.randperm(240, generator=source)"),
        {
            "loader": "sampler = DistributedSampler(dataset, shuffle=False)\n"
            "loader = DataLoader(dataset, batch, sampler=sampler)"
        },
    ],
    ids=[
        "sharded stream",
        "equal rows and padding",
        "replacement",
        "drop_last",
        "own shards",
        "no loader",
        "unshuffled",
    ],
)
def test_correct_ways_to_divide_the_data(observe, parts):
    assert_clean(observe(**parts))


def test_sharding_twice_misses_samples(observe):
    result = observe(dataset="dataset = TensorDataset(X[rank::world], Y[rank::world])")
    assert "50%" in assert_names(result, "missing-samples", "DataLoader").message


def test_without_set_epoch_the_order_repeats_on_both_sides(observe):
    finding = assert_names(observe(epoch="pass"), "repeated-order", "in loader")
    assert "set_epoch" in finding.fix
    assert "has the same fault" in finding.evidence.values()


def test_an_order_that_only_repeats_from_a_later_epoch(observe):
    longer = "dataset, epochs = TensorDataset(X, Y), 4"
    stuck = observe(dataset=longer, epoch="sampler.set_epoch(epoch if world == 1 else min(epoch, 2))")
    assert "after the first 2" in assert_names(stuck, "repeated-order", "in loader").message
    assert_clean(observe(dataset=longer, epoch="sampler.set_epoch(min(epoch, 2))"))


def test_a_repeated_order_is_found_without_a_loader(observe):
    order = "torch.randperm(240, generator=torch.Generator().manual_seed(epoch * (world == 1)))"
    assert_names(observe(**without_a_loader(order)), "repeated-order", "model(x)")


@pytest.mark.parametrize(
    ("parts", "at"),
    [
        (without_a_loader("torch.randperm(240)"), "randperm"),
        ({"loader": PARTS["loader"].replace("world, rank", "seed=rank")}, "DistributedSampler"),
        ({"dataset": "dataset, _ = random_split(TensorDataset(X, Y), [192, 48])"}, "random_split"),
    ],
)
def test_a_seed_for_each_rank_breaks_the_split(observe, parts, at):
    assert_names(observe(**parts), "split-mismatch", at)


def test_statistics_of_each_shard_change_the_inputs(observe):
    dataset = """
    X = X + torch.linspace(-3, 3, 240)[:, None]
    own = X.chunk(world)[rank]
    dataset = TensorDataset((own - own.mean(0)) / own.std(0), Y.chunk(world)[rank])
    """
    assert_names(observe(dataset=dataset, **SHUFFLED_LOADER), "input-mismatch", "DataLoader")


def test_reduced_statistics_differ_only_by_rounding(observe):
    dataset = """
    own = X.chunk(world)[rank]
    total = own.sum(0)
    dist.all_reduce(total)
    dataset = TensorDataset(own - total / 240, Y.chunk(world)[rank])
    """
    assert_clean(observe(dataset=dataset, **SHUFFLED_LOADER))


UNEVEN = {
    "dataset": "dataset = Subset(TensorDataset(X, Y), [range(240), range(144), range(144, 240)][rank + world - 1])"
}


def test_a_rank_that_runs_out_of_batches_explains_the_crash(observe):
    finding = assert_names(observe(**UNEVEN, **PLAIN_LOADER), "uneven-steps", "in loader")
    assert "finished after 16 steps" in finding.evidence["rank 1"]


def test_uneven_inputs_under_join_are_correct(observe):
    wrap = "model = DDP(net)\nstack = contextlib.ExitStack()"
    result = observe(
        **UNEVEN,
        loader=PLAIN_LOADER["loader"],
        wrap=wrap,
        epoch="stack.enter_context(model.join())",
        end="stack.close()",
    )
    assert_clean(result)


def test_a_sharded_evaluation_without_a_reduction_is_partial(observe):
    finding = assert_names(observe(end=EVALUATE.format(sampler=BY_STRIDE, reduce="")), "partial-evaluation", "held")
    assert "23 of 45" in finding.message


def test_a_sharded_evaluation_without_a_loader_is_partial(observe):
    end = "net.eval()\nwith torch.no_grad():\n    print(net(held_x[rank::world]).mean())\nnet.train()"
    assert_names(observe(end=end), "partial-evaluation", "held_x")


def test_padding_that_is_counted_is_a_warning(observe):
    result = observe(end=EVALUATE.format(sampler=PADDED, reduce="dist.all_reduce(totals)"))
    assert "46 samples where there are 45" in assert_names(result, "partial-evaluation", "all_reduce").message


def test_whole_and_reduced_evaluations_are_correct(observe):
    whole = EVALUATE.format(sampler="None", reduce="")
    assert_clean(observe(end=lines(EVALUATE.format(sampler=BY_STRIDE, reduce="dist.all_reduce(totals)"), whole)))


def test_a_sharded_evaluation_that_outgrows_the_record_is_not_passed(observe):
    end = EVALUATE.format(sampler=BY_STRIDE, reduce="").replace("held, 8", "held, 2000")
    end = end.replace("held_x, held_y", "held_x.repeat(1100, 1), held_y.repeat(1100)")
    result = observe(end="if epoch:\n" + textwrap.indent(end, "    "))
    assert [check.name for check in result.checks if check.blocks_proof] == ["partial-evaluation"]

"""The judge, the shrinker and the script, with the CPU as the device and a faulty function as its kernel."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from samerun._agent.operators import scripts
from samerun._agent.operators.auditing import _on_the_cpu, public_name
from samerun._agent.operators.calls import CPU, Call
from samerun._agent.operators.judging import Wrong, judge
from samerun._agent.operators.shrinking import shrink
from samerun._core.operators import FAILURE


def call_of(function, *args, **kwargs):
    return Call.of(public_name(function), function, args, kwargs)


def device_with(kernel):
    return lambda call: dataclasses.replace(call, function=kernel).run(CPU)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.made, self.left_out = [], set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if (name := public_name(func)) and any(isinstance(arg, torch.Tensor | list) for arg in args):
            self.made.append(Call.of(name, func, args, kwargs or {}))
        else:
            self.left_out.add(func.__name__)
        return func(*args, **(kwargs or {}))


def run_script(script, kernel=None):
    """Its last call of `run` is the device's, which is where `kernel` takes the operator's place."""
    definitions, _, last = script.source.partition("\nfound = ")
    names = {"print": lambda *args, **kwargs: None}
    with torch.enable_grad(), torch.random.fork_rng(devices=[]), pytest.MonkeyPatch.context() as patch:
        exec(definitions, names)
        if kernel:
            patch.setattr(*kernel)
        exec(f"found = {last}", names)


def test_every_call_of_a_training_step_can_be_repeated_and_written_as_a_script():
    torch.manual_seed(0)
    table, conv, norm, lstm = nn.Embedding(9, 4), nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5), nn.LSTM(4, 4)
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    optimizer = torch.optim.AdamW(table.parameters(), foreach=True)
    tokens = torch.randint(9, (3, 5))
    with Calls() as calls:
        x = block(lstm(F.relu(norm(conv(table(tokens))), inplace=True))[0])
        x = 1 - x[:, 1:, None].transpose(0, 1) ** 2 @ torch.eye(4)
        x[0] = 0.5
        x += x.masked_fill(x > 0, -math.inf).sigmoid()
        x = torch.cat([x.max(dim=1).values, torch.linalg.vector_norm(x, dim=1)])
        loss = F.cross_entropy(torch.einsum("abc->ac", x).softmax(-1, dtype=torch.float32), torch.arange(8) % 4)
        loss.register_hook(lambda gradient: None)
        loss.backward()
        optimizer.step()
    assert {"backward", "register_hook"} <= calls.left_out
    names = {call.name.rpartition(".")[2] for call in calls.made}
    assert {"lstm", "batch_norm", "__setitem__", "einsum", "vector_norm", "_foreach_addcdiv_", "__pow__"} <= names
    for call in calls.made:
        assert judge(call, lambda made: made.run(CPU)) is None, call.name
        outcome = call.run(CPU, torch.float64)
        for key in list(outcome)[:1] + list(outcome)[-1:]:
            run_script(scripts.standalone(call, Wrong(key, 1.0, 1e-4, 1.0), CPU))


@pytest.mark.parametrize("seed", range(5))
def test_sums_in_another_order_are_rounding(seed):
    torch.manual_seed(seed)
    x, weight = (10.0**seed * torch.randn(8, 2000, requires_grad=True) for _ in range(2))
    backwards = device_with(lambda x, weight: (x[:, None] * weight).flip(-1).cumsum(-1)[..., -1])
    assert judge(call_of(F.linear, x, weight), backwards) is None
    shortened = device_with(lambda x, weight: F.linear(x.bfloat16().float(), weight))
    assert judge(call_of(F.linear, x, weight), shortened).key == ("", None)


def test_random_calls_are_not_judged_and_leave_the_generator_alone():
    before = torch.get_rng_state()
    assert judge(call_of(F.dropout, torch.ones(50), p=0.5), device_with(lambda x, p: x)) is None
    assert torch.equal(before, torch.get_rng_state())


def test_a_wrong_result_is_shrunk_to_made_up_inputs():
    real = F.embedding_bag

    def floored(words, table, **options):
        return real(words, table, **options).clamp(min=-math.inf if table.requires_grad else 0)

    torch.manual_seed(0)
    words, table = torch.randint(120, (16, 6)), torch.randn(120, 8).log_softmax(1)
    assert judge(call_of(real, words, table.clone().requires_grad_(), mode="max"), device_with(floored)) is None
    call = call_of(real, words, table, mode="max")
    small, wrong = shrink(call, judge(call, device_with(floored)), device_with(floored))
    script = scripts.standalone(small, wrong, CPU)
    assert sum(operand.values.numel() for operand in small.operands) <= 4
    assert not script.holds_data and torch.__version__ in script.source and len(script.source.splitlines()) < 30
    run_script(script)
    with pytest.raises(AssertionError, match=FAILURE):
        run_script(script, (F, "embedding_bag", floored))


def test_a_gradient_that_is_wrong_on_one_real_value_keeps_that_value_and_says_so():
    def kinked(x):
        return torch.where(x == 0.123, x.detach(), x).tanh()

    x = torch.linspace(-1, 1, 400)
    x[317] = 0.123
    call = call_of(torch.tanh, x.view(20, 20).t().requires_grad_())
    wrong = judge(call, device_with(kinked))
    assert wrong.key == ("", 0)
    small, wrong = shrink(call, wrong, device_with(kinked))
    script = scripts.standalone(small, wrong, CPU)
    assert small.operands[0].values.numel() == 1
    assert script.holds_data and "HOLDS YOUR DATA: x0" in script.source
    with pytest.raises(AssertionError, match=FAILURE):
        run_script(script, (torch, "tanh", kinked))


def test_nan_counts_only_where_the_cpu_has_none():
    call = call_of(torch.log, torch.tensor([-1.0, 0.0, 2.0]))
    assert judge(call, device_with(torch.log)) is None
    assert judge(call, device_with(lambda x: (x - 3).log())).error == math.inf


def test_the_cpu_takes_a_call_over_with_its_gradient_and_its_side_effects():
    weight = torch.tensor([1.0, -2.0], requires_grad=True)
    x = weight * 3
    assert _on_the_cpu(F.relu, (x,), {"inplace": True}, CPU) is x
    best = _on_the_cpu(torch.max, (x,), {"dim": 0}, CPU)
    best.values.backward()
    assert x.tolist() == [3, 0] and weight.grad.tolist() == [3, 0] and best.indices == 0

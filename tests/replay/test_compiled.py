"""torch.compile is a factor of its own."""

import pytest
from programs import program
from verdicts import assert_names, assert_same, part

thorough = pytest.mark.thorough

NET = """
    class Gate(nn.Module):
        def forward(self, x):
            return FAULT if torch.compiler.is_compiling() else x.tanh()
    net = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.2), nn.Linear(16, 16), Gate(), nn.Linear(16, 3))
"""
MIXED = 'with torch.autocast("cpu"):\n    loss = F.cross_entropy(model(x), y)'


@pytest.fixture
def compile_candidate(check_script):
    def run(fault="x.tanh()", backend="aot_eager", **settings):
        wrap = f"model = torch.compile(DDP(net), backend={backend!r}) if world > 1 else net"
        return check_script(program(net=NET.replace("FAULT", fault), wrap=wrap, loss=MIXED), **settings)

    return run


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=thorough)])
def test_a_compiled_step_that_is_the_eager_one(compile_candidate, backend):
    result = compile_candidate(backend=backend)
    assert_same(result)
    assert "the candidate's first 3 also compiled" in part(result, "step").extent


def test_the_module_whose_output_differs_is_named(compile_candidate):
    assert (
        "the output of `3` (Gate)"
        in assert_names(compile_candidate("1.01 * x.tanh()"), "compile-mismatch", "Gate()").message
    )


@thorough
def test_so_is_one_near_which_only_the_gradient_differs(compile_candidate):
    result = compile_candidate("x.tanh() + 0.01 * (x - x.detach())")
    assert "just after `2` (Linear)" in assert_names(result, "compile-mismatch", "nn.Linear(16, 16)").message


@thorough
def test_the_report_says_that_it_was_left_out(compile_candidate):
    result = compile_candidate("1.01 * x.tanh()", compiled=False)
    assert result.verdict == "same" and "only run eagerly" in " ".join(result.notices)

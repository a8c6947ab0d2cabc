"""A slice of benchmarks/generated_programs.py."""

import pytest
from replay.generated import generate
from verdicts import alarms, assert_same

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("seed", range(3))
def test_no_correct_program_is_accused(check_script, seed):
    made = generate(seed, faulty=False)
    assert_same(check_script(made.source, n=made.processes))


@pytest.mark.parametrize("seed", range(3))
def test_no_faulty_program_is_called_the_same(check_script, seed):
    made = generate(seed, faulty=True)
    assert alarms(check_script(made.source, n=made.processes)) == [made.code]

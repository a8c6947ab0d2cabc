import math
import random

import pytest

from samerun._driver.bisecting.search import Search


def line(length):
    return {node: [node - 1] for node in range(1, length + 1)}


def searched(history, has_change, broken=()):
    search, tried = Search(history), []
    while (node := search.next()) is not None:
        tried.append(node)
        search.tell(node, None if node in broken else has_change(node))
    assert len(set(tried)) == len(tried)
    return search.suspects, tried


@pytest.mark.parametrize("length", [1, 2, 3, 30, 32, 100])
def test_a_line_takes_the_fewest_tries(length):
    for planted in range(1, length + 1):
        suspects, tried = searched(line(length), planted.__le__)
        assert suspects == [planted]
        assert len(tried) <= math.ceil(math.log2(length))


def test_with_merges_and_broken_commits_only_those_beside_the_change_stay_suspects():
    generator = random.Random(0)
    for _ in range(300):
        history = {node: generator.sample(range(node), min(node, generator.choice([1, 1, 2]))) for node in range(1, 25)}
        history[25] = [node for node in history if not any(node in parents for parents in history.values())]
        planted = generator.randint(1, 25)
        changed = {planted}
        for node, parents in history.items():
            changed |= {node} if changed.intersection(parents) else set()
        broken = set(generator.sample(range(1, 25), generator.choice([0, 3, 12])))
        suspects, _ = searched(history, changed.__contains__, broken)
        assert planted in suspects
        assert set(suspects[:-1]) <= broken


def test_a_broken_stretch_is_left_behind_quickly():
    suspects, tried = searched(line(100), (90).__le__, broken=range(30, 70))
    assert suspects == [90]
    assert len(tried) <= 9

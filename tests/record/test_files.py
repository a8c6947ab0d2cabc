import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun import checking
from samerun.errors import SamerunError
from samerun.record import reader, schema
from samerun.record.columns import pack, unpack
from samerun.record.writer import Writer
from samerun.settings import Settings

STEPS = 6


def write(folder):
    writer = Writer(folder, "process")
    writer.add(schema.Process(pid=1, host="node", started=0.0, command="train.py", torch="2"))
    writer.add(schema.Optimizer(0, "SGD", -1, -1, [], [], built_in=True))
    for index in range(STEPS):
        writer.add(schema.Samples(None, index, 2, index, fields=[pack([index, 100 + index])]))
        writer.add(schema.Step(index, 0, index, 2 * index + 2, [0.1], 2, 1))
        writer.flush()
    writer.add(schema.End("finished", 1.0))
    writer.flush()
    writer.set_status(schema.Status(STEPS, STEPS, 2 * STEPS, ended="finished"))
    return writer.path


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("record"))
    return path, path.read_bytes()


def test_what_is_written_is_read(tmp_path):
    stream = reader.read_stream(write(tmp_path))
    assert stream.steps[-1] == schema.Step(STEPS - 1, 0, STEPS - 1, 2 * STEPS, [0.1], 2, 1)
    assert unpack(stream.training[1].fields[0]) == (1, 101)
    assert stream.finished


def test_a_file_that_is_cut_anywhere_opens_as_far_as_it_goes(sample):
    path, content = sample
    counts = []
    for length in range(len(content)):
        path.write_bytes(content[:length])
        stream = reader.read_stream(path)
        counts.append(len(stream.steps) if stream else 0)
        assert not (stream and stream.finished)
    assert counts == sorted(counts)
    assert set(counts) == set(range(STEPS + 1))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=3))
def test_a_damaged_file_gives_only_samerun_errors_and_never_a_finding(sample, edits):
    path, content = sample
    for place, removed, inserted in edits:
        start = place % len(content)
        content = content[:start] + inserted + content[start + removed :]
    path.write_bytes(content)
    with contextlib.suppress(SamerunError):
        assert checking.report([path.parent], Settings()).findings == ()


def test_a_newer_format_is_refused_with_both_numbers(tmp_path):
    path = write(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"format 1", b"format 9", 1))
    with pytest.raises(SamerunError, match="format 9, and this samerun reads up to format 1"):
        reader.read_run(tmp_path)


def test_a_folder_without_a_record_is_named(tmp_path):
    with pytest.raises(SamerunError, match="holds no record"):
        reader.read_run(tmp_path)
    with pytest.raises(SamerunError, match="is not a folder"):
        reader.read_run(tmp_path / "absent")


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    with write(tmp_path).open("ab") as file:
        file.truncate(reader.LARGEST_FILE + 1)
    with pytest.raises(SamerunError, match="at most 256 MB"):
        reader.read_run(tmp_path)

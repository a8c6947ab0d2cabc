import contextlib
import resource
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun._agent.recorder.writer import Writer
from samerun._core.errors import SamerunError
from samerun._core.record import layout, schema
from samerun._core.record.layout import pack, unpack
from samerun._driver import checking
from samerun._driver.records import reader
from samerun._driver.settings import Settings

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


def test_a_file_whose_end_never_reached_the_disk_opens_as_far_as_it_goes(sample):
    path, content = sample
    for length in range(len(content) - 150, len(content) - 2):
        path.write_bytes(content[:length].ljust(len(content), b"\0"))
        stream = reader.read_stream(path)
        assert stream.steps and not stream.finished


def test_a_disk_that_has_room_again_does_not_damage_the_file(tmp_path):
    writer = Writer(tmp_path, "process")
    writer.add(schema.Process(pid=1, host="node", started=0.0, command="train.py", torch="2"))
    writer.flush()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (writer.path.stat().st_size + 12, limits[1]))
    try:
        with pytest.raises(OSError):
            writer.add(schema.Note("topic", "lost"))
            writer.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.add(schema.Note("fault", "the recorder turned itself off, after half a frame"))
    writer.flush()
    assert reader.read_stream(writer.path).process.command == "train.py"


def framed(text):
    payload = zlib.compress(text)
    head = layout.TITLE + b"1\n" + b"{}".ljust(layout.STATUS_WIDTH - 1) + b"\n"
    return head + layout.FRAME.pack(len(payload), zlib.crc32(payload)) + payload


def test_a_last_line_that_is_cut_off_is_left_out(tmp_path):
    process = b'["Process",{"pid":1,"host":"","started":0,"command":"a.py","torch":"2"}]\n'
    (tmp_path / "a.samerun").write_bytes(framed(process + b'["End",{"how":"fini'))
    stream = reader.read_stream(tmp_path / "a.samerun")
    assert (stream.process.command, stream.end) == ("a.py", None)


def test_the_attribute_files_of_macos_are_no_records(tmp_path):
    path = write(tmp_path)
    path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X        ")
    assert reader.read_run(tmp_path).finished


def test_ever_fewer_of_very_many_steps_are_read_but_each_measured_one_and_the_last(tmp_path):
    writer = Writer(tmp_path, "process")
    writer.add(schema.Process(pid=1, host="node", started=0.0, command="train.py", torch="2"))
    writer.add(schema.Optimizer(0, "SGD", -1, -1, [], [], built_in=True))
    for index in range(40_000):
        writer.add(schema.Step(index, 0, index, index, [0.1], 1, 1, update=0.5 if index == 39_001 else None))
    writer.flush()
    run = reader.read_run(tmp_path)
    indices = [step.index for step in run.first.steps]
    assert indices[:32_768] == list(range(32_768))
    assert len(indices) < 33_100 and 39_001 in indices and indices[-1] == 39_999
    assert "ever fewer" in run.notes()[0]


@pytest.mark.parametrize(
    ("text", "times", "message"), [(b"[]\n", 4_000_001, "over 4,000,000 events"), (b" ", 65 << 20, "over 64 MB")]
)
def test_a_small_file_that_unpacks_past_a_limit_is_refused(tmp_path, text, times, message):
    (tmp_path / "a.samerun").write_bytes(framed(text * times))
    with pytest.raises(SamerunError, match=message):
        reader.read_run(tmp_path)


def test_the_writer_stops_where_the_reader_would_refuse(tmp_path, monkeypatch):
    for module in ("samerun._agent.recorder.writer", reader.__name__):
        monkeypatch.setattr(f"{module}.MOST_EVENTS", 10)
    with pytest.raises(OSError, match="largest size"):
        write(tmp_path)
    assert len(reader.read_run(tmp_path).first.steps) == 4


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
        file.truncate(layout.LARGEST_FILE + 1)
    with pytest.raises(SamerunError, match="at most 256 MB"):
        reader.read_run(tmp_path)

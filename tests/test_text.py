import pytest

from samerun._core.errors import SamerunError
from samerun._driver.launch.placeholders import expand_template
from samerun._driver.text import decode

TEXTS = ["a", "n = 2\r\n", "ñ=1", "x = '€5'\n", "µ: 3 ± 1°\n", "# “quoted” \N{EN DASH} naïve\n", "a,b\n1,2\n\x1a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_files_come_out_right(encoding):
    assert [decode(text.encode(encoding)) for text in TEXTS] == TEXTS


def test_either_byte_order_and_an_empty_file():
    assert decode("\ufeff名前: 1".encode("utf-16-be")) == "名前: 1"
    assert decode(b"") == ""


@pytest.mark.parametrize(
    ("start", "encoding"),
    [
        ("é", "utf-8"),
        ("\ufeffé", "utf-8"),
        ("\ufeff名", "utf-16-le"),
        ("\ufeffé", "utf-16-be"),
        ("é€", "cp1252"),
        ("、名前", "shift_jis"),
    ],
)
def test_a_template_keeps_every_byte_but_its_placeholders(tmp_path, start, encoding):
    (file := tmp_path / "c.yaml").write_bytes(f"{start}: {{seed}}\r\nbatch: {{8/n}}\n".encode(encoding))
    assert expand_template(file, n=2, seed=7) == f"{start}: 7\r\nbatch: 4\n".encode(encoding)


def test_a_template_that_is_empty_or_cannot_be_read_as_text(tmp_path):
    (file := tmp_path / "c.yaml").touch()
    assert expand_template(file) == b""
    file.write_bytes("{seed}".encode("utf-16-le"))
    with pytest.raises(SamerunError, match="UTF-16 with no byte-order mark"):
        expand_template(file, seed=7)

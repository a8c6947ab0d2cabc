import pytest

from samerun.text import decode

TEXTS = ["a", "n = 2\r\n", "ñ=1", "x = '€5'\n", "µ: 3 ± 1°\n", "# “quoted” \N{EN DASH} naïve\n", "a,b\n1,2\n\x1a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_files_come_out_right(encoding):
    assert [decode(text.encode(encoding)) for text in TEXTS] == TEXTS


def test_either_byte_order_and_an_empty_file():
    assert decode("\ufeff名前: 1".encode("utf-16-be")) == "名前: 1"
    assert decode(b"") == ""

from samerun._driver.rules import explanations
from samerun.cli import main


def test_the_list_has_every_code_and_each_is_explained_in_full(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["rule"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if line[:1].isalpha()] == list(explanations())
    assert max(map(len, lines)) <= 80
    for code, text in explanations().items():
        assert main(["rule", code]) == 0
        assert capsys.readouterr().out.split() == [f"{code}:", *text.split()]


def test_an_unknown_code(capsys):
    assert main(["rule", "shared-nois"]) == 2
    assert "Did you mean `shared-noise`?" in capsys.readouterr().err

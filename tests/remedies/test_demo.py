import contextlib

from verdicts import assert_names, assert_same

from samerun._driver import demo


def test_the_demo_finds_cures_and_proves(warm_launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "Launcher", lambda: contextlib.nullcontext(warm_launcher))
    shown = []
    demo.run(shown.append, print)
    found, cured = shown
    assert_names(found, "shared-noise", "manual_seed(42)")
    assert_same(cured)
    assert "dropout (on, keyed by sample)" in cured.proof["neutralised"]
    assert not list(tmp_path.iterdir())

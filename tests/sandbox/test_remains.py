import json

from samerun._core.overlay import Layout
from samerun._driver.launch import overlays


def test_settling_follows_no_link_that_the_script_left(tmp_path):
    layout, theirs, link = Layout(tmp_path / "overlay"), tmp_path / "theirs", (tmp_path / "out").relative_to("/")
    for folder in (theirs, layout.files / link.parent, layout.mounted_files / link):
        folder.mkdir(parents=True)
    (theirs / "weights").write_text("the user's")
    (layout.files / link).symlink_to(theirs)
    (layout.mounted_files / link / "stale").touch()
    layout.downloads.write_text(json.dumps([f"/{link}/weights", None]))
    overlays.settle(layout.folder)
    assert [path.name for path in theirs.iterdir()] == ["weights"]
    assert not (tmp_path / "out").exists()

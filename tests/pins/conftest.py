import pytest

from samerun._driver import checking
from samerun._driver.launch import script_command
from samerun._driver.settings import Settings


class Recipes:
    def __init__(self, folder, launcher):
        self.folder, self.launcher = folder, launcher

    def _command(self, source, n):
        (self.folder / "train.py").write_text(source)
        return script_command([str(self.folder / "train.py")], n)

    def pin(self, source, n=1, name="recipe.pin", **settings):
        """The pin, which its own command is proved against."""
        result = checking.pin(self._command(source, n), self.folder / name, Settings(**settings), None, self.launcher)
        assert result.verdict == "same", result.coverage
        return self.folder / name

    def check(self, pin, source, n=1, **settings):
        settings = Settings(try_fixes=False, **settings)
        return checking.check(pin, self._command(source, n), settings, launcher=self.launcher)


@pytest.fixture(scope="module")
def recipes(warm_launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield Recipes(folder, warm_launcher)

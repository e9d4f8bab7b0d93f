"""Named sets of settings. Each is a TOML file here whose first line describes it."""

from pathlib import Path

from qfleet.common.errors import UsageError, unknown
from qfleet.common.settings import Settings, read_file

_FILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def descriptions() -> dict[str, str]:
    return {name: path.read_text().partition("\n")[0].removeprefix("# ") for name, path in _FILES.items()}


def load(name: str) -> Settings:
    if not isinstance(name, str) or name not in _FILES:
        raise UsageError(unknown("preset", str(name), _FILES))
    return {"preset": name} | read_file(_FILES[name])

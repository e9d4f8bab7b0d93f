import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("qfleet", "actors", "common", "learner", "replay_server")


def test_the_wheel_holds_the_whole_tree_and_runs_beside_a_users_common_py(tmp_path):
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    tree = {
        str(path.relative_to(source) if folder == "qfleet" else "qfleet" / path.relative_to(source))
        for folder in FOLDERS
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", "dist", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(*Path("dist").glob("*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == tree
        wheel.extractall("site")

    Path("common.py").write_text(
        "import gymnasium, qfleet.common\n"
        "def make_env():\n"
        f"    assert qfleet.common.__file__.startswith({str(tmp_path / 'site')!r})\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    code = "import sys; sys.path.insert(0, 'site'); from qfleet.cli.main import main; main()"
    train = ["train", "common:make_env", "--steps", "1200", "--in-process"]
    done = subprocess.run([sys.executable, "-P", "-c", code, *train], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "25 updates" in done.stdout

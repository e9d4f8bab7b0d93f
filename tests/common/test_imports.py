import gc
import os
import re
import subprocess
import sys

import pytest

from qfleet.common.imports import quick_import


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_rests_during_an_import_and_is_left_as_it_was(tmp_path, monkeypatch, collecting):
    (tmp_path / f"probe_{collecting}.py").write_text("import gc; collected = gc.isenabled()")
    monkeypatch.syspath_prepend(tmp_path)
    (gc.enable if collecting else gc.disable)()
    try:
        assert quick_import(f"probe_{collecting}").collected is False
        with pytest.raises(ModuleNotFoundError):
            quick_import("no_such_probe")
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only on Linux")
@pytest.mark.parametrize(("users", "spins"), [({}, 3000), ({"GOMP_SPINCOUNT": "7"}, 7)])
def test_torchs_idle_threads_spin_briefly_unless_the_user_says_otherwise(users, spins):
    code = "import os, qfleet; qfleet.train; print(os.environ.get('GOMP_SPINCOUNT'))"
    environment = os.environ | users | {"OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
    assert done.stdout.strip() == str(users.get("GOMP_SPINCOUNT"))


SWEEP = """
import qfleet
qfleet.sweep("CartPole-v1", steps=2, in_process=True, eval_episodes=1, progress=False)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only on Linux")
def test_they_do_so_in_the_runs_of_a_sweep():
    environment = os.environ | {"OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run([sys.executable, "-c", SWEEP], env=environment, capture_output=True, text=True, check=True)
    spins = re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)
    assert len(spins) > 1 and set(spins) == {"3000"}

"""Help is quick, and an import has no effects. Both are judged by what a new process loads."""

import subprocess
import sys

import pytest

import octjax
from octjax.commands.flags import COMMANDS

# rich is the one library that is light enough.
HEAVY = """
import sys
def heavy(before=set(sys.modules)):
    loaded = {name.partition(".")[0] for name in sys.modules.keys() - before}
    return sorted(loaded - sys.stdlib_module_names - {"octjax", "rich"})
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_octjax_loads_no_library_and_so_starts_no_backend():
    assert python("-c", f"{HEAVY}import octjax; dir(octjax); print(heavy())") == "[]\n"


def test_no_commands_help_loads_a_heavy_library():
    asking = f"""
from contextlib import suppress
from octjax.__main__ import main
for words in {[[], *(name.split() for name in COMMANDS)]}:
    with suppress(SystemExit):
        main([*words, "--help"])
print(heavy())
"""
    printed = python("-c", HEAVY + asking)
    assert all(f"usage: octjax {name} " in printed for name in COMMANDS)
    assert printed.splitlines()[-1] == "[]"


def test_predict_loads_nothing_that_only_training_or_a_report_needs():
    loaded = python("-c", "import sys, octjax; octjax.predict; print(*sys.modules)").split()
    assert "flax" in loaded
    assert not {"grain", "orbax", "matplotlib", "sklearn", "scipy.optimize", "scipy.stats"} & set(loaded)


def test_the_package_runs_as_a_module():
    assert python("-m", "octjax", "--version") == f"octjax {octjax.__version__}\n"


def test_a_shortened_flag_is_refused(cli, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("inspect visits.csv --js")
    assert "unrecognized arguments: --js" in capsys.readouterr().err

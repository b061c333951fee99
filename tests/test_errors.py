"""Every error and warning has a code for its cause."""

import ast
import re
import warnings
from pathlib import Path

import pytest
from causes import refused, warned

from octjax.errors import BadOption, InputError, OctjaxWarning, warn

ROOT = Path(__file__).parents[1]
WITHOUT_A_DEFAULT = ("InputError", "TrainingError", "OctjaxWarning", "warn")


def uncoded(source):
    """The lines that give no code. One that is passed on, as `error.code`, counts."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in WITHOUT_A_DEFAULT:
            code = getattr(node.args[1], "value", None) if len(node.args) == 2 else ""
            if isinstance(code, str) and not re.fullmatch(r"(?!other$)[a-z\d]+(-[a-z\d]+)*", code):
                yield node.lineno


def test_every_place_gives_a_code():
    sample = 'warn("A.")\nwarn("A.", "other")\nwarn("A.", "A b")\nwarn("A.", "a-b")\nwarn("A.", error.code)'
    assert list(uncoded(sample)) == [1, 2, 3]
    files = [*ROOT.glob("octjax/**/*.py"), *ROOT.glob("configs/*.py")]
    assert files and not [f"{file}:{line}" for file in files for line in uncoded(file.read_text("utf-8"))]


def test_a_subclass_has_a_code_unless_it_is_given_another():
    assert (BadOption("No.").code, BadOption("No.", "inner").code) == ("bad-option", "inner")


@pytest.mark.parametrize("expected", [("another", "row 7"), ("a-cause", "row 8")])
def test_the_helpers_check_the_code_and_the_facts(expected):
    with pytest.raises(AssertionError), refused(*expected):
        raise InputError("Mend row 7.", "a-cause")
    with pytest.raises(AssertionError), warned(*expected):
        warnings.warn(OctjaxWarning("Mend row 7.", "a-cause"), stacklevel=1)


def test_a_warning_that_was_not_expected_is_passed_on():
    with warned("second"), warned("first"):
        warn("One.", "first")
        warn("Two.", "second")

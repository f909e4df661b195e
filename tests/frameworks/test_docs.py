"""The programs in docs/frameworks.md run."""

import pytest

from tests.test_docs import FRAMEWORKS, programs, run_as_a_reader_would
from tests.test_docstrings import docstrings_in, public_modules


@pytest.mark.parametrize("program", programs([FRAMEWORKS]))
def test_a_program_on_the_frameworks_page_runs(program, tmp_path):
    assert "Traceback" not in run_as_a_reader_would(program, tmp_path).stderr


def test_every_public_call_of_a_framework_has_a_docstring():
    documented = docstrings_in(public_modules(of_frameworks=True))
    assert len(documented) > 30
    assert [place for place, has_one in documented.items() if not has_one] == []

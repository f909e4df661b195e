"""The programs in docs/frameworks.md run."""

import pytest

from tests.test_docs import FRAMEWORKS, programs, run_as_a_reader_would


@pytest.mark.parametrize("program", programs([FRAMEWORKS]))
def test_a_program_on_the_frameworks_page_runs(program, tmp_path):
    assert "Traceback" not in run_as_a_reader_would(program, tmp_path).stderr

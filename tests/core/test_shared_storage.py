"""The check that every node sees a folder, while nodes go."""

import pytest
from msgspec import structs

from sunglint.core import session, shared_storage
from sunglint.exceptions import RayTaskError


@pytest.fixture
def check(cluster, tmp_path, monkeypatch):
    """`check(before)` calls `before(node_id, function)` for the function to run on each node."""
    engine = session.engine()
    apart = structs.replace(engine.capabilities, shared_disk=False)
    monkeypatch.setattr(engine, "capabilities", apart)

    def check(before):
        def run_on_node(node_id, function, path):
            return shared_storage._run_on_node(node_id, before(node_id, function), path)

        shared_storage.require_shared_folder(tmp_path, "The folder", run_on_node=run_on_node)

    return check


@pytest.mark.parametrize("engine", ["embedded"], indirect=True, scope="session")
def test_a_node_that_is_lost_during_the_check_is_left_out_and_any_other_error_is_raised(
    cluster, check
):
    def lose_it(node_id, function):
        if node_id == doomed:
            cluster.remove_node(doomed)
        return function

    doomed = cluster.add_node()
    check(lose_it)
    with pytest.raises(RayTaskError, match="ZeroDivisionError"):
        check(lambda node_id, function: lambda path: 1 / 0)
    with pytest.raises(ValueError, match="on this machine but not on"):
        check(lambda node_id, function: lambda path: False)

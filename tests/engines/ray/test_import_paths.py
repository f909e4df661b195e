"""Which of the driver's folders Ray's workers import from."""

from sunglint.engines.ray.shipping import import_paths


def test_a_second_copy_of_sunglint_is_not_put_ahead_of_the_one_in_use(tmp_path, monkeypatch):
    project, copy = tmp_path / "project", tmp_path / "copy"
    for folder in (project, copy):
        (folder / "sunglint").mkdir(parents=True)
        monkeypatch.syspath_prepend(folder)
    (copy / "sunglint" / "__init__.py").touch()
    assert {str(project), str(copy)} & set(import_paths()) == {str(project)}

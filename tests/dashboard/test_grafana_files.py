"""`sunglint metrics export`: what it writes, and what it leaves alone."""

import enum
import json
import subprocess
import sys
import typing

import pytest
import yaml

import sunglint
from sunglint.cli import main
from sunglint.dashboard._grafana.dashboards import dashboards
from sunglint.dashboard._grafana.model import to_grafana
from sunglint.dashboard._grafana.promql import Series
from sunglint.history.training_runs import ENDS
from sunglint.metrics.definitions import train
from sunglint.train.callback import State

CONFIG = "prometheus/prometheus.yml"
TARGET = ("--target", "127.0.0.1:8080")


def export(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["metrics", "export", *map(str, arguments)])
    return ended.value.code


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def targets(folder):
    (job,) = yaml.safe_load((folder / CONFIG).read_text())["scrape_configs"]
    return job["static_configs"][0]["targets"]


def test_the_target_is_the_running_sessions_unless_it_is_given(
    tmp_path, monkeypatch, start, capsys
):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path / "home"))  # Other tests' sessions are live.
    assert export(tmp_path) == 1
    assert "--target 127.0.0.1:8080" in capsys.readouterr().err
    start(metrics_export_port=0)
    url = sunglint.init(ignore_reinit_error=True).metrics_url
    assert export(tmp_path) == 0
    assert [f"http://{each}/metrics" for each in targets(tmp_path)] == [url]
    assert export(tmp_path, "--target", "http://0.0.0.0:1/metrics", "--target", "[::1]:2") == 0
    assert targets(tmp_path) == ["127.0.0.1:1", "[::1]:2"]


@pytest.mark.parametrize(
    "bad",
    [
        ("--target", "8080"),
        ("--target", "localhost:0"),
        ("--target", "localhost:65536"),
        ("--target", "localhost:1\n- other:2"),
        ("--scrape-interval", "nan"),
        ("--prometheus-url", "localhost:9090"),
        ("--token-file", "\udcff"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(tmp_path, bad):
    assert export(tmp_path / "new", *TARGET, *bad) == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_file_that_is_anothers_or_edited_stops_the_export(tmp_path, capsys, exported_before):
    if exported_before:
        assert export(tmp_path, *TARGET) == 0
    (tmp_path / CONFIG).parent.mkdir(exist_ok=True)
    (tmp_path / CONFIG).write_text("mine")
    before = contents(tmp_path)
    assert export(tmp_path, "--target", "localhost:1") == 1
    assert f"an export's: {CONFIG}. Choose" in capsys.readouterr().err
    assert contents(tmp_path) == before
    assert export(tmp_path, "--target", "localhost:1", "--force") == 0
    assert targets(tmp_path) == ["localhost:1"]


def test_a_tilde_is_the_home_and_a_missing_token_or_a_file_in_the_way_is_named(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert export("~/new", *TARGET, "--token-file=~/token") == 0
    assert f"credentials_file: {tmp_path}/token\n" in (tmp_path / "new" / CONFIG).read_text()
    assert f"no file '{tmp_path}/token' yet" in capsys.readouterr().err
    assert export(tmp_path / "new" / CONFIG, *TARGET) == 1
    assert "Not a directory. Choose another folder." in capsys.readouterr().err


def test_grafana_is_told_the_folder_as_it_is_spelled(tmp_path):
    folder = tmp_path / "$HOME: 'é' #\n- x"
    assert export(folder, *TARGET) == 0
    text = (folder / "grafana/provisioning/dashboards/sunglint.yml").read_text()
    (provider,) = yaml.safe_load(text)["providers"]
    assert provider["options"] == {"path": f"{tmp_path}/$$HOME: 'é' #\n- x/grafana/dashboards"}
    assert sorted(each.name for each in (folder / "grafana/dashboards").iterdir()) == [
        f"sunglint-{name}.json" for name in ("core", "data", "serve", "train")
    ]


def test_the_export_needs_no_library(tmp_path):
    absent = ["numpy", "pyarrow", "sunglint.data", "sunglint.serve", "sunglint.train"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from sunglint.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "metrics", "export", tmp_path, *TARGET]
    subprocess.run(command, check=True)
    assert targets(tmp_path) == ["127.0.0.1:8080"]


def test_a_query_cannot_name_a_tag_that_its_metric_lacks():
    with pytest.raises(ValueError, match="train_goodput_ratio has no tag zone"):
        Series(train.GOODPUT).level("zone")
    with pytest.raises(ValueError, match="train_goodput_ratio has no tag zone"):
        Series(train.GOODPUT).where("zone", "=", "a")


def test_the_state_panel_knows_every_state_of_a_live_run():
    assert {*train.LIVE_STATES, *ENDS} == set(State.__members__)


def unknown_to_sdk(ours, theirs, path=""):
    """The paths in `ours` that were lost or changed on the way through the SDK's models."""
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if not isinstance(ours, dict) or not isinstance(theirs, dict):
        return [] if ours == theirs else [path]
    found = (unknown_to_sdk(ours[key], theirs.get(key), f"{path}/{key}") for key in ours)
    return [each for paths in found for each in paths]


def check_enums(model):
    """The SDK's decoder takes any value for an enum."""
    if isinstance(model, list | dict):
        for each in model.values() if isinstance(model, dict) else model:
            check_enums(each)
    elif hasattr(model, "to_json"):
        for name, hint in typing.get_type_hints(type(model)).items():
            if (value := getattr(model, name)) is not None:
                for kind in (hint, *typing.get_args(hint)):
                    if isinstance(kind, enum.EnumMeta):
                        kind(value)
                check_enums(value)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs Python 3.11")
@pytest.mark.parametrize("dashboard", dashboards(), ids=lambda each: each.name)
def test_grafanas_sdk_knows_every_key_choice_and_unit(dashboard):
    from grafana_foundation_sdk.cog import encoder, plugins, runtime
    from grafana_foundation_sdk.models import prometheus, units
    from grafana_foundation_sdk.models.dashboard import Dashboard

    def unknown_in(document):
        check_enums(model := Dashboard.from_json(document))
        return unknown_to_sdk(document, json.loads(encoder.JSONEncoder().encode(model)))

    plugins.register_default_plugins()
    ours = json.loads(json.dumps(to_grafana(dashboard)))
    assert unknown_in(ours) == []
    for panel in Dashboard.from_json(ours).panels:
        # What the SDK has no model for, it would pass through unread.
        assert runtime.panelcfg_config(panel.type_val) is not None
        assert {type(target) for target in panel.targets} == {prometheus.Dataquery}
        assert panel.field_config.defaults.unit in vars(units).values()

    ours["panels"][0]["options"]["legend"]["place"] = "left"
    assert unknown_in(ours) == ["/panels/0/options/legend/place"]
    ours["panels"][0]["options"]["legend"]["placement"] = "middle"
    with pytest.raises(ValueError, match="middle"):
        unknown_in(ours)

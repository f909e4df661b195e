"""Serve's YAML, Train's and Data's options, and runtime_env."""

import dataclasses
import json
import math
import pickle

import msgspec
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from sunglint import data, train
from sunglint.core.environment import as_dict, parse_environment, unmet_requirements
from sunglint.serve._files.config import check_config
from sunglint.serve._files.document import ConfigError, read_document
from sunglint.serve._replay import settings
from tests.fuzz.fuzzing import DEEP, altered, fuzz, may_refuse, scalars, spliced, texts, values

ENVIRONMENT = {"env_vars": {"A": "b"}, "working_dir": ".", "py_modules": ["."], "pip": ["rich>=1"]}
AUTOSCALING = {"max_replicas": 4, "upscale_delay_s": 1, "policy": {"policy_kwargs": {"a": 1}}}
SERVE = {
    "proxy_location": "HeadOnly",
    "http_options": {"port": 8000, "host": "127.0.0.1", "request_timeout_s": 5},
    "logging_config": {"log_level": "INFO", "logs_dir": "logs", "encoding": "JSON"},
    "applications": [
        {
            "name": "words",
            "route_prefix": "/words",
            "import_path": "main:app",
            "runtime_env": ENVIRONMENT,
            "args": {"size": 1},
            "deployments": [
                {"name": "A", "num_replicas": "auto", "autoscaling_config": AUTOSCALING},
                {"name": "B", "ray_actor_options": {"memory": "2e9", "resources": {"x": 1}}},
            ],
        }
    ],
}
YAML_PIECES = st.binary(max_size=2) | st.sampled_from(
    [
        *(b"\n", b"\t", b" ", b": ", b"- ", b"? ", b"[", b"{", b'"', b"\n---\n", b"\xff\xfe"),
        *(b"&a ", b"*a ", b"<<: ", b"!!int ", b"!!bool ", b"!!timestamp ", b"!!set ", b"!!float "),
        *(b"!!binary ", b"!!omap ", b"!!python/name:os.sep ", b".nan", b"2025-02-30", b"0x_"),
        *(b'"\\ud800"', b'"\\UFFFFFFFF"', b'"\\0"', b"1:" * 3000 + b"1", b"0x" + b"f" * 5000),
    ]
)
APP = b"applications:\n- import_path: main:app\n  "


def aliases(levels, template):
    lines = (template.format(n=n, ten=", ".join([f"*a{n - 1}"] * 10)) for n in range(1, levels))
    return f"args: {{a0: &a0 {{x: 1}}, {', '.join(lines)}}}\n  name: *a{levels - 1}".encode()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "serve.yaml"


def check_serve_file(file, content):
    file.write_bytes(content)
    with may_refuse(ConfigError, naming="serve.yaml"):
        config = check_config(read_document(str(file)))
        assert len(config.applications) == len(config.document.data["applications"])
        for app in config.applications:
            # These go to other processes, and `serve config` shows the entry.
            msgspec.msgpack.encode([app.name, app.route_prefix, app.runtime_env])
            yaml.safe_dump(pickle.loads(pickle.dumps(app)).entry)


def test_the_config_that_the_others_damage_is_valid(file):
    file.write_text(yaml.safe_dump(SERVE))
    assert [app.name for app in check_config(read_document(str(file))).applications] == ["words"]


def test_an_emoji_that_json_has_escaped_is_one_character(file):
    file.write_text(json.dumps({"greeting": "\N{WAVING HAND SIGN}"}))
    assert read_document(str(file)).data == {"greeting": "\N{WAVING HAND SIGN}"}


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        (b"name: {{ app }}", "Quote text"),
        ("args:\n    size:\N{NO-BREAK SPACE}1".encode(), "no-break space"),
        (b"name: 2025-02-30", "'2025-02-30' is not a valid timestamp"),
        (aliases(12, "a{n}: &a{n} [{ten}]"), "aliases repeat more than 4 MiB"),
    ],
)
def test_a_fault_that_yaml_words_badly_is_explained_with_its_line(file, ending, said):
    file.write_bytes(APP + ending)
    with pytest.raises(ConfigError, match=f"serve.yaml:3: .*{said}"):
        check_config(read_document(str(file)))


@fuzz
@given(spliced([yaml.safe_dump(SERVE).encode(), APP + b"name: a"], YAML_PIECES) | st.binary())
@example(APP + aliases(12, "a{n}: &a{n} [{ten}]"))
@example(APP + aliases(12, "a{n}: &a{n} {{<<: [{ten}]}}"))
@example(APP + b"args: &a {self: *a}")
@example(APP + b"args: " + b"[" * DEEP)
@example(APP + b"name: !!bool maybe")
@example(APP + b"name: !!timestamp noon")
@example(APP + b"name: !!int ''")
@example(APP + b"name: 0x" + b"f" * 5000)
@example(APP + b'name: "\\ud800"')
@example(APP + b'name: "\\UFFFFFFFF"')
@example(b"applications: !!omap [a: 1]")
def test_a_damaged_serve_file_is_read_or_its_place_is_named(file, content):
    check_serve_file(file, content)


@fuzz
@given(altered(SERVE, keys=scalars))
@example({"applications": [], "http_options": {"self": 1}})
@example({"applications": [{"import_path": "a:b", "autoscaling_policy": {"self": 1}}]})
def test_a_serve_file_with_wrong_values_is_read_or_its_place_is_named(file, config):
    check_serve_file(file, yaml.safe_dump(config, sort_keys=False).encode())


@fuzz
@given(spliced([b"{min_replicas: 2, max_ongoing_requests: 3}"], YAML_PIECES))
@example(b"{self: 1}")
@example(b"{a: !!bool maybe}")
@example(b"{" + aliases(12, "a{n}: &a{n} [{ten}]").replace(b"\n  name", b", min_replicas") + b"}")
def test_a_replays_inline_config_is_read_or_refused(content):
    text = "{" + content[1:].decode(errors="surrogateescape")
    with may_refuse(TypeError, ValueError):
        config, _ = settings.checked(*settings.read_config(text, None, None), 1.0)
        assert 0 <= config.min_replicas <= config.max_replicas


@fuzz
@given(
    altered(ENVIRONMENT)
    | values
    | spliced(["rich[jupyter]>=1,<99; python_version > '3'", "-r x"], texts).map(
        lambda line: {"pip": [line]}
    )
)
@example({"env_vars": {"A": "\ud800"}})
@example({"env_vars": {"A": "\udcff"}})
@example({"working_dir": "~\0"})
@example({"pip": ["-r \0"]})
@example({"pip": ["rich; " + "(" * DEEP]})
@example({"pip": ["rich>=" + "9" * 5000]})
@example({"pip": ["rich; os_name ~= 'a'"]})
def test_a_runtime_env_can_be_sent_and_checked_or_is_refused_by_name(value):
    with may_refuse(TypeError, ValueError, naming="runtime_env"):
        environment = parse_environment(value)
        msgspec.msgpack.encode(environment)
        unmet_requirements(environment.pip)
        assert parse_environment(as_dict(environment)) == environment


TRAIN = {
    train.ScalingConfig: {
        "num_workers": 2,
        "use_gpu": False,
        "resources_per_worker": {"CPU": 1},
        "placement_strategy": "PACK",
        "accelerator_type": "A100",
        "label_selector": {"zone": "a"},
        "elastic_resize_monitor_interval_s": 1,
    },
    train.FailureConfig: dataclasses.asdict(train.FailureConfig()),
    train.CheckpointConfig: dataclasses.asdict(train.CheckpointConfig(2, "loss")),
    train.RunConfig: {"name": "run", "storage_path": "runs", "worker_runtime_env": ENVIRONMENT},
}


def options_of(kind):
    changed = altered(TRAIN[kind], values | st.tuples(scalars, scalars))
    return changed.map(lambda given: (kind, {k: v for k, v in given.items() if k in TRAIN[kind]}))


@fuzz
@given(st.one_of(*map(options_of, TRAIN)))
@example((train.ScalingConfig, {"num_workers": 2**63}))
@example((train.ScalingConfig, {"num_workers": (1, 10**11)}))
@example((train.RunConfig, {"name": "\ud800"}))
@example((train.RunConfig, {"storage_path": "~\0"}))
@example((train.RunConfig, {"storage_path": "\0"}))
def test_trains_options_are_taken_or_refused_by_name(case):
    kind, options = case
    with may_refuse(TypeError, ValueError, naming="|".join([*options, "placement strategy"])):
        config = kind(**options)
        assert pickle.loads(pickle.dumps(config)) == config
        if kind is train.RunConfig:
            config.storage_context.folder.exists()
            assert "\0" not in config.storage_context.experiment_fs_path


DATA = [
    *("target_max_block_size", "target_min_block_size", "type_inference_bytes"),
    *("max_errored_blocks", "max_map_retries", "retried_map_errors", "checkpoint_config"),
    *("execution_no_progress_timeout_s", "wait_for_min_actors_s", "execution_options"),
    *("label_selector", "resource_limits", "exclude_resources", "cpu", "object_store_memory"),
]


@fuzz
@given(st.sampled_from(DATA), values)
@example("execution_options", None)
@example("resource_limits", {"cpu": 1})
@example("exclude_resources", 1)
@example("wait_for_min_actors_s", "10")
def test_datas_settings_are_usable_or_refused_by_name(name, value):
    context = data.DataContext()
    holders = context, context.execution_options, context.execution_options.resource_limits
    setattr(next(each for each in holders if hasattr(each, name)), name, value)
    with may_refuse(TypeError, ValueError, naming=name):
        checked = context._checked()
        assert checked._block_bytes > 0
        assert checked._patience_s > 0
        assert not math.isnan(checked.wait_for_min_actors_s)
        assert all(0 <= each < math.inf for each in checked._limits.values())

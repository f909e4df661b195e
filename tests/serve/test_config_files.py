"""Reading and checking a YAML config. Nothing here starts a session."""

import codecs

import pytest

from sunglint.serve._files.config import check_config
from sunglint.serve._files.document import ConfigError, read_document
from sunglint.serve.config import HTTPOptions

SOUND = """\
proxy_location: HeadOnly
http_options:
  port: 9000
logging_config:
  log_level: DEBUG
applications:
  - name: café
    import_path: main:app
    runtime_env:
      env_vars: {MODE: fast}
    deployments:
      - name: Model
        max_ongoing_requests: 8
        autoscaling_config:
          max_replicas: 4
          policy:
            policy_function: policies:busy
        ray_actor_options:
          num_cpus: 0
          memory: 2e9
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        (tmp_path / "s.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return check_config(read_document("s.yaml"))

    return read


@pytest.fixture
def faults(read):
    def faults(content):
        with pytest.raises(ConfigError) as refusal:
            read(content)
        return str(refusal.value).splitlines()

    return faults


@pytest.mark.parametrize(
    "content",
    [
        SOUND.encode(),
        SOUND.replace("\n", "\r\n").encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + SOUND.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + SOUND.encode("utf-16-be"),
    ],
    ids=["plain", "bom-crlf", "utf-16-le", "utf-16-be"],
)
def test_a_config_reads_alike_however_it_was_saved_and_binds_to_loopback(read, content):
    config = read(content)
    [app] = config.applications
    assert config.http_options == HTTPOptions(host="127.0.0.1", port=9000)
    assert (app.name, app.route_prefix, app.import_path) == ("café", "/", "main:app")
    assert app.deployments[0]["ray_actor_options"] == {"num_cpus": 0, "memory": 2_000_000_000}


APP, MODEL = "applications[0]", "applications[0].deployments[0]"


@pytest.mark.parametrize(
    ("old", "new", "place", "advice"),
    [
        ("http_options", "http_option", "2: http_option", "Did you mean 'http_options'?"),
        ("port:", "prot:", "3: http_options.prot", "Did you mean 'port'?"),
        ("9000", "'9000'", "3: http_options.port", "must be an int, not '9000'."),
        ("HeadOnly", "Headonly", "1: proxy_location", "Did you mean 'HeadOnly'?"),
        ("log_level", "loglevel", "5: logging_config.loglevel", "Did you mean 'log_level'?"),
        ("runtime_env", "runtime-env", f"9: {APP}.runtime-env", "Did you mean 'runtime_env'?"),
        ("fast", "1", f"10: {APP}.runtime_env.env_vars.MODE", "must be a str, not int."),
        ("main:app", "main.py", f"8: {APP}.import_path", "unlike 'main.py'."),
        ("main:app", "7", f"8: {APP}.import_path", "must be a string, not 7."),
        ("    runtime_env", "    num_replicas", f"9: {APP}.num_replicas", "list deployments."),
        ("_requests", "_request", f"13: {MODEL}.max_ongoing_request", "'max_ongoing_requests'?"),
        ("max_ongoing_requests", "num_replicas", f"13: {MODEL}.num_replicas", '="auto".'),
        ("max_replicas", "max_replica", f"15: {MODEL}.autoscaling_config.max_replica", "licas'?"),
        ("_function", "_fn", f"17: {MODEL}.autoscaling_config.policy.policy_fn", "_function'?"),
        ("num_cpus: 0", "num_cpus: no", f"19: {MODEL}.ray_actor_options.num_cpus", "not False."),
        ("proxy_location: HeadOnly", "target_capacity: 5", "1: target_capacity", "in the file."),
    ],
)
def test_a_bad_key_at_any_depth_is_named_with_its_line(faults, old, new, place, advice):
    [fault] = faults(SOUND.replace(old, new))
    assert fault.startswith(f"s.yaml:{place}: ")
    assert fault.endswith(advice)


def test_every_fault_is_reported_at_once(faults):
    text = "applications:\n- import_path: a:b\n- import_path: c:d\n- name: e\n- main:app\n"
    assert faults(text) == [
        "s.yaml:4: applications[2]: An application needs the key 'import_path'.",
        "s.yaml:5: applications[3]: An application must be keys and values, not 'main:app'.",
        "s.yaml:3: applications[1].name: applications[0] already has the name 'default'.",
        "s.yaml:3: applications[1].route_prefix: applications[0] already has the route_prefix '/'.",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "s.yaml is empty."),
        ("# Nothing yet.\n", "s.yaml is empty."),
        ("applications:\n", "needs the key 'applications'"),
        ("- import_path: a:b\n", "The file must be keys and values"),
        ("applications:\n\t- import_path: a:b\n", "Indent with spaces, not tabs."),
        (
            SOUND + "http_options: {}\n",
            "s.yaml:21: This is not valid YAML: 'http_options' is given",
        ),
        (SOUND + "---\n" + SOUND, "expected a single document"),
        (SOUND.encode("cp1252"), "Save it as UTF-8."),
        ("applications: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("applications: []\ngrpc_options: {grpc_servicer_functions: [f]}", "does not support"),
    ],
    ids=range(10),
)
def test_a_file_that_is_no_config_says_why(faults, content, message):
    [fault] = faults(content)
    assert message in fault


def test_a_deployments_paths_start_from_the_folder_of_the_command(read, tmp_path):
    [app] = read(SOUND + "          runtime_env: {working_dir: .}\n").applications
    assert app.deployments[0]["ray_actor_options"]["runtime_env"] == {"working_dir": str(tmp_path)}


def test_anchors_null_routes_and_what_rays_build_writes_are_accepted(read):
    config = read(
        "grpc_options: {port: 9000, grpc_servicer_functions: [], enable_reflection: true}\n"
        "logging_config: {encoding: TEXT, logs_dir: null, additional_log_standard_attrs: []}\n"
        "target_capacity: null\n"
        "applications:\n"
        "- &first {name: a, import_path: main.app, route_prefix: null, runtime_env: {}}\n"
        "- {<<: *first, name: b}\n"
    )
    assert [(app.name, app.route_prefix) for app in config.applications] == [
        ("a", None),
        ("b", None),
    ]

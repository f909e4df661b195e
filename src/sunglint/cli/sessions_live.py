"""`sunglint start` and `sunglint stop`: a session that outlives the scripts that use it."""

import json
from typing import Annotated, Any

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.core.resources import describe_resources, node_spec


def start(
    num_cpus: Annotated[float | None, typer.Option(help="Default: what is usable.")] = None,
    num_gpus: Annotated[int | None, typer.Option(help="Default: those detected.")] = None,
    memory: Annotated[int | None, typer.Option(help="Bytes that tasks may reserve.")] = None,
    object_store_memory: Annotated[
        int | None, typer.Option(help="Bytes of shared memory. Default: 30% of memory.")
    ] = None,
    resources: Annotated[str, typer.Option(help='JSON, such as {"licence": 2}.')] = "{}",
    labels: Annotated[str, typer.Option(help="Such as zone=a,tier=fast; or JSON.")] = "",
    temp_dir: Annotated[str | None, typer.Option(help="Where objects spill to.")] = None,
    metrics_export_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve Prometheus metrics here.")
    ] = None,
    head: Annotated[bool, typer.Option("--head", help="No effect; as in Ray.")] = False,
) -> None:
    """Start a session in the background. Programs join it when they call init().

    Example: sunglint start --num-cpus 8
    """
    from sunglint.engines.embedded import launcher
    from sunglint.engines.embedded.client.admin import Admin

    try:
        amounts = _json(resources, "--resources")
        spec = node_spec(num_cpus, num_gpus, memory, object_store_memory, amounts, _labels(labels))
    except (TypeError, ValueError) as error:
        raise CommandError(str(error), BAD_USAGE) from None
    if running := Admin.find(persistent_only=True):
        running.close()
        raise CommandError(f"The session {running.name} is running. End it with `sunglint stop`.")
    link = launcher.start_session(
        spec, persistent=True, temp_dir=temp_dir, metrics_port=metrics_export_port
    )
    session = Admin(link)
    total = session.nodes()[0].total
    session.close()
    shown = [(name, total[name]) for name in ("CPU", "GPU", *spec.resources) if name in total]
    print(f"Started the session {session.name}, with {describe_resources(shown)}.")
    print(f'Join it with init(address="auto"), or at {session.address}')
    if session.welcome.metrics_url:
        print(f"Metrics are at {session.welcome.metrics_url}")
    print("End it with `sunglint stop`.")


def stop() -> None:
    """End the session of `sunglint start`.

    Its tasks and actors end with it. Sessions that programs started for themselves are left alone.

    Example: sunglint stop
    """
    from sunglint.engines.embedded.client.admin import Admin

    session = Admin.find(persistent_only=True)
    if session is None:
        print("No session of `sunglint start` is running.")
        return
    session.shutdown()
    print(f"Stopped the session {session.name}.")


def _json(text: str, option: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{option} is not valid JSON: {error}.") from None


def _labels(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return _json(text, "--labels")
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    for key, equals, _ in pairs:
        if not equals:
            raise ValueError(f"--labels takes key=value pairs, and {key!r} has no '='.")
    return {key.strip(): value.strip() for key, _, value in pairs}

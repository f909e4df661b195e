"""`sunglint serve replay`."""

from __future__ import annotations

import math
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.history_options import FormatOption, SessionOption, parse_instant, reading
from sunglint.cli.output import Format, note, printable, show_rows
from sunglint.cli.serve_targets import given
from sunglint.core.extras import require_extra

if TYPE_CHECKING:
    from sunglint.serve._autoscaling.journal import RecordedLoad
    from sunglint.serve._replay.simulation import Outcome, Request

_STARTUP_S = 1.0
_HISTORY_TIMEOUT_S = 300.0
_Text = str | None


def replay(
    trace: Annotated[
        _Text, typer.Argument(help="A CSV file of arrivals, or a session. Default: the last one.")
    ] = None,
    startup: Annotated[
        float | None,
        typer.Option(
            *("--startup", "--startup-s"),
            help="Seconds that a replica takes to start. Default: the session's, or 1.",
        ),
    ] = None,
    config: Annotated[
        _Text, typer.Option(help="An autoscaling_config or a Serve config: a file, or inline YAML.")
    ] = None,
    min_replicas: Annotated[int | None, typer.Option(help="Default: 1.")] = None,
    max_replicas: Annotated[int | None, typer.Option(help="Default: 100.")] = None,
    target: Annotated[
        float | None, typer.Option("--target", "--target-ongoing-requests", help="Default: 2.")
    ] = None,
    max_ongoing_requests: Annotated[int | None, typer.Option(help="Default: 5.")] = None,
    max_queued_requests: Annotated[int | None, typer.Option(help="Default: no limit.")] = None,
    fixed: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="The fixed size. Default: one of equal cost."),
    ] = None,
    service: Annotated[
        _Text,
        typer.Option(
            *("--service", "--service-time"),
            help="CSV: each request's seconds, as a number, a column or a linear formula.",
        ),
    ] = None,
    time_column: Annotated[_Text, typer.Option(help="CSV: the column of arrivals.")] = None,
    time_format: Annotated[
        _Text, typer.Option(help="CSV: their form: seconds, ms, days, or one for strptime.")
    ] = None,
    session: SessionOption = None,
    app: Annotated[_Text, typer.Option(help="Which application, if there are several.")] = None,
    deployment: Annotated[_Text, typer.Option(help="Which deployment, likewise.")] = None,
    since: Annotated[_Text, typer.Option(help="Session: an age (10m) or a time.")] = None,
    until: Annotated[_Text, typer.Option(help="Session: an age (10m) or a time.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw to this .png, .svg or .pdf.")] = None,
    decisions: Annotated[
        bool, typer.Option("--decisions", help="List the changes with their reasons instead.")
    ] = False,
    output: FormatOption = Format.table,
) -> None:
    """Try the autoscaler on recorded arrivals.

    It is shown beside Ray's rule, Knative's and a fixed size.

    \b
    Examples:
      sunglint serve replay trace.csv --service 0.3 --startup 10 --plot replay.png
      sunglint serve replay trace.csv --service 'Tokens / 100 + 0.2' --config serve.yaml
      sunglint serve replay --deployment Model --config '{downscale_delay_s: 120}'
    """
    from sunglint.serve._replay import comparison, settings, traces
    from sunglint.serve._replay.plot import draw

    if plot is not None:
        require_extra("plot", "matplotlib")
        if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
            _refuse(
                f"--plot takes a .png, .svg or .pdf in a folder that exists, not {str(plot)!r}."
            )
    if trace is not None and session is not None:
        _refuse("Give a TRACE or --session, not both.")
    options: dict[str, Any] = {}
    autoscaling: dict[str, Any] = {}
    try:
        if trace is not None and _is_file(trace):
            if since or until:
                _refuse("--since and --until are for a session, not a file.")
            requests = traces.read_csv(Path(trace), service, time_column, time_format)
        else:
            if service or time_column or time_format:
                _refuse("--service and the --time options are for a CSV file, and none is given.")
            recorded = _recorded(trace or session, app, deployment)
            start, end = parse_instant("--since", since), parse_instant("--until", until)
            start, end = start or -math.inf, end or math.inf
            chosen = [each for each in recorded.intervals if start <= each.start < end]
            requests = traces.from_intervals(chosen)
            autoscaling = dict(recorded.config)
            options = {"max_ongoing_requests": recorded.max_ongoing_requests}
            startup = recorded.startup_s if startup is None else startup
        if config is not None:
            written, written_options = settings.read_config(config, app, deployment)
            autoscaling, options = autoscaling | written, options | written_options
        autoscaling |= given(
            min_replicas=min_replicas, max_replicas=max_replicas, target_ongoing_requests=target
        )
        options |= given(
            max_ongoing_requests=max_ongoing_requests, max_queued_requests=max_queued_requests
        )
        startup = _STARTUP_S if startup is None else startup
        checked, setting = settings.checked(autoscaling, options, startup)
        outcomes = comparison.compare(requests, checked, setting, fixed)
    except (TypeError, ValueError) as error:
        raise CommandError(printable(str(error)), BAD_USAGE) from None
    if checked.policy._is_custom():
        note(f"A replay does not run the custom policy {checked.policy.policy_function!r}.")
    mean_s = sum(each.service_s for each in requests) / len(requests)
    title = (
        f"{len(requests):,} requests in {requests[-1].arrives_at:,.1f} s, {mean_s:.3g} s each on "
        f"average; start-up {startup:.3g} s, target {checked.target_ongoing_requests:g}, "
        f"{setting.max_ongoing_requests} a replica, "
        f"{checked.min_replicas} to {checked.max_replicas} replicas"
    )
    note(title)
    if decisions:
        rule = comparison.RAY if checked.policy._is_ray_rule() else comparison.OURS
        _show_decisions(outcomes[rule], output)
    else:
        _show_summary(requests, outcomes, output)
    if plot is not None:
        draw(requests, outcomes, title, plot)
        note(f"The plot is in {plot}.")


def _show_summary(requests: list[Request], outcomes: dict[str, Outcome], output: Format) -> None:
    from sunglint.serve._replay.comparison import summary
    from sunglint.serve._replay.plot import sketch

    rows = [summary(name, outcome) for name, outcome in outcomes.items()]
    show_rows(rows, list(rows[0]), output)
    if output is Format.table and sys.stdout.encoding.lower().startswith("utf"):
        width = max(20, shutil.get_terminal_size().columns - 35)
        print("", *sketch(requests, outcomes, width), sep="\n")


def _show_decisions(outcome: Outcome, output: Format) -> None:
    rows = [
        {"at_s": round(at, 1), "from": before, "to": decision.replicas, "reason": decision.reason}
        for at, before, decision in outcome.changes
    ]
    show_rows(rows, ["at_s", "from", "to", "reason"], output)


def _is_file(trace: str) -> bool:
    if os.path.exists(trace):
        return not os.path.isdir(trace)
    return trace.lower().endswith((".csv", ".tsv", ".txt"))


def _recorded(session: str | None, app: str | None, deployment: str | None) -> RecordedLoad:
    from sunglint.serve._autoscaling.journal import LOAD, recorded_load
    from sunglint.serve._replay.settings import the_one

    with reading(session, _HISTORY_TIMEOUT_S) as history:
        query = "SELECT DISTINCT subject FROM library_events WHERE kind = ?"
        apps = [subject.removeprefix("serve/") for [subject] in history.execute(query, (LOAD,))]
        found = {
            (name, each): load
            for name in apps
            for each, load in recorded_load(history, name).items()
        }
    return the_one(found, app, deployment, "The session recorded the load of")


def _refuse(message: str) -> None:
    raise CommandError(printable(message), BAD_USAGE)

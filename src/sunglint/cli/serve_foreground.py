"""Deploying from the command line, and staying: until a signal, and reloading if asked."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import sys
from collections.abc import Generator, Iterator

import sunglint.serve
from sunglint.cli.output import note
from sunglint.cli.serve_targets import Target
from sunglint.core import session
from sunglint.core.extras import require_extra
from sunglint.serve import _deploying
from sunglint.serve._files.config import ServeConfig
from sunglint.serve._files.deploying import deploy_config
from sunglint.serve._files.importing import load_application
from sunglint.serve._routing import client

_QUIET_MS = 250
"""The watcher reports at least this often, so that a shutdown from elsewhere is noticed."""


def deploy(target: Target, config: ServeConfig, *, prune: bool, salt: str = "") -> None:
    for name in deploy_config(config, target.app_dir, prune=prune, salt=salt):
        note(f"Application {name!r} is deleted.")
    _announce(config)


def serve(
    target: Target,
    config: ServeConfig,
    address: str | None,
    metrics_port: int | None,
    *,
    reload: bool,
) -> None:
    application = None
    if not (reload or target.is_file or "runtime_env" in config.applications[0].entry):
        # Here and first, as in Ray: the module may call init(), or bind objects that it owns.
        sys.path.insert(0, target.app_dir)
        [app] = config.applications
        application = load_application(app.import_path, app.args)
    if session.is_initialized() and (address is not None or metrics_port is not None):
        raise ValueError(
            f"{target.path} starts its own session, so --address and --metrics-export-port would "
            "have no effect. Pass them to its init(), or remove that call."
        )
    context = session.init(address, metrics_export_port=metrics_port, ignore_reinit_error=True)
    if context.metrics_url:
        note(f"Metrics are at {context.metrics_url}")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    found_running = client.current() is not None
    try:
        if application is not None:
            if config.http_options is not None:
                sunglint.serve.start(http_options=config.http_options)
            sunglint.serve.run(application, name=app.name, route_prefix=app.route_prefix)
            _announce(config)
        elif reload:
            with contextlib.closing(_changes(target, config)) as changes:
                next(changes)  # From here on, no edit is missed.
                deploy(target, config, prune=target.is_file)
                _reload(target, config, changes)
        else:
            deploy(target, config, prune=target.is_file)
        if reload or not _deploying.block():
            note("Serve was shut down from elsewhere.")
            return
    except KeyboardInterrupt:
        pass
    except Exception:
        if not found_running:
            sunglint.serve.shutdown()
        raise
    _stop({app.name for app in config.applications})


def _stop(own: set[str]) -> None:
    note("Stopping, once the accepted requests have finished. Press Ctrl-C again not to wait.")
    if sunglint.serve.status().applications.keys() <= own:
        sunglint.serve.shutdown()
    else:
        for name in own:
            sunglint.serve.delete(name)


def _announce(config: ServeConfig) -> None:
    base = _deploying.http_address()
    for app in config.applications:
        has_route = base is not None and app.route_prefix is not None
        place = f" at {base}{app.route_prefix}" if has_route else ", with no HTTP route."
        note(f"Application {app.name!r} is running{place}")


def _reload(target: Target, config: ServeConfig, changes: Iterator[set[str]]) -> None:
    """Redeploy at each change, for as long as Serve runs. `config` follows what is deployed."""
    salt = ""
    for changed in changes:
        if client.current() is None:
            return
        if not changed:
            continue
        note(f"Reloading, since {', '.join(sorted(map(os.path.relpath, changed)))} changed.")
        for source in (path for path in changed if path.endswith(".py")):
            salt = os.urandom(8).hex()
            # Python would trust it after an edit in the same second that kept the file's size.
            with contextlib.suppress(OSError):
                os.remove(importlib.util.cache_from_source(source))
        try:
            edited = target.read()
            deploy(target, edited, prune=target.is_file, salt=salt)
            config.applications = edited.applications
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            note(f"{error}\nThe last version that worked goes on serving.")


def _changes(target: Target, config: ServeConfig) -> Generator[set[str], None, None]:
    """Each set of files that changed together, and empty sets in between."""
    require_extra("serve", "watchfiles")
    import watchfiles

    named = (target.path if target.is_file else None, target.runtime_env)
    settings = {os.path.realpath(path) for path in named if path is not None}
    folders = {app.runtime_env.working_dir or target.app_dir for app in config.applications}
    folders |= {path for app in config.applications for path in app.runtime_env.py_modules}
    # Not every file: an application that writes into its own folder would reload for ever.
    is_source = watchfiles.PythonFilter()
    for changes in watchfiles.watch(
        *map(os.path.realpath, folders | set(map(os.path.dirname, settings))),
        watch_filter=lambda change, path: path in settings or is_source(change, path),
        rust_timeout=_QUIET_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield {path for _, path in changes}

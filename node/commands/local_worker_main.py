"""The main program of a local worker's process, which `local_workers` starts.

Its argument is its folder. Its `LocalWorkerConfig` comes later, as a line on stdin.
"""

import json
import os
import signal
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

from ..lifecycle import (
    EXPECTED_ERRORS,
    Stopped,
    defer_gc_for_imports,
    exit_now,
    exit_status,
    explain,
    run_until_signalled,
)


def _watch_stdin(config_line: Future[bytes]) -> None:
    """Read the config, and stop this process when stdin closes, which means that the parent is gone."""
    line = b""
    while chunk := os.read(sys.stdin.fileno(), 4096):
        line += chunk
        if line.endswith(b"\n"):
            config_line.set_result(line)
    os.kill(os.getpid(), signal.SIGTERM)


def main(home: str) -> int:
    """Run a worker, or a learner, in the folder `home`, and return its exit status."""
    # Before the slow imports, so that an orphan never gets as far as locking its successor's folder.
    config_line = Future[bytes]()
    threading.Thread(target=_watch_stdin, args=(config_line,), daemon=True).start()
    defer_gc_for_imports()

    from ..config.settings import read_settings
    from ..peer.options import Options
    from ..report.activity import Activity
    from ..run.invite import Invite
    from ..run.resources import ResourceLimits
    from ..worker.demo_cheat import Int8Engine
    from ..worker.worker import EngineConfig
    from .join_worker import join_as_worker
    from .local_workers import LocalWorkerConfig, WorkerKind

    config = LocalWorkerConfig(*json.loads(config_line.result()))
    engine_config = None
    if config.kind == WorkerKind.WRONG_WEIGHTS:
        engine_config = EngineConfig(Int8Engine, checks_itself=False)
    options = Options(
        device=config.device,
        threads=config.threads,
        caps=ResourceLimits(memory_share=config.memory_share),
        engine=config.engine,
        tensor_parallel=config.tensor_parallel,
        name=config.name,
    )
    folder = Path(home)
    invite = Invite.parse(config.invite)
    try:
        if config.kind == WorkerKind.LEARNER:
            from .join_learner import join_as_learner

            node = join_as_learner(
                invite,
                model=None,
                settings=read_settings(folder / "run.toml"),
                config_folder=folder,
                accept=None,
                home=folder,
                options=options,
                activity=Activity(),
            )
        else:
            node = join_as_worker(invite, folder, options, Activity(), engine_config)
        run_until_signalled(node)
    except Stopped as stop:
        return stop.status
    except EXPECTED_ERRORS as error:
        print(explain(error), file=sys.stderr)
        return exit_status(error)
    return 0


if __name__ == "__main__":
    exit_now(main(*sys.argv[1:]))

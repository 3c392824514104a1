"""The real command line, in a process that gets as far as stopping its transport, and stays there."""

import asyncio

from rollswarm.cli.main import main
from rollswarm.swarm.transport.transport import Transport


async def linger(_transport, _delivery_seconds=0.0):
    print("Only the transport is left.", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    Transport._stop = linger
    main()

"""An MCP server, on stdio or on the loopback port that is its argument. It writes its pid to `pids`."""

import os
import signal
import sys
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")


@server.tool(name="add-up")
def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


if not os.environ.get("ONLY_ADD"):

    @server.tool()
    def misbehave(how: str):
        """Go wrong."""
        if how == "crash":
            os._exit(3)
        if how == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        if how == "picture":
            return ["Look:", Image(data=b"\x89PNG", format="png")]
        raise ToolError(f"no row in /home/ann/data/rows.db\nat http://127.0.0.1/rows, with {sys.argv[-1]}")


if __name__ == "__main__":
    with Path("pids").open("a") as file:
        print(os.getpid(), file=file)
    if sys.argv[-1].isdigit():
        server.run("streamable-http", port=int(sys.argv[-1]))
    else:
        server.run()

"""The real command line, with its waits for absent peers and lost shards cut short."""

from rollswarm.cli.main import main
from rollswarm.node.roles import comparing, resuming, shortage

if __name__ == "__main__":
    resuming.COPY_SECONDS = 0.2
    comparing.LINGER_SECONDS = 0.0
    shortage.PATIENCE = 0.0
    main()

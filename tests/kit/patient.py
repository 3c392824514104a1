"""The real command line, with a restored trainer that waits for its peers on a machine of any speed."""

from rollswarm.cli.main import main
from rollswarm.node.roles import resuming

if __name__ == "__main__":
    resuming.COPY_SECONDS = 600.0
    main()

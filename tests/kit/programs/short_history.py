"""`rollswarm`, with a dashboard that has room for only three versions of a held-out task."""

from rollswarm.cli.main import main
from rollswarm.node.monitor import eval_history

if __name__ == "__main__":
    eval_history.MAX_EVALUATIONS = 3
    main()

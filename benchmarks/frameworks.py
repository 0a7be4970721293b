"""`AutoLR()` against each framework's default, and against that default with as many steps. See README.md.

Name frameworks to run only those.
"""

import contextlib
import io
import statistics
import sys
import tempfile

from projects import PROJECTS
from torch.optim.optimizer import register_optimizer_step_post_hook
from workloads import set_up

from lightning_lr import AutoLR

SEEDS = (0, 1, 2)


def measure(name, seed, callbacks, times=1):
    """Return the error, and the updates of all optimizers, those of the trials too."""
    updates = []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        register_optimizer_step_post_hook(lambda *_: updates.append(None)),
    ):
        return PROJECTS[name]().train(seed, callbacks, times), len(updates)


def compare(name):
    rows = []
    for seed in SEEDS:
        default, steps = measure(name, seed, [])
        ours, our_steps = measure(name, seed, [AutoLR()])
        as_long, _ = measure(name, seed, [], our_steps / steps)
        rows.append((default, ours, as_long, our_steps / steps))
    default, ours, as_long, times = map(statistics.fmean, zip(*rows, strict=True))
    each_seed = ", ".join(f"{row[1] / row[0] - 1:+.1%}" for row in rows)
    cells = f"{default:.4g}", f"{ours / default - 1:+.1%}", each_seed, f"{times:.1f}", f"{as_long / default - 1:+.1%}"
    print(f"| {name}", *cells, sep=" | ", end=" |\n", flush=True)
    return ours / default - 1


if __name__ == "__main__":
    set_up()
    print("| Framework | Error by default | With AutoLR | In each seed | Times the updates | The default, as long |")
    changes = list(map(compare, sys.argv[1:] or PROJECTS))
    print(f"Median {statistics.median(changes):+.1%}, worst {max(changes):+.1%}")

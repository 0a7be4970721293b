"""The `lightning-lr` command: `preview` a schedule, or `explain` a checkpoint."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence

from lightning_lr import __version__
from lightning_lr.extras import require
from lightning_lr.report.text import plain
from lightning_lr.schedules.secrets import hide_in_text

_TRAINING_SECTIONS = (
    "trainer",
    "model",
    "data",
    "optimizer",
    "lr_scheduler",
    "seed_everything",
    "ckpt_path",
    "weights_only",
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-lr", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("preview", add_help=False, help="plot a schedule and list its phases")
    explain = commands.add_parser("explain", help="say what a checkpoint's rate has done, and will do")
    explain.add_argument("checkpoint", help="a checkpoint file, or the folder of a sharded one")
    explain.add_argument("--output", help="a .png, .svg or .csv file for the past and the planned rest")
    explain.add_argument("--json", action="store_true", help="print JSON, for scripts")
    given, rest = parser.parse_known_args(arguments)
    try:
        if given.command == "preview":
            _preview(rest)
        else:
            _explain(parser.parse_args(arguments))
    except (ImportError, OSError, TypeError, ValueError) as error:
        print(f"lightning-lr: {plain(hide_in_text(' '.join(str(error).split())))}", file=sys.stderr)
        return 1
    return 0


def _preview(arguments: list[str]) -> None:
    from lightning_lr import flags
    from lightning_lr.report.preview import preview_rule
    from lightning_lr.trainer.options import RuleOptions

    jsonargparse = require("jsonargparse", "cli")
    parser = jsonargparse.ArgumentParser(prog="lightning-lr preview", exit_on_error=False)
    parser.add_argument(
        "--config",
        action=jsonargparse.ActionConfigFile,
        help="YAML with these flags. Its trainer, model and optimizer are not read.",
    )
    parser.add_argument("--total_steps", type=int | float | None, help="The run's length.")
    parser.add_argument("--steps_per_epoch", type=int | float | None, help="For lengths given in epochs.")
    parser.add_argument("--peak", type=float, default=1.0, help="The optimizer's own rate.")
    parser.add_argument("--output", type=str | None, help="A .png, .svg or .csv file to write.")
    flags.add_flags(parser)
    for section in _TRAINING_SECTIONS:  # So that a training config can be given as it is.
        parser.add_argument(f"--{section}", type=dict | str | int | None, help=argparse.SUPPRESS)
    flags.check_nesting(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = parser.parse_args(arguments)
    except RecursionError:
        raise ValueError("The config is nested too deeply to be read: put its parts side by side.") from None
    except jsonargparse.ArgumentError as error:
        raise ValueError(flags.cause(str(error), arguments)) from None
    options = flags.given_options(config)
    if "schedule" not in options:
        raise ValueError("There is nothing to preview: name a schedule, as in --schedule=Cosine --total_steps=1000.")
    rule = RuleOptions(**options)._rule
    preview_rule(rule, config.total_steps, config.steps_per_epoch, config.peak).show(config.output)


def _explain(given: argparse.Namespace) -> None:
    from lightning_lr.report.explain import Explanation
    from lightning_lr.report.text import emit

    explanation = Explanation.of(given.checkpoint)
    if given.output:
        explanation.save(given.output)
    emit(json.dumps(explanation.as_json(), indent=2, allow_nan=False) if given.json else str(explanation))


if __name__ == "__main__":
    sys.exit(main())

"""Works out in which direction a metric is better. The plateau rule and the peak search both ask here."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

_HIGH_IS_GOOD = re.compile(
    r"b?acc|accuracy|f1|f1score|fscore|fbeta|auc|auroc|auprc|m?ap|precision|recall|sensitivity|specificity|top|"
    r"m?iou|jaccard|dice|(sacre)?bleu|rouge\w*|meteor|psnr|ssim|s[dn]r|r2|pearsonr?|spearmanr?|corr|correlation|"
    r"mcc|kappa|ndcg|mrr|reward"
)
_LOW_IS_GOOD = re.compile(r"\w*loss|err|error|r?mse|mae|s?mape|nll|ppl|perplexity|wer|cer|fid|lpips")
# Beside a score's name, these make it a loss or a difference, as in dice_ce and acc_gap.
_NO_SCORE = re.compile(r"b?ce|l1|l2|focal|gap|diff|drop|dist|distance|std|var")
_ONE_MINUS = re.compile(r"(?<![a-z\d])1 ?- ?[a-z]")
_NEGATIONS = {"neg", "negative", "minus"}


class Direction(NamedTuple):
    mode: str
    source: str  # What told it, in words.


def infer_direction(monitor: str, declared: bool | None = None, watched: Collection[str] = ()) -> Direction | None:
    """Return the direction in which a metric is better, or None if nothing tells.

    Args:
        monitor: The metric's name.
        declared: The `higher_is_better` of its torchmetrics object.
        watched: The modes of other callbacks that watch it. Their default is "min", so that tells least.
    """
    if declared is not None:
        return Direction("max" if declared else "min", "torchmetrics")
    if "max" in watched:
        return Direction("max", "another callback")
    if (mode := _by_name(monitor)) is not None:
        return Direction(mode, "its name")
    return Direction("min", "another callback") if watched else None


def doubt_of(monitor: str, mode: str, direction: Direction | None) -> str | None:
    """Return a warning if a mode that the user gave goes against the metric."""
    if direction is None or direction.mode == mode or direction.source == "another callback":
        return None
    better = "higher" if direction.mode == "max" else "lower"
    return (
        f"The mode for {monitor!r} is {mode!r}, but by {direction.source} {better} is better. "
        f"Pass mode={direction.mode!r}, unless you mean it."
    )


def doubt_of_a_stall(monitor: str, direction: Direction | None, first: float, latest: float) -> str | None:
    """Return a warning if nothing tells a metric's direction, and it has only risen."""
    if direction is not None or not first < latest < math.inf:
        return None
    return (
        f"{monitor!r} has only risen, from {first:.6g} to {latest:.6g}, which Plateau takes for a stall. "
        'If higher is better, pass mode="max". If lower is, pass mode="min".'
    )


def _by_name(monitor: str) -> str | None:
    spellings = monitor, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", monitor)  # As in mAP, and as in valAcc.
    words = {word for each in spellings for word in re.findall(r"[a-z]+\d?", each.lower())}
    words |= {word.rstrip("0123456789") for word in words}
    if words & _NEGATIONS or _ONE_MINUS.search(monitor.lower()):
        return None
    if any(map(_LOW_IS_GOOD.fullmatch, words)):
        return "min"
    is_a_score = any(map(_HIGH_IS_GOOD.fullmatch, words)) and not any(map(_NO_SCORE.fullmatch, words))
    return "max" if is_a_score else None

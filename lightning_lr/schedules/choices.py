"""The arguments that take one of a few words."""

from typing import TYPE_CHECKING, Literal, NoReturn, TypeAlias

# Type checkers allow the listed words only. LightningCLI reads these types at run time, and must let
# "MAX" through to `checks.choice`, which takes any case and gives the better message.
if TYPE_CHECKING:
    AnySpelling: TypeAlias = NoReturn
else:
    AnySpelling = str

WarmupShape: TypeAlias = Literal["linear", "constant", "cosine", "exponential", "log"] | AnySpelling
DecayShape: TypeAlias = Literal["1-sqrt", "linear", "cosine", "exponential"] | AnySpelling
OneCycleShape: TypeAlias = Literal["cosine", "linear"] | AnySpelling
PiecewiseShape: TypeAlias = Literal["linear", "cosine", "constant"] | AnySpelling
WarmupMethod: TypeAlias = Literal["linear", "constant"] | AnySpelling
Mode: TypeAlias = Literal["min", "max"] | AnySpelling
ThresholdMode: TypeAlias = Literal["rel", "abs"] | AnySpelling
When: TypeAlias = Literal["request", "resume", "plateau", "deadline", "early_stop"] | AnySpelling
Interval: TypeAlias = Literal["step", "epoch"] | AnySpelling
OnChange: TypeAlias = Literal["follow", "smooth", "keep", "restart"] | AnySpelling

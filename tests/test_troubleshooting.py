"""docs/troubleshooting.md lists every warning, and only messages that exist."""

import ast
import re

import pytest

from tests.harness import ROOT

NODES = [node for path in (ROOT / "lightning_lr").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
ROWS = [
    line.split(" | ")[0] for line in (ROOT / "docs/troubleshooting.md").read_text().splitlines() if line[:3] == "| `"
]
LISTED = [words for row in ROWS for words in re.findall("`(.*?)`", row)]


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


TEXTS = set(filter(None, map(text_of, NODES)))


def pattern(words):
    return re.compile(".*".join(re.escape(part.strip()) for part in words.split("...")))


def test_every_warning_is_listed():
    calls = [node for node in NODES if isinstance(node, ast.Call) and node.args]
    ways = ("warn", "warn_of_length", "warn_on_this_rank", "warnings.append")
    giving = [call for call in calls if ast.unparse(call.func).endswith(ways)]
    messages = set(filter(None, (text_of(argument) for call in giving for argument in call.args[:2])))
    assert len(messages) > 20
    assert [text for text in messages if not any(pattern(words).match(text) for words in LISTED)] == []


@pytest.mark.parametrize("words", LISTED)
def test_a_listed_message_exists(words):
    assert any(map(pattern(words).search, TEXTS))

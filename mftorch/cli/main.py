"""The `mftorch` command."""

import sys
from importlib import import_module

from mftorch.cli.messages import plain_messages
from mftorch.errors import InputError, suggestion

# Each is a module of this folder with a function `main(arguments)`.
COMMANDS = ("compare", "evaluate", "export", "nas-table", "pilot", "report", "reproduce", "resume")


def main() -> None:
    word, *rest = sys.argv[1:] or [""]
    with plain_messages():
        if word in COMMANDS:
            import_module(f"mftorch.cli.{word.replace('-', '_')}").main(rest)
        elif word.isalpha():
            raise InputError(f"There is no command '{word}'. {suggestion(word, COMMANDS)}")
        else:
            import_module("mftorch.cli.train").main(sys.argv[1:])

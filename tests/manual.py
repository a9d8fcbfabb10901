"""Following a page of the manual as a reader would.

A titled block is a file. A `python` block runs, and so does each line of an `sh` block. Each line of a `text` block
must appear in the output of what ran before it. A `bash` block needs the reader's own files, or too much time.
"""

import re
import runpy
import shlex
import sys
from importlib import invalidate_caches
from pathlib import Path

from mftorch.cli.main import main

ROOT = Path(__file__).parents[1]


def blocks(page):
    """The language, the title and the body of each."""
    return re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', (ROOT / page).read_text(), re.M | re.S)


def follow(page, monkeypatch, capsys):
    """In the current folder. Returns what each step printed, and the names that the Python blocks left."""
    outputs, names = [], {"__name__": "reader"}
    for language, title, body in blocks(page):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(body)
            invalidate_caches()
        elif language == "python":
            exec(body, names)
            outputs.append(capsys.readouterr().out)
        elif language == "text":
            assert [line for line in body.splitlines() if line not in outputs[-1]] == [], outputs[-1]
        elif language == "sh":
            for program, *arguments in (shlex.split(line, comments=True) for line in body.splitlines()):
                monkeypatch.setattr(sys, "argv", arguments if program == "python" else [program, *arguments])
                runpy.run_path(arguments[0]) if program == "python" else main()
                outputs.append(capsys.readouterr().out)
        else:
            assert language == "bash", f"{page} has a {language} block that nothing checks"
    return outputs, names

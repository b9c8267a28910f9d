"""Follows a page of the manual in an empty folder, as its reader would.

| A code block that opens with | Is |
|---|---|
| `console` | Run. What each `$` command prints must be what the page shows, where `...` stands for anything |
| `console live` | The same, but any number matches any other |
| `pycon` | Run by doctest |
| `LANGUAGE file=PATH`, `LANGUAGE append=PATH` | Written to that file, or added to its end |
| `diff file=PATH` | Applied to that file |
| `sql on=server` | Run on the page's server, behind Rollhouse's back |

Any other block is only shown. The addresses of the broker, the server and `run` are replaced by the test's own.
"""

import doctest
import io
import logging
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from rollhouse.cli import run_command

BLOCK = re.compile(r"^```(\w+) ?(.*)\n((?s:.*?))^```$", re.MULTILINE)
STEP = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
BROKER, SERVER, RUN = "127.0.0.1:9092", re.compile(r"https://\w+@clickhouse.example.com:8443"), "127.0.0.1:8640"
CLICKHOUSE = "127.0.0.1:8123"
ONLY_READS = re.compile(r'rollhouse (query|status|sql "SELECT|dead-letters( list|$))')
CLOCK_OR_PORT = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?=Z| INFO)|(?<=127\.0\.0\.1:)\d+|\d+ s ago|[\d.]+ K?i?B\b")


def matches(shown, printed, *, live=False):
    def settled(text):
        text = CLOCK_OR_PORT.sub("#", text)
        return " ".join((re.sub(r"\d[\d,.]*( (key|row)s?)?", "#", text) if live else text).split())

    return bool(re.fullmatch(".*".join(map(re.escape, re.split(r" ?\.\.\. ?", settled(shown)))), settled(printed)))


class Reader:
    def __init__(self, request):
        self._request, self._fixture = request, request.getfixturevalue
        self._patch, self._broker = self._fixture("monkeypatch"), self._fixture("broker")
        self._broker.create_topic("orders", 1)
        self._address, self._clickhouse, self._names, self._front = "127.0.0.1:1", "127.0.0.1:1", {}, None
        self._patch.chdir(self._fixture("tmp_path"))
        self._patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        self._patch.setenv("ROLLHOUSE_KAFKA_BROKERS", self._broker.address)
        self._patch.setenv("no_proxy", "127.0.0.1")
        self._patch.setattr(sys, "stdin", io.StringIO())

    def follow(self, page):
        for language, note, text in BLOCK.findall(page):
            how, _, path = note.partition("=")
            if language == "console":
                for command, shown in STEP.findall(text):
                    self._step(command, shown, live=how == "live")
            elif language == "pycon":
                test = doctest.DocTestParser().get_doctest(text, self._names, "the page", None, 0)
                runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
                assert not runner.run(test, clear_globs=False).failed
                self._names = test.globs
            elif language == "diff":
                self._edit(Path(path), text)
            elif how in ("file", "append"):
                Path(path).parent.mkdir(exist_ok=True)
                with Path(path).open("w" if how == "file" else "a") as file:
                    file.write(self._localised(text))
            elif how == "on":
                self._server().sql(text)

    def _step(self, command, shown, *, live):
        """Events reach the tables a moment after they reach the broker, so a command that only reads is repeated."""
        deadline = time.monotonic() + (20 if ONLY_READS.match(command) else 0)
        while not matches(shown, printed := self.run(command), live=live) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert matches(shown, printed, live=live), f"$ {command}\nprints\n{printed}\nand the page shows\n{shown}"

    def run(self, command):
        """Return what `command` prints, on both streams."""
        command = self._localised(command.replace("\\\n", ""))
        if re.fullmatch(r"rollhouse run( --clickhouse-port 8123)?( --tls-\w+ \S+)*", command):
            run = self._fixture("start")(options=command.replace("8123", "0").split()[2:])
            self._address = run.http.base_url.netloc.decode()
            self._clickhouse = run.clickhouse_url.partition("://")[2] if "8123" in command else self._clickhouse
            return "\n".join(re.findall(".* (?:listening on|interface is at) .*", run.log))
        if command.endswith(" &"):
            process = subprocess.Popen(shlex.split(command[:-2]), stdout=subprocess.PIPE, text=True)
            self._request.addfinalizer(lambda: (process.kill(), process.communicate()))
            # The page's next command repeats this line, with another port.
            self._brokers = (line := process.stdout.readline()).split()[-1]
            return line
        if found := re.match(r"export (\w+)=", command):
            is_brokers = found[1] == "ROLLHOUSE_KAFKA_BROKERS"
            self._patch.setenv(
                found[1], self._brokers if is_brokers else _shell(f"{command}; printenv {found[1]}").strip()
            )
            return ""
        if command.startswith("rollhouse ") and not {"|", "<", ">", ">>"} & set(shlex.split(command)):
            return self._in_this_process(shlex.split(command))
        return _shell(command)

    def _in_this_process(self, words):
        """A process of its own would take a second longer."""
        output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        with self._patch.context() as patch, redirect_stdout(output), redirect_stderr(output), suppress(SystemExit):
            patch.setattr(sys, "argv", words)
            patch.setenv("ROLLHOUSE_TARGET", os.environ.get("ROLLHOUSE_TARGET", ""))  # `--target` sets it.
            patch.setattr(logging.getLogger("rollhouse"), "handlers", [logging.lastResort])
            run_command()
        return output.buffer.getvalue().decode()

    def _localised(self, text):
        text = text.replace(BROKER, self._broker.address).replace(RUN, self._address)
        text = text.replace(CLICKHOUSE, self._clickhouse)
        return SERVER.sub(lambda _: self._server().url, text)

    def _server(self):
        if not self._front:
            self._front = self._fixture("front")
            self._patch.delenv("ROLLHOUSE_URL")
        return self._front

    def _edit(self, path, diff):
        text = path.read_text()
        for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE):
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        path.write_text(text)


def _shell(command):
    return subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout

"""The commands that take in events: `load` and `run`, and `token` for the clients of `run`."""

import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from rollhouse.cli import corrections
from rollhouse.cli.logs import start_logging
from rollhouse.cli.options import HERE, Json, Project
from rollhouse.cli.output import progress_bar, say, say_json, say_report, warn
from rollhouse.errors import InputError
from rollhouse.ingest.sources.load_options import is_in_a_bucket
from rollhouse.reports import LoadReport, total
from rollhouse.warehouse import Warehouse

Claim = Annotated[str | None, typer.Option(metavar="VALUE", help="Limit the token to the rows with this value.")]


def load(
    table: Annotated[str, typer.Argument(help="The table that takes the events.")],
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE", help="Files, folders or s3://bucket/prefix/*; - or none for standard input."),
    ] = None,
    format: Annotated[str | None, typer.Option(help="csv, tsv, json, lines or parquet. Detected by default.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The text's encoding, such as cp1250.")] = None,
    header: Annotated[bool, typer.Option(help="Without a header, cells are the table's columns in order.")] = True,
    again: Annotated[bool, typer.Option("--again", help="Load content that has been loaded before.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Put the rows in the place of a range of time.")] = False,
    from_: Annotated[str | None, typer.Option("--from", metavar="TIME", help="The range's first moment.")] = None,
    to: Annotated[str | None, typer.Option(metavar="TIME", help="The first moment after the range.")] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The range's column, if the keys do not tell.")
    ] = None,
    yes: corrections.Yes = False,
    project: Project = HERE,
    as_json: Json = False,
) -> None:
    """Load CSV, TSV, JSON or Parquet files into a table.

    The same content counts once, a file that has grown gives only its new part, and an interrupted load resumes. Events
    that cannot be stored become dead letters, and the command then exits with 1. A file that cannot be read stops no
    other, and it exits with 2.

    Examples:
        rollhouse load events sample.csv
        rollhouse load events exports/ 's3://bucket/events/*.parquet'
        rollhouse load events march.csv --replace --from 2026-03-01 --to 2026-04-01
        tail -F app.log | rollhouse load events --format json
    """
    if not files and sys.stdin.isatty():
        raise InputError("name a file to load, or pipe one in")
    names = files or ["-"]
    if missing := [name for name in names if not (name == "-" or is_in_a_bucket(name) or Path(name).exists())]:
        raise InputError(f"{missing[0]}: there is no such file")
    if not (replace and from_ and to) and (replace or from_ or to or time):
        raise InputError("--replace, --from and --to go together")
    if replace:
        sources = [sys.stdin.buffer if name == "-" else name for name in names]
        how = {"from_": from_, "to": to, "time": time, "format": format, "encoding": encoding, "header": header}
        with Warehouse(project) as house:
            return corrections.replace(house, table, sources, yes=yes, as_json=as_json, **how)
    reports: list[tuple[str, LoadReport]] = []
    failures: dict[str, InputError] = {}
    with Warehouse(project) as house:
        for source in (sys.stdin.buffer if name == "-" else name for name in names):
            with progress_bar() as progress:
                found = house.load_each(
                    table, source, format=format, encoding=encoding, header=header, again=again, progress=progress
                )
                for name, report in found:
                    if isinstance(report, InputError):
                        failures[name] = report
                    else:
                        reports.append((name, report))
                        if not as_json:
                            say_report(name, report)
    if failures and not reports:
        raise InputError("\n".join(map(str, failures.values())))
    overall = total(report for _, report in reports)
    if as_json:
        counts = {"stored": overall.stored, "rejected": overall.rejected, "duplicates": overall.duplicates}
        counts |= {"erased": overall.erased} if overall.erased else {}
        each = [{"file": name, **vars(report)} for name, report in reports]
        unread = [{"file": name, "error": str(error)} for name, error in failures.items()]
        say_json({**counts, "files": each, "unreadable": unread})
    for error in failures.values():
        warn(f"error: {error}")
    raise typer.Exit(2 if failures else 1 if overall.rejected else 0)


def run(
    host: Annotated[str, typer.Option(help="Any but loopback needs a secret or a provider for tokens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8640,
    clickhouse_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Also serve ClickHouse's HTTP interface.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve HTTPS on both ports, with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its private key, if that is in a file of its own.")
    ] = None,
    project: Project = HERE,
    as_json: Annotated[bool, typer.Option("--json", help="Write the log as JSON lines.")] = False,
) -> None:
    """Read Kafka and followed files, and serve the HTTP API and the console.

    Every other command works while it runs. On SIGTERM or Ctrl-C it commits what has arrived and exits with 0.

    Examples:
        rollhouse run
        rollhouse run --host 0.0.0.0 --port 8080 --json
        rollhouse run --clickhouse-port 8123
        rollhouse run --host 0.0.0.0 --tls-cert fullchain.pem --tls-key privkey.pem
    """
    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # A handler that took the event's lock itself could find the main thread holding it.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    start_logging(as_json=as_json)
    from rollhouse.web.service import serve

    serve(project, host, port, clickhouse_port, stop, (tls_cert, tls_key or tls_cert) if tls_cert else None)


def token(
    scope: Annotated[list[str], typer.Option(help="read, write, sql, unmask or admin. Repeat it for several.")],
    days: Annotated[float, typer.Option(min=0, max=36500, metavar="N", help="How long the token is valid.")] = 30,
    tenant: Claim = None,
    owner: Claim = None,
    space: Claim = None,
) -> None:
    """Print a bearer token for the HTTP API.

    The token is signed with ROLLHOUSE_JWT_SECRET, or with the first secret in ROLLHOUSE_JWT_SECRET_FILE.

    Examples:
        rollhouse token --scope write
        rollhouse token --scope read --tenant 42 --days 7
    """
    from rollhouse.web.tokens import mint

    claims = {"tenant": tenant, "owner": owner, "space": space}
    scopes = " ".join(scope).replace(",", " ").split()
    say(mint(scopes, int(days * 86400), {name: value for name, value in claims.items() if value is not None}))

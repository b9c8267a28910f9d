"""Send a user's INSERT through a stage if it reaches a view with FINAL, which the engine cannot run by itself."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing

from rollhouse.errors import InputError
from rollhouse.model.pipeline import Pipeline
from rollhouse.sql.effects import INSERTS, Action, Effect, with_insert_into
from rollhouse.sql.parser import Parser
from rollhouse.sql.quoting import Name
from rollhouse.targets.target import Target


def staged_table(pipeline: Pipeline, statements: Sequence[Sequence[Effect]]) -> Name | None:
    """Return the table of the first INSERT that needs a stage."""
    inserts = (each for effects in statements for each in effects if each.action in INSERTS)
    return next((each.table for each in inserts if pipeline.final_views_below([each.table])), None)


def one_by_one(parser: Parser, query: str, table: Name, statements: Sequence[Sequence[Effect]]) -> list[str]:
    """Return the statements of `query`, or raise if running each by itself could change what it does."""
    texts = [text for _, text in parser.split(query)]
    if _has_inline_format(texts[0]) and not any(statements[1:]):
        texts = [query]
    has_session = any(text.split()[0].upper() in ("SET", "USE") for text in texts)
    may_bypass = any(each.action is Action.PARTIAL_INSERT for effects in statements for each in effects)
    if has_session or may_bypass or (len(texts) > 1 and any(map(_has_inline_format, texts))) or len(statements[0]) > 1:
        raise InputError(
            f"a view with FINAL follows {table}, so send this INSERT by itself, and without settings that change "
            "what views see; nothing was run"
        )
    return texts


def insert(target: Target, table: Name, query: str, format: str, database: str, options: Mapping[str, object]) -> bytes:
    """Run one INSERT into `table`, and commit all that it writes or nothing. Return its output."""
    with closing(target.new_stage()) as stage:
        with stage.receiving(table) as copy:
            redirected = with_insert_into(target.engine.parser, query, copy)
            output = target.engine.output_for_user(redirected, format, database, options)
        target.commit([], stage=stage)
    return output


def _has_inline_format(text: str) -> bool:
    """Tell whether the statement may be an INSERT whose data can hold a semicolon outside quotes."""
    return bool(re.match(r"(?is)INSERT\b[^']*\bFORMAT\s+(?!VALUES\b)", text))

"""Findings in the forms that code review tools read: SARIF, and GitHub's workflow commands."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from rollhouse.reports import Finding

_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = {**_IN_MESSAGE, ":": "%3A", ",": "%2C"}


def sarif(findings: Sequence[Finding]) -> dict[str, Any]:
    rules = [{"id": rule} for rule in sorted({each.rule for each in findings})]
    results = [
        {
            "ruleId": each.rule,
            "level": each.severity,
            "message": {"text": _text(each)},
            "locations": [
                {"physicalLocation": {"artifactLocation": {"uri": _uri(each.file)}, "region": {"startLine": each.line}}}
            ],
        }
        for each in findings
    ]
    driver = {"name": "Rollhouse", "version": version("rollhouse"), "rules": rules}
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "results": results}],
    }


def workflow_command(finding: Finding) -> str:
    file, title = (each.translate(str.maketrans(_IN_PROPERTY)) for each in (finding.file, finding.rule))
    message = _text(finding).translate(str.maketrans(_IN_MESSAGE))
    return f"::{finding.severity} file={file},line={finding.line},title={title}::{message}"


def _text(finding: Finding) -> str:
    return finding.message + (f"\nfix: {finding.fix}" if finding.fix else "")


def _uri(file: str) -> str:
    return "file://" * file.startswith("/") + quote(file, errors="surrogateescape")

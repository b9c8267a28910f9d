"""Plain ClickHouse SQL in, exact real-time aggregates out. The public API is what this module exports."""

from rollhouse.errors import (
    ChangeRefusedError,
    EngineError,
    InputError,
    Problem,
    RollhouseError,
    SchemaError,
    SettingsError,
    UnanswerableError,
    WarehouseError,
)
from rollhouse.reports import (
    CaseResult,
    DatasetInfo,
    DeadLetter,
    DeadLetterGroup,
    Difference,
    Finding,
    LoadReport,
    Plan,
    Step,
    TableVerdict,
    Verification,
)
from rollhouse.result import Answer, Explanation, Read, Result
from rollhouse.warehouse import Warehouse, open

__all__ = [
    "Answer",
    "CaseResult",
    "ChangeRefusedError",
    "DatasetInfo",
    "DeadLetter",
    "DeadLetterGroup",
    "Difference",
    "EngineError",
    "Explanation",
    "Finding",
    "InputError",
    "LoadReport",
    "Plan",
    "Problem",
    "Read",
    "Result",
    "RollhouseError",
    "SchemaError",
    "SettingsError",
    "Step",
    "TableVerdict",
    "UnanswerableError",
    "Verification",
    "Warehouse",
    "WarehouseError",
    "open",
]

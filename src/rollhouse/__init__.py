"""Plain ClickHouse SQL in, exact real-time aggregates out. The public API is what this module exports."""

from rollhouse.errors import (
    ChangeRefusedError,
    EngineError,
    InputError,
    Problem,
    RollhouseError,
    SchemaError,
    SettingsError,
    WarehouseError,
)
from rollhouse.reports import (
    CaseResult,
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
from rollhouse.result import Result
from rollhouse.warehouse import Warehouse, open

__all__ = [
    "CaseResult",
    "ChangeRefusedError",
    "DeadLetter",
    "DeadLetterGroup",
    "Difference",
    "EngineError",
    "Finding",
    "InputError",
    "LoadReport",
    "Plan",
    "Problem",
    "Result",
    "RollhouseError",
    "SchemaError",
    "SettingsError",
    "Step",
    "TableVerdict",
    "Verification",
    "Warehouse",
    "WarehouseError",
    "open",
]

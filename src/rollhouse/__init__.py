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
    DeadLetter,
    DeadLetterGroup,
    Difference,
    LoadReport,
    Plan,
    Step,
    TableVerdict,
    Verification,
)
from rollhouse.result import Result
from rollhouse.warehouse import Warehouse, open

__all__ = [
    "ChangeRefusedError",
    "DeadLetter",
    "DeadLetterGroup",
    "Difference",
    "EngineError",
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

"""The parts of SQL that a stranger may send: those that compute, and reach nothing outside the query.

The embedded engine has no access control, so this list is all that stands between a client and the machine. Whatever
it does not name is refused.
"""

from collections.abc import Set
from functools import cached_property
from typing import NamedTuple

from rollhouse.errors import EngineError
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.expr import LOOKUP
from rollhouse.sql.references import MEMBERSHIP
from rollhouse.sql.tree import Node, arguments, walk

_EXPRESSION_NODES = frozenset({"ExpressionList", "Function", "Literal", "QueryParameter"})
_BARE_SELECT = ["SelectWithUnionQuery", "SelectQuery"]
_NODES = (
    _EXPRESSION_NODES
    | {*_BARE_SELECT}
    | {"SelectIntersectExceptQuery", "Subquery", "WithElement", "SetQuery", "Identifier", "TableIdentifier"}
    | {"TablesInSelectQuery", "TablesInSelectQueryElement", "TableExpression", "TableJoin", "ArrayJoin", "SampleRatio"}
    | {"OrderByElement", "InterpolateElement", "WindowListElement", "WindowDefinition"}
    | {"Asterisk", "ColumnsRegexpMatcher", "ColumnsListMatcher"}
    | {"QualifiedAsterisk", "QualifiedColumnsRegexpMatcher", "QualifiedColumnsListMatcher"}
    | {f"Columns{kind}Transformer" for kind in ("Apply", "Except", "Replace")}
    | {"ColumnsTransformerList", "ColumnsReplaceTransformerReplacement"}
)  # fmt: skip

_CATEGORIES = frozenset({
    "Arithmetic", "Arrays", "Bit", "Bitmap", "Comparison", "Conditional", "Dates and Times", "Distance", "Encoding",
    "Encryption", "Financial", "Geo", "Geo Polygon", "Hash", "IP Address", "JSON", "Logical", "Map", "Mathematical",
    "Null", "NumericIndexedVector", "QBit", "Random Number", "Rounding", "String", "String Replacement",
    "String Search", "String Splitting", "Time Series", "Time Window", "Tuple", "Type Conversion", "ULID", "URL",
    "UUID",
})  # fmt: skip
"""The engine's categories of functions in which every function only computes. So do all aggregate functions."""
_OTHERS = frozenset({
    "MACNumToString", "MACStringToNum", "MACStringToOUI", "_CAST", "bar", "blockNumber", "blockSize", "byteSize",
    "caseWithExpression", "colorOKLABToSRGB", "colorOKLCHToSRGB", "colorSRGBToOKLAB", "colorSRGBToOKLCH", "countDigits",
    "currentDatabase", "currentSchemas", "currentUser", "defaultValueOfArgumentType", "defaultValueOfTypeName",
    "digits", "errorCodeToName", "finalizeAggregation", "flipCoordinates", "formatQuery", "formatQuerySingleLine",
    "formatReadableDecimalSize", "formatReadableQuantity", "formatReadableSize", "formatReadableTimeDelta",
    "getSizeOfEnumType", "getSubcolumn", "identity", "ignore", "indexHint", "initializeAggregation", "isConstant",
    "isDecimalOverflow", "materialize", "minSampleSizeContinuous", "minSampleSizeConversion", "neighbor", "nested",
    "normalizeQuery", "normalizedQueryHash", "parseISO8601Duration", "parseReadableSize", "parseReadableSizeOrNull",
    "parseReadableSizeOrZero", "parseTimeDelta", "revision", "rowNumberInAllBlocks", "rowNumberInBlock",
    "runningAccumulate", "runningConcurrency", "runningDifference", "runningDifferenceStartingWithFirstValue", "sleep",
    "sleepEachRow", "throwIf", "toColumnTypeName", "toTypeName", "transform", "uptime", "variantElement", "variantType",
    "version", "visibleWidth",
})  # fmt: skip
"""The harmless functions of the other categories."""
_SYNTAX = frozenset({"lambda", "grouping", "untuple"})


class _Functions(NamedTuple):
    harmless: Set[str]
    in_any_case: Set[str]
    """Those of the harmless ones that may be written in any letter case, in lower case."""
    taking_functions: Set[str]
    """In lower case, as are `of_tables`."""
    of_tables: Set[str]


def refusal(what: str) -> EngineError:
    return EngineError(f"{what} is not allowed over Rollhouse's ClickHouse interface", "ACCESS_DENIED")


class Allowlist:
    def __init__(self, engine: LocalEngine) -> None:
        self._engine = engine

    def check_query(self, tree: Node, also: Set[str] = frozenset()) -> None:
        """Raise EngineError unless `tree` is a SELECT of harmless parts, and of the functions in `also`.

        The caller has to check its settings and all that names an object: tables, table functions, look-ups such as
        `dictGet`, and a name after IN.
        """
        nodes = list(walk(tree))
        of_tables = {id(node["table_function"]) for node in nodes if "table_function" in node}
        for node in nodes:
            if node["type"] not in _NODES:
                raise refusal(f"a part of the kind {node['type']}")
            if "out_file" in node:
                raise refusal("INTO OUTFILE")
            if applied := node.get("func_name"):
                self._check_name(applied)
            is_scalar = node["type"] == "Function" and id(node) not in of_tables
            if is_scalar and not (node["name"] in also or LOOKUP.fullmatch(node["name"])):
                self._check_call(node)

    def check_constants(self, tree: Node) -> None:
        """Raise EngineError unless `tree` is a SELECT of harmless expressions that name nothing."""
        nodes = list(walk(tree))
        if [node["type"] for node in nodes if node["type"] not in _EXPRESSION_NODES] != _BARE_SELECT:
            raise refusal("a name or a subquery inside VALUES")
        for node in nodes:
            if node["type"] == "Function":
                self._check_call(node)
            elif node.get("param_type") == "Identifier" or "out_file" in node:
                raise refusal("a name inside VALUES")

    def is_harmless(self, function: str) -> bool:
        functions = self._functions
        if function in functions.harmless or function.lower() in functions.in_any_case:
            return True
        return self._engine.parser.aggregate(function) is not None

    def is_table_function(self, name: str) -> bool:
        return name.lower() in self._functions.of_tables

    def _check_call(self, call: Node) -> None:
        name, args = call["name"], arguments(call)
        if name.lower() in _SYNTAX or (name == "exists" and [each["type"] for each in args] == ["Subquery"]):
            return
        self._check_name(name)
        if len(args) > 1 and args[0]["type"] == "Identifier" and name.lower() in self._functions.taking_functions:
            self._check_name(args[0]["name"])  # As in `arrayMap(negate, xs)`.
        # After IN, `format(...)` is the table function.
        is_call_after_in = MEMBERSHIP.fullmatch(name) and args[1:] and args[1]["type"] == "Function"
        if is_call_after_in and self.is_table_function(args[1]["name"]):
            raise refusal(f"the table function {args[1]['name']} after IN")

    def _check_name(self, function: str) -> None:
        if not self.is_harmless(function):
            raise refusal(f"the function {function[:100]}")

    @cached_property
    def _functions(self) -> _Functions:
        rows = self._engine.rows(
            "SELECT name, if(alias_to = '', name, alias_to), categories, case_insensitive, higher_order "
            "FROM system.functions WHERE origin = 'System'"
        )
        # The variants of IN that the engine makes for itself take a table's name too.
        known = {name for name, _, category, *_ in rows if category in _CATEGORIES and not name.endswith("IgnoreSet")}
        harmless = {name: is_any_case for name, real, _, is_any_case, _ in rows if real in known or real in _OTHERS}
        return _Functions(
            harmless.keys(),
            {name.lower() for name, is_any_case in harmless.items() if is_any_case},
            {name.lower() for name, *_, is_higher_order in rows if is_higher_order},
            {name.lower() for (name,) in self._engine.rows("SELECT name FROM system.table_functions")},
        )

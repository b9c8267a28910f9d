"""Which of a client's settings apply, which have no effect, and which are refused."""

import re
from collections.abc import Mapping

from rollhouse.errors import EngineError

_APPLIED = re.compile(
    r"output_format_(arrow|binary|csv|decimal|json|markdown|native|orc|parquet|pretty|sql_insert|trim|tsv|values)_\w+"
    r"|output_format_write_statistics|format_(csv|tsv|custom)_\w+|format_json_object_each_row_\w+"
    r"|format_template_(row_format|resultset_format|rows_between_delimiter)|bool_(true|false)_representation"
    r"|date_time_\w+|formatdatetime_\w+|parsedatetime_\w+|session_timezone|precise_float_parsing|cast_\w+"
    r"|join_(use_nulls|algorithm|default_strictness)|joined_subquery_requires_alias|any_join_distinct_right_table_keys"
    r"|(union|except|intersect)_default_mode|transform_null_in|group_by_use_nulls|totals_mode|extremes|final"
    r"|limit|offset|result_overflow_mode|exact_rows_before_limit|rows_before_aggregation|count_distinct_implementation"
    r"|aggregate_functions_null_for_empty|empty_result_for_aggregation_by_\w+|prefer_column_name_to_alias"
    r"|enable_(positional_arguments|extended_results_for_datetime_functions|order_by_all|named_columns_in_function_tuple)"
    r"|asterisk_include_\w+|use_variant_as_common_type|decimal_check_overflow|short_circuit_function_evaluation"
    r"|splitby_max_substrings_includes_remaining_string|least_greatest_legacy_null_behavior|print_pretty_type_names"
    r"|describe_(include_subcolumns|compact_output)|low_cardinality_allow_in_native_format|allow_suspicious_\w+"
    r"|force_(primary_key|index_by_date)|use_skip_indexes|do_not_merge_across_partitions_select_final"
    r"|optimize_(read_in_order|aggregation_in_order|move_to_prewhere|use_projections)|max_block_size"
    r"|select_sequential_consistency|distributed_product_mode",
    re.ASCII,
)
"""They change how a result is computed or written, and nothing else."""
LIMITS = (
    *("max_execution_time", "max_memory_usage", "max_rows_to_read", "max_bytes_to_read"),
    *("max_result_rows", "max_result_bytes"),
)
"""A client may lower these. 0 means no limit."""
_WITHOUT_EFFECT = re.compile(
    r"use_rollups|log_\w+|priority|workload|max_threads|use_(query|uncompressed)_cache|query_cache_\w+|network_\w+|http_\w+"
    r"|enable_http_compression|send_(progress_in_http_headers|logs_level|profile_events|timeout)|receive_timeout"
    r"|add_http_cors_header|cancel_http_readonly_queries_on_client_close|readonly|enable_analyzer"
    r"|allow_experimental_\w+|enable_\w+_(type|index)|async_insert\w*|wait_for_async_insert\w*|insert_deduplicat\w+"
    r"|deduplicate_\w+|insert_(distributed_one_random_shard|distributed_sync|null_as_default)|max_insert_block_size"
    r"|distributed_foreground_insert|max_partitions_per_insert_block|mutations_sync|alter_sync"
    r"|input_format_(skip_unknown_fields|import_nested_json|null_as_default|defaults_for_omitted_fields)"
    r"|input_format_(allow_errors|values|json_read|try_infer)_\w+|input_format_parallel_parsing"
    r"|input_format_(binary_read_json_as_string|(binary|native)_decode_types_in_binary_format)",
    re.ASCII,
)
"""They have no effect on a query. Those about inserts, HTTP and rollups are read where these are handled."""
ACCEPTED = f"^({_APPLIED.pattern}|{'|'.join(LIMITS)}|{_WITHOUT_EFFECT.pattern})$"
"""A pattern for the name of any setting that is not refused."""
_AS_READ = {
    **dict.fromkeys(("format_csv_null_representation", "format_tsv_null_representation"), ("\\n",)),
    **dict.fromkeys(("input_format_null_as_default", "input_format_defaults_for_omitted_fields"), ("1", "true")),
    "format_csv_allow_double_quotes": ("1", "true"),
    "format_csv_allow_single_quotes": ("0", "false"),
    "bool_true_representation": ("true",),
    "bool_false_representation": ("false",),
}
"""The values, in lower case, that describe how Rollhouse reads the text of an INSERT."""


def is_accepted(name: str) -> bool:
    return bool(re.fullmatch(ACCEPTED, name, re.ASCII))


def for_query(given: Mapping[str, object], limits: Mapping[str, object]) -> dict[str, object]:
    """Return the settings that apply. Raises EngineError if one is not harmless, or would change one of `limits`."""
    applied = {}
    for name, value in given.items():
        if name.endswith("_overflow_mode") and value == "throw" and not is_accepted(name):
            continue
        if not is_accepted(name):
            raise _refusal(name, "cannot be changed over Rollhouse's ClickHouse interface")
        if not _WITHOUT_EFFECT.fullmatch(name):
            if name in LIMITS and is_above(value, limits.get(name, 0)):
                raise _refusal(name, f"can only be lowered; it is {limits.get(name, 0)}")
            if name not in LIMITS and name in limits and str(value) != str(limits[name]):
                raise _refusal(name, "is fixed by queries.settings")
            applied[name] = value
    return applied


def check_for_insert(given: Mapping[str, object], timezone: str) -> None:
    """Refuse unknown settings, and those with which a client expects its text to be read in another way."""
    for name, value in given.items():
        is_other = name in _AS_READ and str(value).lower() not in _AS_READ[name]
        if not is_accepted(name) or is_other or (name == "session_timezone" and value not in ("", timezone)):
            raise _refusal(name, "cannot be changed for an INSERT over Rollhouse's ClickHouse interface")


def is_on(value: object) -> bool:
    return str(value).lower() not in ("0", "false", "")


def is_above(value: object, limit: object) -> bool:
    """Tell whether `value` allows more than `limit`. So does anything that is not a plain positive number."""
    try:
        return bool(float(str(limit))) and not 0.001 <= float(str(value)) <= float(str(limit))
    except ValueError:
        return True


def _refusal(name: str, why: str) -> EngineError:
    return EngineError(f"the setting {name[:100]} {why}", "SETTING_CONSTRAINT_VIOLATION")

"""The pipeline, its time buckets, aggregates and coverage. Nothing here reads or writes anything."""

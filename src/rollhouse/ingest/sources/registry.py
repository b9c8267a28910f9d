"""The kinds of source that `rollhouse run` reads. See `source.py` for how to add one.

`load`, Python rows and HTTP requests are not here: a caller brings those, and gets a reply.
"""

from rollhouse.ingest.sources.files.followed import FollowedFiles
from rollhouse.ingest.sources.kafka import EngineKafkaSource, KafkaSource
from rollhouse.ingest.sources.source import Source

SOURCE_KINDS: list[type[Source]] = [
    KafkaSource,
    EngineKafkaSource,
    FollowedFiles,
]

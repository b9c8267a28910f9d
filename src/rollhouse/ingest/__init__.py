"""From bytes to committed rows: files, Kafka and HTTP hand batches to the one Writer."""

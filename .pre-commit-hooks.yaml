- id: rollhouse-check
  name: rollhouse check
  description: Find ClickHouse SQL that gives wrong numbers. Give the folder of SQL in `args`, unless it is a project's.
  entry: rollhouse check
  language: python
  files: (?i)(\.sql|rollhouse\.toml|accepted-findings\.toml|datasets/.*\.toml)$
  pass_filenames: false

spec_version: 1
name: sql_env
version: 0.1.0
description: Answer a question by exploring a SQLite database
type: space
runtime: fastapi
app: sql_env.server.app:app
port: 7860
action: SQLAction
observation: SQLObservation

validation:
  reward:
    range: [0.0, 1.0]
    oracle_tolerance: 0.0
    floor_margin: 0.5
  resources:
    cpu: 2.0
    memory_mb: 8192
    disk_mb: 4096
    episode_timeout_s: 120.0
  capabilities:
    verifier:
      kind: reward_channel
    rubric_tree: true
    task_api: true
  types:
    tags: [sql, text-to-sql]

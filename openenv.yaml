spec_version: 1
name: sql_env
version: 0.2.0
description: Answer a question by exploring a SQLite or PostgreSQL database
type: space
runtime: fastapi
app: sql_env.server.app:app
port: 7860
action: SQLAction
observation: SQLObservation

# Reset with one of these ids as `task_id` to draw a task of that difficulty. `graders` are the
# values of reset's `verifier`, and `built_in` counts the tasks that need no download.
tasks:
  - id: easy
    difficulty: easy
    built_in: 23
    grader: true
    grader_callable: sql_env.server.verifier:verify
    graders: [robust, spider, bird]
    score_range: [0.0, 1.0]
  - id: medium
    difficulty: medium
    built_in: 26
    grader: true
    grader_callable: sql_env.server.verifier:verify
    graders: [robust, spider, bird]
    score_range: [0.0, 1.0]
  - id: hard
    difficulty: hard
    built_in: 22
    grader: true
    grader_callable: sql_env.server.verifier:verify
    graders: [robust, spider, bird]
    score_range: [0.0, 1.0]
  - id: expert
    difficulty: expert
    built_in: 19
    grader: true
    grader_callable: sql_env.server.verifier:verify
    graders: [robust, spider, bird]
    score_range: [0.0, 1.0]

# No `execution` is declared: OpenEnv would look for the server on port 8000, and cannot set PORT.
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
    declared_tools: [describe, sample, query, answer]
    declared_task_count: {ecommerce: 40, school: 50, dialogues: 20, repairs: 20, writes: 20}
  types:
    tags: [sql, text-to-sql]

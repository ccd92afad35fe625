spec_version: 1
name: cache_env
version: 0.1.0
description: Keep a cache fresh from noisy clues
type: space
runtime: fastapi
app: cache_env.app:app
port: 7860
action: CacheAction
observation: CacheObservation

tasks:
  - id: easy
    description: Three items that seldom change, with reports that are mostly right
    max_steps: 10
    grader: true
    grader_callable: cache_env.server.graders:grade_easy
    score_range: [0.0, 1.0]
  - id: medium
    description: Five items that change and expire sooner, with noisier reports
    max_steps: 10
    grader: true
    grader_callable: cache_env.server.graders:grade_medium
    score_range: [0.0, 1.0]
  - id: hard
    description: "Eight volatile items: too many to keep fresh, so the busy ones come first"
    max_steps: 10
    grader: true
    grader_callable: cache_env.server.graders:grade_hard
    score_range: [0.0, 1.0]

validation:
  reward:
    range: [-1.0, 1.0]  # of a step; a final score is in score_range
    floor_margin: 0.5
  resources:
    cpu: 1.0
    memory_mb: 1024
    disk_mb: 1024
    episode_timeout_s: 60.0
  capabilities:
    verifier:
      kind: reward_channel
  types:
    tags: [caching, control]

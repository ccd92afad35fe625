"""The baseline agent: `python inference.py`.

With API_BASE_URL, MODEL_NAME and HF_TOKEN (or OPENAI_API_KEY) it drives that model, and with none
it plays a heuristic policy. It uses the server at ENV_URL, or else starts its own. It plays
ecommerce/1 to ecommerce/8, unless TASK_ID, EPISODE_SEED or RUN_ALL_TASKS=1 chooses others.

Stdout holds only [START], [STEP] and [END] lines. See docs/evaluation.md.
"""

import sys

from sql_env.startup import skip_stock_web_ui

if __name__ == "__main__":
    skip_stock_web_ui()
    from sql_env.agents.evaluation.baseline import main

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())

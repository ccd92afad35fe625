"""The baseline agent: `python inference.py`.

With API_BASE_URL, MODEL_NAME and HF_TOKEN (or OPENAI_API_KEY) it drives that model, and with none
it plays a heuristic policy. It uses the server at ENV_URL, or else starts its own. It plays
ecommerce/1 to ecommerce/8, unless TASK_ID, EPISODE_SEED or RUN_ALL_TASKS=1 chooses others.

It takes no flags. Set an episode's options as variables, such as SQL_ENV_MODE=exam.
Stdout holds only [START], [STEP] and [END] lines, and the episodes are saved in results.json.
See docs/evaluation.md.

Example:
  TASK_ID=school/1,school/2 python inference.py
"""

import sys

from sql_env.startup import skip_stock_web_ui

if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__, end="")
        sys.exit()
    skip_stock_web_ui()
    from sql_env.agents.evaluation.baseline import main

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())

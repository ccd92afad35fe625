"""The [START], [STEP] and [END] lines that OpenEnv's judges read from an inference script."""

from collections.abc import Sequence


def start_line(task: str, env: str, model: str) -> str:
    return f"[START] task={_one_word(task)} env={_one_word(env)} model={_one_word(model)}"


def step_line(step: int, action: str, reward: float, done: bool, error: str | None) -> str:
    return (
        f"[STEP] step={step} action={_one_line(action)} reward={reward:.2f}"
        f" done={_flag(done)} error={_one_line(error or 'null')}"
    )


def end_line(success: bool, score: float, rewards: Sequence[float]) -> str:
    """Write an episode's last line. `rewards` holds one reward a step."""
    listed = ",".join(f"{reward:.2f}" for reward in rewards)
    return f"[END] success={_flag(success)} steps={len(rewards)} score={score:.3f} rewards={listed}"


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _one_line(text: str) -> str:
    """A model's text must neither start a line of its own nor drive the terminal."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _one_word(text: str) -> str:
    return _one_line(text).replace(" ", "_")

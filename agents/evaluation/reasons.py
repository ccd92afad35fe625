"""Why an episode is wrong, in plain words: each `miss`, and each way to have none."""

from collections.abc import Mapping

from sql_env.server.grading.explanations import EXPLANATIONS, Explanation, explanation_of
from sql_env.vocabulary import TaskKind

REASONS: Mapping[str, Explanation] = {
    **{str(miss): explanation for miss, explanation in EXPLANATIONS.items()},
    "did_not_run": Explanation("Did not run", "The database refused the answer."),
    "no_answer": Explanation("No answer", "The episode ended before the agent gave an answer."),
    "out_of_tokens": Explanation(
        "Out of tokens",
        "The model's last reply was cut off at the run's --max-new-tokens. A reasoning model may "
        "need more.",
    ),
    "out_of_context": Explanation(
        "Out of context", "The transcript left too little of the model's context for a reply."
    ),
    "no_reply": Explanation("Said nothing", "The model ended its turn with no text."),
    "malformed_call": Explanation(
        "Malformed call", "The model wrote a tool call that its endpoint could not read."
    ),
    "not_recorded": Explanation(
        "Reason not recorded",
        "The answer ran and is wrong, but the run's file does not say why. A report made with "
        "--data or --gold works it out.",
    ),
}


def reason_text(reason: str, kind: TaskKind) -> str:
    """A write's `miss` is told in other words than a query's."""
    miss = next((miss for miss in EXPLANATIONS if miss == reason), None)
    return (explanation_of(miss, kind) if miss else REASONS[reason]).text

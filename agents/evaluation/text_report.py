"""A summary or a comparison in words, for the terminal and the page."""

import json
from collections.abc import Iterator, Mapping, Sequence

from sql_env.agents.evaluation.comparison import Comparison, p_text
from sql_env.agents.runs.summary import Rate, Summary
from sql_env.server.engines.render import counted, first_few
from sql_env.server.grading.compare.miss import EXPLANATIONS, Explanation, explanation_of
from sql_env.vocabulary import Rule, TaskKind

_CUT_SHORT = {
    "out_of_tokens": "ran out of tokens. A reasoning model may need a higher --max-new-tokens.",
    "out_of_context": "ran out of context. Serve it with a longer one, or try --schema tables.",
    "no_reply": "ended its turn with no text.",
    "malformed_call": "wrote a tool call that the endpoint could not read.",
}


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


def summary_text(title: str, summary: Summary) -> str:
    heading = f"{title}, {summary.mode} mode: {summary.graded} of {summary.planned} episodes graded"
    lines = [heading, *(_figures(summary) if summary.graded else ())]
    if summary.failures:
        lines.append(f"Failed, and neither right nor wrong: {_counts(summary.failures)}")
    warnings = [*cautions(summary), *coverage_cautions(summary)]
    return "\n".join([*lines, *(f"Warning: {text}" for text in warnings)])


def comparison_text(comparison: Comparison, runs: Sequence[tuple[str, Summary]]) -> str:
    """Describe a comparison. `runs` has the title and summary of A, and of B."""
    change, (a, b) = comparison.difference, comparison.accuracy
    lines = [
        *(f"{side}: {title}" for side, (title, _) in zip("AB", runs, strict=True)),
        f"\nAccuracy in % on {counted(change.tasks, 'shared task')}, under {comparison.rule}:",
        f"A {_rate(a)}, B {_rate(b)}",
        f"B minus A: {points(change.value)} ({points(change.low)} to {points(change.high)})",
        f"Paired test: {p_text(comparison.p_value)}",
    ]
    if comparison.question_match:
        a, b = comparison.question_match
        lines.append(
            f"Question match on {counted(a.tasks, 'dialogue')}: A {_rate(a)}, B {_rate(b)}"
        )
    for name, tasks in (("Gained", comparison.gained), ("Lost", comparison.lost)):
        lines.append(f"{name}: {len(tasks)}" + (f" ({first_few(tasks)})" if tasks else ""))
    for name, (ours, theirs) in comparison.settings.items():
        lines.append(f"Differs: {name} is {setting_text(ours)} in A, {setting_text(theirs)} in B")
    warnings = [*comparison.cautions()]
    for side, (_, summary) in zip("AB", runs, strict=True):
        warnings += [f"{side}: {text}" for text in cautions(summary)]
    return "\n".join([*lines, *(f"Warning: {text}" for text in warnings)])


def points(share: float) -> str:
    """Write a change in a share as signed percentage points. Only no change is written as 0."""
    places = next((n for n in range(1, 9) if round(100 * share, n)), None)
    return f"{100 * share:+.{places}f}" if places else "0.0"


def setting_text(value: object) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def cautions(summary: Summary) -> Iterator[str]:
    """Yield what a reader must know before quoting the accuracy."""
    if not summary.graded:
        return
    accuracy, floor = summary.accuracy[summary.verifier], summary.with_failures_wrong
    if floor is not None and floor < accuracy.value - 1e-9:
        yield f"If the failed episodes were all wrong, accuracy would be {floor:.1%}."
    for kind, count in summary.cut_short.items():
        yield f"In {counted(count, 'episode')}, counted as wrong, the model {_CUT_SHORT[kind]}"
    if summary.right_unanswered:
        yield (
            f"In {counted(summary.right_unanswered, 'episode')}, counted as wrong, the model ran a "
            "right query and never answered. With --unanswered last_query the last query that ran "
            f"is graded, and that was the right one in {summary.right_last_query}."
        )
    if summary.prompts_cut:
        yield (
            f"In {counted(summary.prompts_cut, 'episode')} the endpoint counted too few prompt "
            "tokens, so it may have cut the prompt. Ollama does, past OLLAMA_CONTEXT_LENGTH."
        )
    if summary.temperature_dropped:
        yield (
            "The model refused the temperature, and used its own in "
            f"{counted(summary.temperature_dropped, 'episode')}."
        )


def coverage_cautions(summary: Summary) -> Iterator[str]:
    """Warn if pass@k or the vote covers fewer tasks than the accuracy."""
    tasks = summary.accuracy[summary.verifier].tasks if summary.graded else 0
    if fewer := [
        f"{name} has {r.tasks}" for name, r in sampled(summary).items() if r.tasks < tasks
    ]:
        yield (
            "These figures cover different tasks, so they do not compare: "
            f"accuracy has {tasks}, {', '.join(fewer)}."
        )


def sampled(summary: Summary) -> dict[str, Rate]:
    """Return the figures that need several samples a task, by name."""
    rates = {f"pass@{k}": rate for k, rate in summary.pass_at.items()}
    return rates | ({"majority vote": summary.majority} if summary.majority else {})


def _figures(summary: Summary) -> Iterator[str]:
    yield "\nAccuracy in %, with its 95% confidence interval:"
    yield from _rates(
        {"all": summary.accuracy, **summary.by_difficulty, **summary.by_kind}, "tasks"
    )
    if summary.question_match:
        yield "\nAccuracy needs every turn of a dialogue (interaction match). Question match, in %:"
        turns = {f"turn {number}": rates for number, rates in summary.by_turn.items()}
        yield from _rates({"all": summary.question_match, **turns}, "dialogues")
    yield ""
    for name, rate in sampled(summary).items():
        yield f"{name} ({summary.verifier}): {_rate(rate)} on {counted(rate.tasks, 'task')}"
    yield f"Mean score: {summary.mean_score:.3f}"
    yield f"Steps: {summary.mean_steps:.1f} on average, {max(summary.steps)} at most"
    if usage := summary.usage:
        read, written = usage.prompt_tokens, usage.completion_tokens
        yield (
            f"Tokens an episode: {read / usage.episodes:,.0f} read, "
            f"{written / usage.episodes:,.0f} written ({read:,} and {written:,} in all)"
        )
    if summary.cut_replies:
        yield f"Replies cut off at a limit: {summary.cut_replies}"
    yield f"Why wrong: {_counts(summary.reasons)}"
    yield f"Endings: {_counts(summary.stop_reasons)}"
    yield f"Agent's mistakes: {_counts(summary.mistakes)}"


def _rates(groups: Mapping[str, Mapping[Rule, Rate]], unit: str) -> Iterator[str]:
    rules = list(groups["all"])
    rows = [
        [name, str(rates[rules[0]].tasks), *map(_rate, rates.values())]
        for name, rates in groups.items()
    ]
    return _table([["", unit, *rules], *rows])


def _rate(rate: Rate) -> str:
    return f"{100 * rate.value:.1f} ({100 * rate.low:.1f}-{100 * rate.high:.1f})"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "   ".join([name.ljust(first), *map(str.rjust, cells, widths)])


def reason_text(reason: str, kind: TaskKind) -> str:
    """Explain why an episode is wrong. A write's `miss` has other words than a query's."""
    miss = next((miss for miss in EXPLANATIONS if miss == reason), None)
    return (explanation_of(miss, kind) if miss else REASONS[reason]).text

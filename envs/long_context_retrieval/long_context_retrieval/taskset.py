"""The questions as verifiers tasks, and how a finished rollout is scored."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import verifiers.v1 as vf

from long_context_retrieval.config import RetrievalTasksetConfig
from long_context_retrieval.dataset.rows import Row
from long_context_retrieval.dataset.sources import load_questions
from long_context_retrieval.rubric.reference import Evidence, Reference
from long_context_retrieval.rubric.verdict import Verdict, grade
from long_context_retrieval.workspace.index import ensure_indexed
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import open_registry


class RetrievalData(vf.TaskData):
    """A model is shown `prompt` and `system_prompt`, and nothing else of this."""

    workspace_dir: Path
    answer: str
    aliases: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    kind: str | None = None


class RetrievalTask(vf.Task[RetrievalData]):
    async def setup(self, trace: vf.Trace[RetrievalData], runtime: vf.Runtime) -> None:
        # An environment server is sent its tasks, and so never runs the taskset's `load`.
        await asyncio.to_thread(ensure_indexed, Workspace(self.data.workspace_dir))

    @vf.reward
    async def cited_answer(self, trace: vf.Trace[RetrievalData]) -> float:
        verdict = await asyncio.to_thread(self._grade, trace.last_reply)
        trace.info["verdict"] = verdict.reason
        trace.record_metrics(
            {
                "well_formed": verdict.well_formed,
                "answer_correct": verdict.correct,
                "citation_support": verdict.support,
            }
        )
        return verdict.reward

    def _grade(self, reply: str) -> Verdict:
        data = self.data
        reference = Reference(
            question=data.prompt_text, answers=(data.answer, *data.aliases), evidence=data.evidence
        )
        with open_registry(Workspace(data.workspace_dir).registry) as registry:
            return grade(reply, reference, registry)


class RetrievalTaskset(vf.Taskset[RetrievalTask, RetrievalTasksetConfig]):
    """Questions about PDFs. Iterating indexes whatever is not indexed yet."""

    def load(self) -> Iterator[RetrievalTask]:
        for row, workspace in load_questions(self.config):
            yield RetrievalTask(_task_data(row, workspace), self.config.task)


def _task_data(row: Row, workspace: Workspace) -> RetrievalData:
    fields = row.model_dump(include={"id", "prompt", "answer"}) | row.info.model_dump()
    return RetrievalData.model_validate(fields | {"workspace_dir": workspace.root})

"""Turns plain language into SQL, or into a table's name, with any OpenAI-compatible model."""

import re
from collections.abc import Sequence

from sql_env.errors import UsageError
from sql_env.server.actions.names import find_table
from sql_env.server.actions.reading import parse_reply

_TO_SQL = (
    "Translate the user's request into one {engine} SELECT statement. Reply with the SQL alone."
    "\n\nThe database:\n{schema}"
)
_PICK_TABLE = (
    "Which one of these tables does the user mean? Reply with its name alone, or with NONE if it "
    "is none of them.\n\n{tables}"
)


class TranslatorError(RuntimeError):
    """The translator gave no usable reply. Agents see the message, so it holds no key or URL."""


class Translator:
    """A client of one model, which threads may share. `base_url` usually ends in `/v1`."""

    def __init__(
        self, base_url: str, model: str, api_key: str | None = None, timeout_s: float = 30
    ) -> None:
        from sql_env.server.chat.endpoint import Endpoint  # Most processes have no translator.

        try:
            self._endpoint = Endpoint(
                base_url,
                model,
                (api_key or "").strip(),
                max_tokens=None,
                timeout_s=timeout_s,
                retries=0,
                default_path="/v1",  # Ollama announces its address without it.
                max_reply_bytes=1 << 20,
            )
        except UsageError as error:
            raise UsageError(f"The translator's settings are wrong. {error}") from None

    def to_sql(self, request: str, schema: str, engine: str) -> str:
        """Write SQL for the request. That SQL is as untrusted as an agent's own."""
        command = parse_reply(self._ask(_TO_SQL.format(engine=engine, schema=schema), request))
        if command is None or command.plain or command.action.parameter != "sql":
            raise TranslatorError("the translator's reply holds no SQL")
        return command.argument

    def pick_table(self, request: str, tables: Sequence[str]) -> str | None:
        """Return the one of `tables` that the request means, if the model names one."""
        reply = self._ask(_PICK_TABLE.format(tables="\n".join(tables)), request)
        choice = reply.rpartition("</think>")[2].strip()
        if "<think>" in choice or re.match(r"\W*none\b", choice, re.IGNORECASE):
            return None
        return find_table(choice, tables)

    def _ask(self, instructions: str, request: str) -> str:
        from sql_env.server.chat.endpoint import EndpointError, ask

        system = {"role": "system", "content": instructions}
        try:
            return ask(self._endpoint, [system, {"role": "user", "content": request}])
        except EndpointError as error:
            raise TranslatorError(error.summary) from None

import json

import pytest


def _tool_call(name, sql):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'sql': sql}})}\n</tool_call>"


LOOK, RIGHT = "SELECT max(n) FROM t", "SELECT n FROM t"
REPLIES = {
    "commands": [f"QUERY {LOOK}", f"ANSWER {RIGHT}"],
    "tags": [f"<sql>{LOOK}</sql>", f"<solution>{RIGHT}</solution>"],
    "tools": [_tool_call("query", LOOK), _tool_call("answer", RIGHT)],
    "single_turn": [f"Every row is wanted.\n```sql\n{RIGHT}\n```"],
}


@pytest.fixture(scope="session")
def numbers(make_tasks):
    """Three tasks with the answer that `replies` give, and own/3, whose gold fails."""
    script = "CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2), (731)"
    return make_tasks(script, *[f"{RIGHT} AS secret"] * 3, "SELECT missing FROM t")


@pytest.fixture(scope="session")
def dialogue(numbers):
    """Dialogues under the ids of `numbers`. `RIGHT` answers only their second question."""
    turns = [{"question": "Most?", "query": LOOK}, {"question": "All?", "query": RIGHT}]
    task = {"db": str(numbers.with_name("db.sqlite")), "kind": "dialogue", "turns": turns}
    (folder := numbers.with_name("dialogue")).mkdir()
    (folder / "own.jsonl").write_text(f"{json.dumps(task)}\n" * 3)
    return folder / "own.jsonl"


@pytest.fixture(scope="session")
def replies():
    """For each style, what a policy says that looks at the data and then answers rightly."""
    return REPLIES


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A real vocabulary and config, with a template that has tools and a switch for thinking."""
    from transformers import AutoConfig, AutoTokenizer

    name, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}"
        "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
        "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    AutoConfig.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def script(model_folder):
    """script(replies) gives a function from a prompt's ids to those of the reply that is due."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder)

    def make(texts):
        def reply_to(prompt):
            text = texts[tokenizer.decode(prompt).count("<|im_start|>assistant") - 1]
            # Spelt a letter at a time, as encoding the text again never would.
            ids = [id_ for letter in text for id_ in tokenizer.encode(letter)]
            return [*ids, tokenizer.eos_token_id]

        reply_to.decode = tokenizer.decode
        return reply_to

    return make


@pytest.fixture
def export(numbers, tmp_path):
    """export(*flags) gives the Parquet file of `numbers`."""
    from typer.testing import CliRunner

    from sql_env.cli.main import app

    def run(*flags):
        path = tmp_path / "rows.parquet"
        words = ["data", "export", "--data", numbers, "--split", "own", "--out", path, *flags]
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return path

    return run


@pytest.fixture
def example(request):
    """The block of docs/training.md that says it is tested in this test's file."""
    page = (request.config.rootpath / "docs/training.md").read_text()
    note = f"<!-- tested in: tests/integrations/{request.path.name} -->\n```python\n"
    return page.split(note)[1].partition("```")[0]

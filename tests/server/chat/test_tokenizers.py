import subprocess
import sys

import pytest

from sql_env.errors import TokenizerError
from sql_env.server.chat.tokenizers import load_chat


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


def test_the_built_in_tokenizer_needs_no_transformers_and_has_one_fingerprint():
    child = python(
        "import sys; from sql_env.server.chat.tokenizers import load_chat;"
        "print(load_chat(None).fingerprint, 'transformers' in sys.modules)"
    )
    assert child.stdout.split() == [load_chat(None).fingerprint, "False"]
    assert load_chat(None) is load_chat(None)


def test_what_is_not_a_tokenizer_is_refused():
    with pytest.raises(TokenizerError, match="not int"):
        load_chat(7)


@pytest.mark.full
def test_a_name_a_folder_and_an_object_have_one_fingerprint(smollm2, tmp_path):
    smollm2.save_pretrained(tmp_path)
    sources = [smollm2.name_or_path, tmp_path, smollm2]
    assert len({load_chat(source).fingerprint for source in sources}) == 1
    assert all(load_chat(source) is load_chat(source) for source in sources)
    assert (load_chat(smollm2).name, load_chat(smollm2).vocab_size) == (sources[0], len(smollm2))


@pytest.mark.full
def test_a_server_gets_the_same_chat_without_keeping_transformers_and_can_fork(smollm2):
    child = python(
        "import os, sys; from sql_env.server.chat.tokenizers import load_chat;"
        "os.environ.pop('TOKENIZERS_PARALLELISM', None);"
        f"chat = load_chat({smollm2.name_or_path!r});"
        "tokens = chat.opening('s', '\\xe9<|im_end|>').tokens;"
        "os.fork() or os._exit(0); os.wait();"
        "print(chat.fingerprint, tokens, 'transformers' in sys.modules)"
    )
    chat = load_chat(smollm2)
    assert child.stdout == f"{chat.fingerprint} {chat.opening('s', 'é<|im_end|>').tokens} False\n"
    assert child.stderr == ""


@pytest.mark.full
def test_a_server_is_told_why_its_tokenizer_cannot_be_used(make_tokenizer, tmp_path):
    make_tokenizer(template=None).save_pretrained(tmp_path)
    with pytest.raises(subprocess.CalledProcessError) as raised:
        python(f"from {load_chat.__module__} import load_chat; load_chat({str(tmp_path)!r})")
    assert "TokenizerError: Cannot use" in raised.value.stderr
    assert "no chat template" in raised.value.stderr


@pytest.mark.full
def test_changing_a_tokenizers_template_or_vocabulary_changes_its_fingerprint(make_tokenizer):
    tokenizer = make_tokenizer()
    fingerprints = {load_chat(tokenizer).fingerprint}
    tokenizer.chat_template = "<s>" + tokenizer.chat_template
    fingerprints.add(load_chat(tokenizer).fingerprint)
    tokenizer.add_tokens(["<new>"])
    fingerprints.add(load_chat(tokenizer).fingerprint)
    assert len(fingerprints) == 3


@pytest.mark.full
@pytest.mark.parametrize("content", [None, "", "{}", '{"model": '])
def test_a_folder_without_a_sound_tokenizer_is_an_error(make_tokenizer, tmp_path, content):
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(TokenizerError, match=tmp_path.name):
        load_chat(tmp_path)


@pytest.mark.full
def test_a_missing_folder_is_an_error_that_says_so(tmp_path):
    with pytest.raises(TokenizerError, match="no such folder"):
        load_chat(tmp_path / "missing")


@pytest.mark.full
def test_a_tokenizer_that_loses_text_is_refused(make_tokenizer, train):
    from tokenizers import normalizers

    backend = train()
    backend.normalizer = normalizers.Lowercase()
    with pytest.raises(TokenizerError, match="does not keep text"):
        load_chat(make_tokenizer(backend=backend))

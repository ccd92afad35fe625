import numpy as np

from long_context_retrieval.workspace.embedding import embedder


def test_passages_cover_a_long_page_and_overlap():
    numbers = [str(number) for number in range(100, 800)]
    passages = [passage.split() for passage in embedder().passages(" ".join(numbers))]
    assert len(passages) > 2
    assert set(numbers) <= {word for passage in passages for word in passage}
    assert passages[0][-2] in passages[1]
    assert embedder().passages(" \n") == []


def test_a_vector_is_a_unit_and_does_not_depend_on_its_neighbours():
    (alone,) = embedder().embed(["a cat"])
    together = embedder().embed(["word " * 900, "a cat"])
    assert np.array_equal(alone, together[1])
    assert np.allclose(np.linalg.norm(together, axis=1), 1)

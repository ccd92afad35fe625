from support import r_manual

from long_context_retrieval.workspace.pdf import outline, page_texts, tidy


def test_broken_words_are_joined_and_ligatures_spelled_out():
    assert tidy("e\ufb03cient re\ufffetrieval, top\ufffe10\r\nnon\x02ASCII\x00") == (
        "efficient retrieval, top-10\nnon-ASCII"
    )


def test_a_pdf_with_no_title_is_known_by_its_first_line():
    assert outline(r_manual("R-data.pdf")).title == "R Data Import/Export"


def test_a_real_manual_comes_out_as_clean_text():
    path = r_manual("R-data.pdf")
    text = "\n".join(page_texts(path, range(outline(path).page_count)))
    assert "fixed-width" in text.lower()
    assert not set(text) & set("\ufffe\x02\r\ufb01")
